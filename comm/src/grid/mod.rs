//! Grids of ranks, arrays that are sharded over them, halos and resharding.
//!
//! ```
//! use allhands::grid::{Corners, Grid, Halo, Sharding, Split};
//!
//! allhands::spawn(3, |comm| -> allhands::Result<()> {
//!     let ring = Grid::balanced(&comm, &[true])?;
//!     let sharding = Sharding::new(&ring, &[6], &[Split::over([0]).halo(1, 1)])?;
//!     let start = sharding.owned()[0].start;
//!     let mut field = [0, start, start + 1, 0];
//!     Halo::new(&sharding, Corners::Without)?.update(&mut field)?;
//!     assert_eq!((field[0], field[3]), ((start + 5) % 6, (start + 2) % 6));
//!     Ok(())
//! })?
//! .into_iter()
//! .collect::<allhands::Result<()>>()?;
//! # Ok::<(), allhands::Error>(())
//! ```
//!
//! A grid has *axes* and an array has *dimensions*. A rank's *shard* is the part of the array that it owns, and its
//! *local array* is the shard with the halo around it.

mod array;
mod copy;
mod halo;
mod header;
mod neighbourhood;
mod overlap;
mod plan;
mod reshard;
mod sharding;
mod shift;
mod slots;

use std::fmt::Debug;
use std::sync::Arc;

pub use array::{Array, ArrayMut};
pub use halo::{Corners, Halo};
use neighbourhood::Abandoned;
pub use plan::Pending;
pub use reshard::Reshard;
pub use sharding::{Sharding, Split};
use slots::ExchangeCounters;

use crate::algorithms::Work;
use crate::call::Signature;
use crate::{Communicator, Operation, Result};

/// The ranks of a communicator, laid out along axes. The last axis runs fastest, and ranks keep their numbers.
///
/// A grid talks over a duplicate of the communicator, so its messages never meet the program's. Clones share it.
#[derive(derive_more::Debug, Clone)]
#[debug("Grid(at {coordinates:?} of {shape:?}, periodic {periodic:?})")]
pub struct Grid {
    /// It is dropped before `comm`, so that this rank leaves only once these exchanges have ended.
    abandoned: Arc<Abandoned>,
    counters: Arc<ExchangeCounters>,
    comm: Arc<Communicator>,
    shape: Vec<usize>,
    periodic: Vec<bool>,
    coordinates: Vec<usize>,
}

/// Checks that all ranks give one `value` and data type, and that all are `valid`. Returns the call's number.
#[track_caller]
fn agree<T: 'static>(comm: &Communicator, name: &str, value: &dyn Debug, valid: Result<(), String>) -> Result<u64> {
    let mut guard = comm.begin_call(Operation::Agree)?;
    guard.run(Signature::same::<T>(0).with_value(name, &format!("{value:?}")), valid.map(|()| Work::nothing()))?;
    Ok(guard.call.sequence)
}

/// `count` factors of `ranks` in falling order, none above `limit`, and as even as can be: the first is the smallest
/// possible, then the second, and so on.
fn factors(ranks: usize, count: usize, limit: usize) -> Option<Vec<usize>> {
    if ranks == 1 || count == 0 {
        return (ranks == 1).then(|| vec![1; count]);
    }
    let mut firsts = (2..=limit.min(ranks)).filter(|&first| ranks.is_multiple_of(first));
    firsts.find_map(|first| Some([vec![first], factors(ranks / first, count - 1, first)?].concat()))
}

/// Fills in the free axes of the `requested` shape, as `MPI_Dims_create` does.
fn complete_shape(requested: &[usize], ranks: usize) -> Result<Vec<usize>, String> {
    let fixed =
        requested.iter().filter(|&&len| len != Grid::FREE).fold(1, |product: usize, &len| product.saturating_mul(len));
    let free = requested.iter().filter(|&&len| len == Grid::FREE).count();
    let chosen = factors(ranks / fixed, free, ranks).filter(|_| ranks.is_multiple_of(fixed));
    let mut chosen =
        chosen.ok_or_else(|| format!("{ranks} ranks cannot fill a grid of shape {requested:?}"))?.into_iter();
    Ok(requested.iter().filter_map(|&len| if len == Grid::FREE { chosen.next() } else { Some(len) }).collect())
}

impl Grid {
    /// In a shape, an axis whose length the grid chooses.
    pub const FREE: usize = 0;

