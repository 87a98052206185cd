//! Calls on buffers in a GPU's memory. This is the only layer that depends on the feature `nccl`.
//!
//! Both of its modules offer the same [`Device`] and [`reduce_local`], so the layers above need no conditions.

#[cfg(feature = "nccl")]
pub(crate) mod cuda;
#[cfg(not(feature = "nccl"))]
mod disabled;

#[cfg(feature = "nccl")]
pub(crate) use cuda::{Device, reduce_local};
#[cfg(not(feature = "nccl"))]
pub(crate) use disabled::{Device, reduce_local};

/// Why the transports for GPUs cannot be had, if the build is the reason.
pub(crate) const OBSTACLE: Option<&str> =
    if cfg!(feature = "nccl") { None } else { Some("this program was built without the `nccl` feature of allhands") };

/// The device memory of a call's send and receive buffers. One that is both counts as the second.
pub(crate) type Views<'a> = [Option<allhands_transports::DeviceView<'a>>; 2];
