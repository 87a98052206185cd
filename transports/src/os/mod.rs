//! What the threads transport needs from the operating system, for Linux and, more simply, for the rest.

pub(crate) mod fork;
#[cfg(target_os = "linux")]
mod limits;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
pub(crate) mod machine;
#[cfg(target_os = "linux")]
mod memory;
#[cfg(not(target_os = "linux"))]
mod portable;
mod tasks;

#[cfg(not(target_os = "linux"))]
pub use portable::*;
pub use tasks::{Sleep, Task};
#[cfg(target_os = "linux")]
pub use {limits::explain, linux::*, memory::available_memory};

/// The alignment of every mapping.
pub(crate) const PAGE: usize = 4096;
/// The size of a transparent huge page on x86-64, and on aarch64 with 4 KiB pages.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// A set of logical CPUs.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Cpus([u64; 16]);

impl Cpus {
    const LIMIT: usize = 1024;

    /// Those that the calling thread may run on.
    pub fn allowed() -> Self {
        allowed_cpus().into_iter().collect()
    }

    /// Whether `cpu` is in the set.
    pub fn contains(&self, cpu: usize) -> bool {
        self.0.get(cpu / 64).is_some_and(|word| word >> (cpu % 64) & 1 == 1)
    }

    /// The members, in rising order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        (0..Self::LIMIT).filter(|&cpu| self.contains(cpu))
    }
}

impl FromIterator<usize> for Cpus {
    fn from_iter<I: IntoIterator<Item = usize>>(members: I) -> Self {
        let mut cpus = Self::default();
        members.into_iter().filter(|&cpu| cpu < Self::LIMIT).for_each(|cpu| cpus.0[cpu / 64] |= 1 << (cpu % 64));
        cpus
    }
}
