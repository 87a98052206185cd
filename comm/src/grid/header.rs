//! The header that travels with the cells of an exchange, by which two ranks check that they make the same one.

use bytemuck::{Pod, Zeroable};

use crate::{Call, Communicator, Disagreement, Error};

/// How an array differs from the local shape. All zeros, the default, say that it does not.
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ShapeMismatch {
    /// [`Self::LEN`], [`Self::DIMENSIONS`] or the dimension whose length differs.
    what: usize,
    given: usize,
    needed: usize,
}

impl ShapeMismatch {
    pub const LEN: usize = usize::MAX;
    pub const DIMENSIONS: usize = usize::MAX - 1;

    #[inline]
    pub fn check(what: usize, given: usize, needed: usize) -> Result<(), Self> {
        if given == needed { Ok(()) } else { Err(Self { what, given, needed }) }
    }

    pub fn exists(self) -> bool {
        self.given != self.needed
    }
}

impl std::fmt::Display for ShapeMismatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.what {
            Self::LEN => write!(f, "the array has {} elements", self.given),
            Self::DIMENSIONS => write!(f, "the array has {} dimensions", self.given),
            dimension => write!(f, "the array has length {} in dimension {dimension}", self.given),
        }?;
        write!(f, ", but the sharding's local shape has {}", self.needed)
    }
}

/// Two ranks agree if their headers are equal and report no shape mismatch.
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    /// Twice the number of the call that made the plan, and one more for the adjoint. It is never zero.
    pub exchange: u64,
    pub shape_mismatch: ShapeMismatch,
}

impl Header {
    /// The error of the rank that sent this header, when `rank`, which may be itself, sent `theirs`.
    #[cold]
    pub fn explain(self, comm: &Communicator, call: Call, rank: usize, theirs: Self) -> Error {
        let who = comm.group().name(&[rank]);
        if theirs.shape_mismatch.exists() {
            return Error::InvalidArgument { call, rank, detail: format!("on {who}, {}", theirs.shape_mismatch) };
        }
        let [theirs, own] = [theirs, self].map(|header| match (header.exchange / 2, header.exchange % 2) {
            (0, _) => "another halo update or reshard".into(),
            (id, 0) => format!("the plan made in the grid's call #{id}"),
            (id, _) => format!("the adjoint of the plan made in the grid's call #{id}"),
        });
        let detail = format!("{who} runs {theirs}, but rank {} runs {own}", comm.rank());
        Error::Mismatch { call, what: Disagreement::Operation, ranks: vec![rank], detail }
    }
}
