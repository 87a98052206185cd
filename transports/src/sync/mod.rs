//! How ranks wait for each other, and the lock-free protocols of shared memory, which `model` checks under loom.

#[cfg(all(loom, test))]
mod model;
pub mod protocol;
pub mod staging;
pub mod wait;
