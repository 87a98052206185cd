//! Filling the cells around each shard.

use std::cell::{Ref, RefCell};

use bytemuck::Pod;

use super::overlap::Fill;
use super::plan::Plan;
use super::{Array, ArrayMut, Pending, Sharding};
use crate::Result;
use crate::reduction::scalar::Scalar;

/// Whether a halo update fills the cells that are outside the shard in more than one dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Corners {
    /// It does, as a box stencil needs.
    With,
    /// It leaves them as they are, which is enough for a star stencil.
    Without,
}

/// A planned halo update, for any number of arrays of one [`Sharding`].
///
/// Halo cells beyond an edge that does not wrap around are left as they are, and can hold boundary conditions.
///
/// An update involves only the ranks that share cells. Each pair checks that both run this plan on arrays of the
/// right shape. If not, both get the error and write nothing, and the plan works on.
#[derive(derive_more::Debug)]
#[debug("Halo {{ .. }}")]
pub struct Halo<T> {
    plan: RefCell<Plan<T>>,
}

impl<T: Pod> Halo<T> {
    /// Plans the update of the halo of `sharding`. It is collective.
    #[track_caller]
    pub fn new(sharding: &Sharding, corners: Corners) -> Result<Self> {
        let (fill, word) = if corners == Corners::With { (Fill::WholeHalo, "with") } else { (Fill::Faces, "without") };
        let plan = Plan::new([sharding; 2], fill, &format!("the halo {word} corners of {sharding:?}"), Ok(()))?;
        Ok(Self { plan: RefCell::new(plan) })
    }

    /// Copies into each halo cell of `field` the value that its owner has.
    #[track_caller]
    pub fn update(&self, field: &mut (impl ArrayMut<T> + ?Sized)) -> Result<()> {
        // SAFETY: the field is borrowed mutably, and the plan fills its halo.
        unsafe { self.plan.borrow_mut().forward([&field.cells_mut(); 2]) }
    }

    /// Starts an [`update`](Self::update), which it matches on other ranks. [`Pending::finish`] writes the halo.
    #[track_caller]
    pub fn start(&mut self, field: &(impl Array<T> + ?Sized)) -> Pending<'_, T> {
        self.plan.get_mut().start(&field.cells())
    }

    pub(crate) fn plan(&self) -> Ref<'_, Plan<T>> {
        self.plan.borrow()
    }

    #[track_caller]
    pub(crate) fn adjoint(&self, gradient: &mut (impl ArrayMut<T> + ?Sized)) -> Result<()>
    where
        T: Scalar,
    {
        // SAFETY: as in `update`.
        unsafe { self.plan.borrow_mut().adjoint([&gradient.cells_mut(); 2]) }
    }
}
