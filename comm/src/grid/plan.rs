//! A planned exchange of boxes: what halo updates, resharding and their adjoints all are.
//!
//! Forwards it packs boxes of the source array and overwrites boxes of the target array. The adjoint packs the same
//! boxes of the target array, adds them to those of the source array, and zeroes what it packed.

use std::cell::Cell;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::array::{ArrayMut, View};
use super::copy::{Action, Clear, Each, Loop, LoopNest, Overwrite, Pack, dense_strides};
use super::header::{Header, ShapeMismatch};
use super::neighbourhood::Neighbourhood;
use super::overlap::{Cuboid, Fill, SOURCE, TARGET, cuboids, volume};
use super::{Sharding, agree};
use crate::reduction::scalar::Scalar;
use crate::{Communicator, Operation, Result};

/// The two sides of a loop nest between an array and packed cells.
const ARRAY: usize = 0;
const PACKED: usize = 1;

/// The source or the target array.
struct Side {
    /// [`SOURCE`] or [`TARGET`].
    index: usize,
    shape: Vec<usize>,
    len: usize,
    dense_strides: Vec<isize>,
    /// The boxes for each peer, and last those that this rank copies from its own source to its own target.
    cuboids: Vec<Vec<Cuboid>>,
    /// The strides of the last array seen, and the loops that pack its boxes.
    strides: Vec<isize>,
    nests: Vec<Vec<LoopNest>>,
}

impl Side {
    fn new(index: usize, sharding: &Sharding, cuboids: Vec<Vec<Cuboid>>) -> Self {
        let (shape, len) = (sharding.local_shape().to_vec(), sharding.local_len());
        Self {
            index,
            dense_strides: dense_strides(&shape),
            shape,
            len,
            cuboids,
            strides: Vec::new(),
            nests: Vec::new(),
        }
    }

    /// *Binds* `view`: checks that it has the local shape, and makes the loop nests for its strides unless they are the
    /// last array's. Tells whether they changed.
    #[inline]
    fn bind<T>(&mut self, view: &View<'_, T>) -> Result<bool, ShapeMismatch> {
        if let Some((shape, _)) = view.layout {
            ShapeMismatch::check(ShapeMismatch::DIMENSIONS, shape.len(), self.shape.len())?;
            (0..shape.len()).try_for_each(|index| ShapeMismatch::check(index, shape[index], self.shape[index]))?;
        }
        ShapeMismatch::check(ShapeMismatch::LEN, view.len, self.len)?;
        let strides = view.layout.map_or(&self.dense_strides[..], |layout| layout.1);
        let is_new = self.nests.is_empty() || !strides.iter().eq(&self.strides);
        if is_new {
            self.strides = strides.to_vec();
            self.nests = self.cuboids.iter().map(|cuboids| self.packing(cuboids)).collect();
        }
        Ok(is_new)
    }

    fn offset(&self, cuboid: &Cuboid) -> isize {
        cuboid.iter().zip(&self.strides).map(|(span, stride)| span.starts[self.index] as isize * stride).sum()
    }

    /// A range that holds the offsets of all cells of the bound array. Its strides may be negative.
    fn offsets(&self) -> Range<isize> {
        let reaches =
            self.shape.iter().zip(&self.strides).map(|(&len, stride)| len.saturating_sub(1) as isize * stride);
        reaches.fold(0..1, |range, reach| range.start + reach.min(0)..range.end + reach.max(0))
    }

    /// Packed boxes lie one after another, each in row-major order.
    fn packing(&self, cuboids: &[Cuboid]) -> Vec<LoopNest> {
        let mut end = 0;
        let pack = |cuboid: &Cuboid| {
            let start = end as isize;
            end += volume(cuboid);
            let lens: Vec<usize> = cuboid.iter().map(|span| span.len).collect();
            nest(cuboid, [self.offset(cuboid), start], [&self.strides, &dense_strides(&lens)])
        };
        cuboids.iter().map(pack).collect()
    }

    fn own_nests(&self) -> &[LoopNest] {
        &self.nests[self.nests.len() - 1]
    }

