//! Stand-ins that let the threads transport work where Linux's calls are missing.

use std::io;

/// This host's name, for messages only.
pub fn hostname() -> String {
    "localhost".into()
}

/// Describes `error`.
pub fn explain(error: &io::Error) -> String {
    error.to_string()
}

pub(crate) fn allowed_cpus() -> Vec<usize> {
    (0..std::thread::available_parallelism().map_or(1, usize::from)).collect()
}

pub(crate) mod futex {
    use std::sync::atomic::AtomicU32;
    use std::time::Duration;

    pub fn wait(_word: &AtomicU32, _expected: u32, timeout: Duration) {
        std::thread::sleep(timeout.min(Duration::from_micros(200)));
    }

    pub fn wake(_word: &AtomicU32) {}
}
