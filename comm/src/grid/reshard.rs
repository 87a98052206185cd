//! Moving an array from one sharding to another.

use std::cell::{Ref, RefCell};

use bytemuck::Pod;

use super::overlap::Fill;
use super::plan::Plan;
use super::{Array, ArrayMut, Pending, Sharding};
use crate::Result;
use crate::reduction::scalar::Scalar;

/// A planned move of a global array from one [`Sharding`] to another. Ranks check each other as in a
/// [`Halo`](super::Halo).
///
/// ```
/// use allhands::grid::{Grid, Reshard, Sharding, Split};
///
/// let columns = allhands::spawn(2, |comm| -> allhands::Result<_> {
///     let line = Grid::balanced(&comm, &[false])?;
///     let by_rows = Sharding::new(&line, &[2, 2], &[Split::over([0]), Split::whole()])?;
///     let by_columns = Sharding::new(&line, &[2, 2], &[Split::whole(), Split::over([0])])?;
///     let (row, mut column) = ([[1, 2], [3, 4]][comm.rank()], [0; 2]);
///     Reshard::new(&by_rows, &by_columns)?.run(&row, &mut column)?;
///     Ok(column)
/// })?;
/// assert_eq!(columns, [Ok([1, 3]), Ok([2, 4])]);
/// # Ok::<(), allhands::Error>(())
/// ```
#[derive(derive_more::Debug)]
#[debug("Reshard {{ .. }}")]
pub struct Reshard<T> {
    plan: RefCell<Plan<T>>,
}

impl<T: Pod> Reshard<T> {
    /// Plans the move between two shardings of one shape. It is collective. Their grids may differ, but have the same
    /// ranks in the same order.
    #[track_caller]
    pub fn new(from: &Sharding, to: &Sharding) -> Result<Self> {
        let valid = if from.shape() != to.shape() {
            Err(format!("an array of shape {:?} cannot become one of shape {:?}", from.shape(), to.shape()))
        } else if from.grid.comm.group().topology.job_ranks != to.grid.comm.group().topology.job_ranks {
            Err("the two shardings are over different ranks".into())
        } else {
            Ok(())
        };
        let plan = Plan::new([from, to], Fill::Shard, &format!("a reshard from {from:?} to {to:?}"), valid)?;
        Ok(Self { plan: RefCell::new(plan) })
    }

    /// Fills the shard in `target` from the shards in all ranks' `source`. No halo is read or written. Where the
    /// source has copies, a rank takes from the copy that it holds a part of.
    #[track_caller]
    pub fn run(&self, source: &(impl Array<T> + ?Sized), target: &mut (impl ArrayMut<T> + ?Sized)) -> Result<()> {
        // SAFETY: the target is borrowed mutably, and so is disjoint from the source.
        unsafe { self.plan.borrow_mut().forward([&source.cells(), &target.cells_mut()]) }
    }

    /// Starts a [`run`](Self::run), which it matches on other ranks. [`Pending::finish`] writes the target.
    #[track_caller]
    pub fn start(&mut self, source: &(impl Array<T> + ?Sized)) -> Pending<'_, T> {
        self.plan.get_mut().start(&source.cells())
    }

    pub(crate) fn plan(&self) -> Ref<'_, Plan<T>> {
        self.plan.borrow()
    }

    #[track_caller]
    pub(crate) fn adjoint(
        &self,
        source: &mut (impl ArrayMut<T> + ?Sized),
        target: &mut (impl ArrayMut<T> + ?Sized),
    ) -> Result<()>
    where
        T: Scalar,
    {
        // SAFETY: both are borrowed mutably.
        unsafe { self.plan.borrow_mut().adjoint([&source.cells_mut(), &target.cells_mut()]) }
    }
}
