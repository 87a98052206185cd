//! How a global array is split over a grid.

use std::fmt;
use std::ops::Range;

use super::copy::dense_strides;
use super::{Grid, agree, unravel};
use crate::Result;

/// The longest dimension, halo included. It leaves room for signed arithmetic on indices.
const MAX_LEN: usize = isize::MAX as usize / 4;

/// How one dimension of an array is split.
#[derive(Clone, PartialEq, Eq)]
#[must_use]
pub struct Split {
    axes: Vec<usize>,
    sizes: Option<Vec<usize>>,
    halo: [usize; 2],
}

impl Split {
    /// Every rank has the whole dimension.
    pub fn whole() -> Self {
        Self::over([])
    }

    /// Splits the dimension among the ranks along `axes`, of which the last runs fastest. Where it does not divide
    /// evenly, the first shards are one longer. It wraps around if the first axis does.
    pub fn over(axes: impl Into<Vec<usize>>) -> Self {
        Self { axes: axes.into(), sizes: None, halo: [0, 0] }
    }

    /// Gives the shards these lengths, which may be zero, in place of even ones.
    pub fn sizes(self, sizes: impl Into<Vec<usize>>) -> Self {
        Self { sizes: Some(sizes.into()), ..self }
    }

    /// Adds so many halo cells before and after each shard. They may reach past the nearest neighbour.
    pub fn halo(self, before: usize, after: usize) -> Self {
        Self { halo: [before, after], ..self }
    }
}

/// It is written as the calls that make it.
impl fmt::Debug for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.axes.is_empty() { write!(f, "whole()") } else { write!(f, "over({:?})", self.axes) }?;
        self.sizes.iter().try_for_each(|sizes| write!(f, ".sizes({sizes:?})"))?;
        if self.halo == [0, 0] { Ok(()) } else { write!(f, ".halo({}, {})", self.halo[0], self.halo[1]) }
    }
}

/// One dimension of one rank's local array.
pub(super) struct Extent {
    /// The global indices of the shard.
    pub owned: Range<usize>,
    pub halo: [usize; 2],
    /// The global length, if the dimension wraps around.
    pub period: Option<usize>,
}

/// A global array's shape and how it is split over a [`Grid`]. Along axes that no dimension uses, ranks have copies.
///
/// It describes arrays and holds none. A rank's local array has the [`local_shape`](Self::local_shape), in row-major
/// order if it is a slice.
#[derive(derive_more::Debug, Clone)]
// The text is the same on all ranks, which compare it when they make a plan.
#[debug("{shape:?} split {splits:?} on a {:?} grid", grid.shape)]
pub struct Sharding {
    pub(super) grid: Grid,
    shape: Vec<usize>,
    splits: Vec<Split>,
    /// For each dimension, where each shard starts and the last one ends.
    bounds: Vec<Vec<usize>>,
    owned: Vec<Range<usize>>,
    local_shape: Vec<usize>,
}

fn bounds(grid: &Grid, dimension: usize, len: usize, split: &Split) -> Result<Vec<usize>, String> {
    let shards: usize = split.axes.iter().map(|&axis| grid.shape[axis]).product();
    let even = || (0..shards).map(|shard| len / shards + usize::from(shard < len % shards)).collect();
    let sizes: Vec<usize> = split.sizes.clone().unwrap_or_else(even);
    let total: u128 = sizes.iter().map(|&size| size as u128).sum();
    if sizes.len() != shards {
        Err(format!("dimension {dimension} has {shards} shards, but {} sizes", sizes.len()))
    } else if total != len as u128 {
        Err(format!("dimension {dimension} has length {len}, but its sizes add up to {total}"))
    } else if split.halo.iter().fold(len, |len, &width| len.saturating_add(width)) > MAX_LEN {
        Err(format!("dimension {dimension} with its halo is longer than {MAX_LEN}"))
    } else {
        Ok(sizes.iter().chain([&0]).scan(0, |end, size| Some(std::mem::replace(end, *end + size))).collect())
    }
}

impl Sharding {
    /// Splits an array of `shape` over `grid`, with one [`Split`] for each dimension. It is collective.
    #[track_caller]
    pub fn new(grid: &Grid, shape: &[usize], splits: &[Split]) -> Result<Self> {
        let sharding = Self::describe(grid, shape, splits);
        agree::<()>(&grid.comm, "the shape of the array", &shape, Ok(()))?;
        agree::<()>(&grid.comm, "the splits", &splits, sharding.as_ref().map(drop).map_err(String::clone))?;
        Ok(sharding.expect("`agree` fails if this rank's arguments are invalid"))
    }