    fn own_cuboids(&self) -> &[Cuboid] {
        &self.cuboids[self.cuboids.len() - 1]
    }
}

fn nest(cuboid: &Cuboid, offsets: [isize; 2], strides: [&[isize]; 2]) -> LoopNest {
    let over_dimension = |index: usize| Loop { len: cuboid[index].len, strides: strides.map(|strides| strides[index]) };
    LoopNest::new(offsets, (0..cuboid.len()).map(over_dimension))
}

/// [`LoopNest::apply`] for a list of boxes.
///
/// # Safety
/// As for that, with each nest.
#[inline]
unsafe fn apply<T>(nests: &[LoopNest], origins: [*mut T; 2], reading: usize, action: impl Action<T>) {
    // SAFETY: the caller vouches for the arrays.
    nests.iter().for_each(|nest| unsafe { nest.apply(origins, reading, action) });
}

pub(crate) struct Plan<T> {
    /// The number of the call that made it, which is the same on all ranks.
    id: u64,
    sides: [Side; 2],
    /// The loops for the boxes that this rank gives itself, if they are up to date with both sides' strides.
    own_copies: Option<Vec<LoopNest>>,
    /// Those boxes, packed, during a non-blocking exchange.
    snapshot: Vec<T>,
    /// For the adjoint of half floats, a sum for each offset in the source. All are zero between calls, and only the
    /// pages that are used take memory.
    sums: Vec<f32>,
    neighbourhood: Neighbourhood,
}

impl<T: Pod> Plan<T> {
    /// Plans to `fill` cells of an array with the second sharding from the shards of one with the first. It is
    /// collective, and ranks agree on the `description`.
    #[track_caller]
    pub(super) fn new(
        shardings: [&Sharding; 2],
        fill: Fill,
        description: &str,
        valid: Result<(), String>,
    ) -> Result<Self> {
        let grid = &shardings[SOURCE].grid;
        let (comm, rank) = (&*grid.comm, grid.comm.rank());
        let valid = valid.and_then(|()| shardings.iter().try_for_each(|sharding| sharding.check_bytes(size_of::<T>())));
        let id = agree::<T>(comm, "the exchange to plan", &format_args!("{description}"), valid)?;
        let (mut peers, mut sent, mut received) = (Vec::new(), Vec::new(), Vec::new());
        for peer in Neighbourhood::order(grid).into_iter().chain([rank]) {
            let boxes = [(rank, peer), (peer, rank)].map(|(from, to)| cuboids(shardings, from, to, fill));
            if peer == rank || boxes.iter().any(|boxes| !boxes.is_empty()) {
                peers.push((
                    peer,
                    boxes.each_ref().map(|boxes| boxes.iter().map(volume).sum::<usize>() * size_of::<T>()),
                ));
                let [to_peer, from_peer] = boxes;
                sent.push(to_peer);
                received.push(from_peer);
            }
        }
        let operation = if matches!(fill, Fill::Shard) { Operation::Reshard } else { Operation::Halo };
        let neighbourhood = Neighbourhood::new(grid, &peers[..peers.len() - 1], operation)?;
        let sides = [Side::new(SOURCE, shardings[SOURCE], sent), Side::new(TARGET, shardings[TARGET], received)];
        Ok(Self { id, sides, own_copies: None, snapshot: Vec::new(), sums: Vec::new(), neighbourhood })
    }

    pub fn target_len(&self) -> usize {
        self.sides[TARGET].len
    }

    /// See [`Neighbourhood::last_exchange`].
    pub fn last_exchange(&self) -> (&Communicator, Vec<(usize, u64)>) {
        self.neighbourhood.last_exchange()
    }

