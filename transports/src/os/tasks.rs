//! What this process's threads are doing, as far as Linux's `/proc` tells. Elsewhere nothing is known.

use std::fs;

/// A thread of this process, by its number in `/proc`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Task(u32);

/// How a thread sleeps on a lock, a channel, a condition variable or another thread's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// Until another thread of this process wakes it.
    Indefinite,
    /// Until then, or until some time has passed.
    Timed,
}

impl Task {
    /// The calling thread.
    pub fn current() -> Option<Self> {
        fs::read_link("/proc/thread-self").ok()?.file_name()?.to_str()?.parse().ok().map(Self)
    }

    /// The process's first thread.
    pub fn main() -> Option<Self> {
        fs::read_link("/proc/self").ok()?.to_str()?.parse().ok().map(Self)
    }

    /// All threads of the process.
    pub fn all() -> Option<Vec<Self>> {
        let task = |entry: std::io::Result<fs::DirEntry>| entry.ok()?.file_name().to_str()?.parse().ok().map(Self);
        fs::read_dir("/proc/self/task").ok()?.map(task).collect()
    }

    fn read(self, file: &str) -> Option<String> {
        fs::read_to_string(format!("/proc/self/task/{}/{file}", self.0)).ok()
    }

    /// The first 15 bytes of its name. A thread that was given none has that of the thread that started it.
    pub fn name(self) -> Option<String> {
        self.read("comm").map(|name| name.trim_end().into())
    }

    /// How often it has left its core, unless it is running or about to.
    pub fn switches_while_asleep(self) -> Option<u64> {
        let status = self.read("status").filter(|status| status.contains("\nState:\tS"))?;
        let counts = status.lines().filter_map(|line| line.split_once("ctxt_switches:"));
        counts.map(|(_, count)| count.trim().parse::<u64>().ok()).reduce(|a, b| Some(a? + b?))?
    }

    /// None if it runs, or waits for anything else, such as a clock, a file or another process.
    pub fn sleep(self) -> Option<Sleep> {
        #[cfg(target_os = "linux")]
        {
            // The number of the system call, and then its arguments in hexadecimal.
            let line = self.read("syscall")?;
            let words: Vec<&str> = line.split(' ').collect();
            let argument = |index: usize| u64::from_str_radix(words.get(index + 1)?.strip_prefix("0x")?, 16).ok();
            (words[0].parse() == Ok(libc::SYS_futex)).then_some(())?;
            let (operation, expected, timeout) = (argument(1)? as i32, argument(2)? as u32, argument(3)?);
            // A join waits on a futex that is not private, for as long as that holds the other thread's number.
            let is_join = || expected != self.0 && Self(expected).name().is_some();
            (operation & libc::FUTEX_PRIVATE_FLAG != 0 || is_join()).then_some(())?;
            Some(if timeout == 0 { Sleep::Indefinite } else { Sleep::Timed })
        }
        #[cfg(not(target_os = "linux"))]
        None
    }
}