    fn describe(grid: &Grid, shape: &[usize], splits: &[Split]) -> Result<Self, String> {
        crate::base::expect_len("splits", splits.len(), shape.len(), 1)?;
        grid.check_axes(&axes_of(splits))?;
        let bounds = (0..shape.len()).map(|dimension| bounds(grid, dimension, shape[dimension], &splits[dimension]));
        let mut sharding = Self {
            grid: grid.clone(),
            shape: shape.to_vec(),
            splits: splits.to_vec(),
            bounds: bounds.collect::<Result<_, _>>()?,
            owned: Vec::new(),
            local_shape: Vec::new(),
        };
        for Extent { owned, halo, .. } in sharding.extents(grid.comm.rank()) {
            sharding.local_shape.push(halo[0] + owned.len() + halo[1]);
            sharding.owned.push(owned);
        }
        sharding.check_bytes(1).map(|()| sharding)
    }

    /// The grid that the array is split over.
    pub fn grid(&self) -> &Grid {
        &self.grid
    }

    /// The shape of the global array.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The global indices of this rank's shard, in each dimension.
    pub fn owned(&self) -> &[Range<usize>] {
        &self.owned
    }

    /// The global indices of the shard of `rank`, if there is such a rank.
    pub fn owned_by(&self, rank: usize) -> Option<Vec<Range<usize>>> {
        (rank < self.grid.comm.size()).then(|| self.extents(rank).into_iter().map(|extent| extent.owned).collect())
    }

    /// The shape of this rank's local array: its shard and the halo.
    pub fn local_shape(&self) -> &[usize] {
        &self.local_shape
    }

    /// How many elements this rank's local array has.
    pub fn local_len(&self) -> usize {
        self.local_shape.iter().product()
    }

    /// Where the shard lies in the local array, in each dimension.
    pub fn interior(&self) -> Vec<Range<usize>> {
        self.owned.iter().zip(&self.splits).map(|(owned, split)| split.halo[0]..split.halo[0] + owned.len()).collect()
    }

    /// The global index of each cell of the shard, with its position in a local array that is a slice. It allocates
    /// for each cell, so it is meant for set-up and output.
    pub fn cells(&self) -> impl Iterator<Item = (Vec<usize>, usize)> {
        let lens: Vec<usize> = self.owned.iter().map(Range::len).collect();
        let strides = dense_strides(&self.local_shape);
        (0..lens.iter().product()).map(move |cell| {
            let mut index = unravel(cell, &lens);
            let mut position = 0;
            for (dimension, index) in index.iter_mut().enumerate() {
                position += (self.splits[dimension].halo[0] + *index) * strides[dimension] as usize;
                *index += self.owned[dimension].start;
            }
            (index, position)
        })
    }

    pub(super) fn extents(&self, rank: usize) -> Vec<Extent> {
        let coordinates = unravel(rank, &self.grid.shape);
        let extent = |((split, bounds), &len): ((&Split, &Vec<usize>), &usize)| {
            let shard = self.grid.position(&coordinates, split.axes.iter().copied());
            let wraps = split.axes.first().is_some_and(|&axis| self.grid.periodic[axis]);
            Extent { owned: bounds[shard]..bounds[shard + 1], halo: split.halo, period: wraps.then_some(len) }
        };
        self.splits.iter().zip(&self.bounds).zip(&self.shape).map(extent).collect()
    }

    /// The number of the replica of the global array that `rank` holds a part of.
    pub(super) fn replica(&self, rank: usize) -> usize {
        self.grid.position(&unravel(rank, &self.grid.shape), self.grid.other_axes(&axes_of(&self.splits)))
    }

    /// Checks that the local array can be addressed if an element has `size` bytes.
    pub(super) fn check_bytes(&self, size: usize) -> Result<(), String> {
        match self.local_shape.iter().fold(size.max(1), |bytes, &len| bytes.saturating_mul(len.max(1))) <= MAX_LEN {
            true => Ok(()),
            false => Err(format!("a local array of shape {:?} is too large to address", self.local_shape)),
        }
    }
}

fn axes_of(splits: &[Split]) -> Vec<usize> {
    splits.iter().flat_map(|split| split.axes.iter().copied()).collect()
}