    /// Fills the target from the source.
    ///
    /// # Safety
    /// The target may be written. The two are disjoint, or they are one array and the plan fills its halo.
    #[track_caller]
    pub unsafe fn forward(&mut self, arrays: [&View<'_, T>; 2]) -> Result<()> {
        let _probe = self.neighbourhood.probe("");
        self.exchange(arrays, SOURCE)?;
        // SAFETY: the exchange was agreed, and the caller vouches for the arrays.
        unsafe { self.deliver(arrays, SOURCE, Overwrite) };
        Ok(())
    }

    /// Moves the target's gradient to the source's.
    ///
    /// # Safety
    /// As for [`Self::forward`], and the source may be written too.
    #[track_caller]
    pub unsafe fn adjoint(&mut self, arrays: [&View<'_, T>; 2]) -> Result<()>
    where
        T: Scalar,
    {
        let _probe = self.neighbourhood.probe("");
        self.exchange(arrays, TARGET)?;
        // SAFETY: the exchange was agreed, so both arrays are bound. The caller vouches for the rest.
        unsafe {
            if T::IS_HALF {
                self.add_rounding_once(arrays);
            } else {
                let add = |term: T, cell: *mut T| cell.write_unaligned(cell.read_unaligned() + term);
                self.deliver(arrays, TARGET, Each(add));
            }
            self.sides[TARGET].nests.iter().for_each(|nests| apply(nests, [arrays[TARGET].origin; 2], PACKED, Clear));
        }
        Ok(())
    }

    /// Adds half floats to the source's gradient. A cell can get many terms, so a first pass sums them in `f32`, and
    /// a second moves each sum to its cell.
    ///
    /// # Safety
    /// As for [`Self::deliver`] from the target.
    unsafe fn add_rounding_once(&mut self, arrays: [&View<'_, T>; 2])
    where
        T: Scalar,
    {
        let (offsets, mut memory) = (self.sides[SOURCE].offsets(), std::mem::take(&mut self.sums));
        if memory.len() < offsets.len() {
            memory = bytemuck::zeroed_vec(offsets.len());
        }
        let sums = Cell::from_mut(bytemuck::cast_slice_mut::<f32, T::Wide>(&mut memory)).as_slice_of_cells();
        let lowest = arrays[SOURCE].origin.wrapping_offset(offsets.start).addr();
        let sum_of = |cell: *mut T| &sums[(cell.addr() - lowest) / size_of::<T>()];
        let collect = |term: T, cell: *mut T| sum_of(cell).update(|sum| sum + term.to_wide());
        // SAFETY: the caller vouches for the arrays, and `deliver` passes cells of the source.
        unsafe {
            let store_sum = |_: T, cell: *mut T| {
                let sum = sum_of(cell).replace(Zeroable::zeroed());
                cell.write_unaligned(T::from_wide(cell.read_unaligned().to_wide() + sum));
            };
            self.deliver(arrays, TARGET, Each(collect));
            self.deliver(arrays, TARGET, Each(store_sum));
        }
        self.sums = memory;
    }

    /// [Binds](Side::bind) both arrays, sends the cells of the side that is `sending`, and waits for the peers'.
    #[inline]
    #[track_caller]
    fn exchange(&mut self, arrays: [&View<'_, T>; 2], sending: usize) -> Result<()> {
        let fit = self.bind(1 - sending, arrays[1 - sending]);
        self.send(arrays[sending], sending, fit, false)?;
        self.neighbourhood.wait()
    }

    /// Applies `action` to the cells that have come, and to those that this rank gives itself.
    ///
    /// # Safety
    /// It follows an [`exchange`](Self::exchange) of these arrays that succeeded. The array of the side that is not
    /// `sending` may be written, and no cell is both read and written.
    #[inline]
    unsafe fn deliver(&mut self, arrays: [&View<'_, T>; 2], sending: usize, action: impl Action<T>) {
        let [source, target] = &self.sides;
        let own_copies = self.own_copies.get_or_insert_with(|| {
            let copy = |cuboid| {
                nest(cuboid, [source.offset(cuboid), target.offset(cuboid)], [&source.strides, &target.strides])
            };
            source.own_cuboids().iter().map(copy).collect()
        });
        // SAFETY: the exchange was agreed, so both arrays are bound. The caller vouches for the rest.
        unsafe {
            apply(own_copies, arrays.map(|array| array.origin), sending, action);
            self.unpack(arrays[1 - sending], 1 - sending, action);
        }
    }

    /// Packs and sends the source's cells, which are not looked at again.
    #[track_caller]
    pub fn start(&mut self, source: &View<'_, T>) -> Pending<'_, T> {
        let _probe = self.neighbourhood.probe("started, ");
        let sent = self.send(source, SOURCE, Ok(()), true);
        if sent == Ok(true) {
            let side = &self.sides[SOURCE];
            self.snapshot.resize(side.own_cuboids().iter().map(volume).sum(), T::zeroed());
            // SAFETY: the source is bound, and the snapshot has room for its boxes.
            unsafe { apply(side.own_nests(), [source.origin, self.snapshot.as_mut_ptr()], ARRAY, Overwrite) };
        }
        Pending { plan: self, sent: sent.map(drop) }
    }

    #[inline]
    fn bind(&mut self, side: usize, view: &View<'_, T>) -> Result<(), ShapeMismatch> {
        if self.sides[side].bind(view)? {
            self.own_copies = None;
        }
        Ok(())
    }

    /// Posts the header and, if both arrays have the right shape, the cells of `view`. Tells whether they have.
    #[inline]
    #[track_caller]
    fn send(
        &mut self,
        view: &View<'_, T>,
        side: usize,
        other_fits: Result<(), ShapeMismatch>,
        in_background: bool,
    ) -> Result<bool> {
        let fit = self.bind(side, view).and(other_fits);
        for (index, outbox) in self.neighbourhood.open(side)?.enumerate() {
            if fit.is_ok() {
                // SAFETY: the array is bound, and the outbox has room for its boxes that nobody else uses now.
                unsafe { apply(&self.sides[side].nests[index], [view.origin, outbox.cast()], ARRAY, Pack) };
            }
        }
        let header = Header { exchange: 2 * self.id + side as u64, shape_mismatch: fit.err().unwrap_or_default() };
        // SAFETY: the exchange has been opened.
        unsafe { self.neighbourhood.post(header, in_background) };
        Ok(fit.is_ok())
    }

    /// # Safety
    /// The exchange was agreed, and `view` is bound to `side` and may be written.
    #[inline]
    unsafe fn unpack(&mut self, view: &View<'_, T>, side: usize, action: impl Action<T>) {
        for (inbox, nests) in self.neighbourhood.inboxes().zip(&self.sides[side].nests) {
            // SAFETY: the peer packed these boxes and leaves them alone. The caller vouches for the array.
            unsafe { apply(nests, [view.origin, inbox.cast()], PACKED, action) };
        }
    }
}

/// A halo update or a reshard that has been started.
///
/// It borrows no array: the values are those at the start, and the program may read and write its arrays meanwhile.
/// If it is dropped, peers still get this rank's cells, and this rank's are not filled. Dropping the grid, with all its
/// shardings and plans, then waits until the peers on other hosts have made their side of the exchange.
#[derive(derive_more::Debug)]
#[must_use = "only `finish` fills the cells"]
#[debug("Pending {{ .. }}")]
pub struct Pending<'a, T> {
    plan: &'a mut Plan<T>,
    sent: Result<()>,
}

impl<T: Pod> Pending<'_, T> {
    /// Whether [`finish`](Self::finish) would not have to wait.
    pub fn is_finished(&mut self) -> bool {
        self.sent.is_err() || self.plan.neighbourhood.is_finished()
    }

    /// Waits for the peers' cells and writes them to `target`. If that has the wrong shape, only this rank fails.
    #[track_caller]
    pub fn finish(self, target: &mut (impl ArrayMut<T> + ?Sized)) -> Result<()> {
        let (plan, target) = (self.plan, target.cells_mut());
        self.sent?;
        let _probe = plan.neighbourhood.probe_wait();
        plan.neighbourhood.wait()?;
        if let Err(shape_mismatch) = plan.bind(TARGET, &target) {
            return Err(plan.neighbourhood.refuse(Header { shape_mismatch, ..Header::default() }));
        }
        let own = plan.sides[TARGET].own_nests();
        // SAFETY: the exchange was agreed, so the snapshot was taken. The target is bound and borrowed mutably.
        unsafe {
            apply(own, [target.origin, plan.snapshot.as_mut_ptr()], PACKED, Overwrite);
            plan.unpack(&target, TARGET, Overwrite);
        }
        Ok(())
    }
}