    /// Lays the ranks out in `shape`. The axes that are `periodic` wrap around. It is collective.
    ///
    /// [`FREE`](Self::FREE) axes get falling lengths that are as even as the number of ranks allows.
    #[track_caller]
    pub fn new(comm: &Communicator, shape: &[usize], periodic: &[bool]) -> Result<Self> {
        let complete = complete_shape(shape, comm.size());
        let (shape, valid) = (complete.clone().unwrap_or_else(|_| shape.to_vec()), complete.map(drop));
        agree::<()>(comm, "the shape of the grid", &shape, valid)?;
        let valid = crate::base::expect_len("periodic", periodic.len(), shape.len(), 1);
        agree::<()>(comm, "the periodic axes", &periodic, valid)?;
        let coordinates = unravel(comm.rank(), &shape);
        let comm = Arc::new(comm.duplicate()?);
        let counters = Arc::new(ExchangeCounters::new(&comm)?);
        Ok(Self { abandoned: Arc::default(), counters, comm, shape, periodic: periodic.to_vec(), coordinates })
    }

    /// A grid with one [`FREE`](Self::FREE) axis for each entry of `periodic`. It is collective.
    #[track_caller]
    pub fn balanced(comm: &Communicator, periodic: &[bool]) -> Result<Self> {
        Self::new(comm, &vec![Self::FREE; periodic.len()], periodic)
    }

    /// How many ranks lie along each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Which axes wrap around.
    pub fn periodic(&self) -> &[bool] {
        &self.periodic
    }

    /// Where this rank is.
    pub fn coordinates(&self) -> &[usize] {
        &self.coordinates
    }

    /// Where `rank` is, if there is such a rank.
    pub fn coordinates_of(&self, rank: usize) -> Option<Vec<usize>> {
        (rank < self.comm.size()).then(|| unravel(rank, &self.shape))
    }

    /// The rank at `coordinates`, if they are within the grid.
    pub fn rank_at(&self, coordinates: &[usize]) -> Option<usize> {
        let is_inside =
            coordinates.len() == self.shape.len() && coordinates.iter().zip(&self.shape).all(|(c, n)| c < n);
        is_inside.then(|| self.position(coordinates, 0..self.shape.len()))
    }

    /// The rank `offset` steps along `axis`, or `None` beyond the end of an axis that does not wrap around.
    ///
    /// # Panics
    /// If there is no such axis.
    pub fn neighbour(&self, axis: usize, offset: isize) -> Option<usize> {
        self.rank_at_offset(axis, offset as i128)
    }

    /// A communicator of the ranks whose coordinates differ from this rank's only in `axes`, of which the last runs
    /// fastest. It is collective over the whole grid.
    #[track_caller]
    pub fn along(&self, axes: &[usize]) -> Result<Communicator> {
        agree::<()>(&self.comm, "the axes", &axes, self.check_axes(axes))?;
        let colour = self.position(&self.coordinates, self.other_axes(axes));
        self.comm.split(colour, self.position(&self.coordinates, axes.iter().copied()))
    }

    pub(crate) fn communicator(&self) -> &Communicator {
        &self.comm
    }

    fn rank_at_offset(&self, axis: usize, offset: i128) -> Option<usize> {
        let mut coordinates = self.coordinates.clone();
        let there = coordinates[axis] as i128 + offset;
        let there = if self.periodic[axis] { there.rem_euclid(self.shape[axis] as i128) } else { there };
        coordinates[axis] = there.try_into().ok()?;
        self.rank_at(&coordinates)
    }

    /// The number of the rank at `coordinates` among those that differ from it only in `axes`.
    fn position(&self, coordinates: &[usize], axes: impl Iterator<Item = usize>) -> usize {
        axes.fold(0, |position, axis| position * self.shape[axis] + coordinates[axis])
    }

    fn other_axes(&self, axes: &[usize]) -> impl Iterator<Item = usize> {
        (0..self.shape.len()).filter(|axis| !axes.contains(axis))
    }

    fn check_axes(&self, axes: &[usize]) -> Result<(), String> {
        axes.iter().enumerate().try_for_each(|(index, axis)| match *axis < self.shape.len() {
            false => Err(format!("there is no axis {axis} in a grid of shape {:?}", self.shape)),
            true if axes[..index].contains(axis) => Err(format!("axis {axis} of the grid is named twice")),
            true => Ok(()),
        })
    }
}

/// The coordinates of `index` in a row-major `shape`.
fn unravel(mut index: usize, shape: &[usize]) -> Vec<usize> {
    let mut coordinates = vec![0; shape.len()];
    for (coordinate, len) in coordinates.iter_mut().zip(shape).rev() {
        (*coordinate, index) = (index % len, index / len);
    }
    coordinates
}
