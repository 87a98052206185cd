//! What the transports need from the operating system. Other systems than Linux get enough for ranks as threads.

mod mapping;
mod memory;
pub(crate) mod process;
mod tasks;
pub(crate) mod topology;
mod worker;

cfg_select! {
    target_os = "linux" => {
        mod limits;
        mod linux;
        pub use {limits::explain, linux::*};
    }
    _ => {
        mod portable;
        pub use portable::*;
    }
}

pub(crate) use mapping::{HUGE_PAGE, Mapping, PAGE};
pub use {memory::available_memory, process::at_exit, tasks::*, worker::Worker};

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

    /// The members, in rising order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        (0..Self::LIMIT).filter(|&cpu| self.0[cpu / 64] >> (cpu % 64) & 1 == 1)
    }
}

impl FromIterator<usize> for Cpus {
    fn from_iter<I: IntoIterator<Item = usize>>(members: I) -> Self {
        let mut cpus = Self::default();
        members.into_iter().filter(|&cpu| cpu < Self::LIMIT).for_each(|cpu| cpus.0[cpu / 64] |= 1 << (cpu % 64));
        cpus
    }
}

/// Prints a line on standard error in one piece. Unlike `eprintln!`, it does not panic if nobody is reading.
pub fn report(text: std::fmt::Arguments<'_>) {
    let _best_effort = std::io::Write::write_all(&mut std::io::stderr(), format!("allhands: {text}\n").as_bytes());
}

/// Locks a mutex whose data stays usable when a holder panics.
#[inline]
pub fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// As [`lock`], unless another thread has the mutex.
#[inline]
pub fn try_lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> Option<std::sync::MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(std::sync::TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(std::sync::TryLockError::WouldBlock) => None,
    }
}

/// Equal for processes that compete for one kernel's cores and memory, whether or not they can share any.
pub fn kernel_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| hostname())
}
