//! Running a scenario as processes, with a deadline.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

/// The exit code of a rank whose `init` failed.
pub const INIT_FAILED: u8 = 7;
const DEADLINE: Duration = Duration::from_secs(180);

/// Prints a line in one write, so that the ranks' lines do not mix.
pub fn say(line: impl std::fmt::Display) {
    std::io::stdout().write_all(format!("{line}\n").as_bytes()).unwrap();
}

pub fn this_program() -> String {
    std::env::current_exe().unwrap().to_str().unwrap().into()
}

/// Waits until `condition` holds, and fails if that takes more than `limit`.
#[track_caller]
pub fn eventually(what: &str, limit: Duration, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < limit, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// A launcher's command line, to which the rank's is added.
#[derive(Clone)]
pub struct Job {
    words: Vec<String>,
    variables: Vec<(String, String)>,
}

impl Job {
    pub fn under(launcher: &[&str]) -> Self {
        Self { words: Vec::new(), variables: Vec::new() }.wrapped(launcher)
    }

    pub fn local(ranks: usize) -> Self {
        Self::under(&[&this_program(), "as-launcher", &ranks.to_string(), "stop"])
    }

    /// Thread ranks in a process of their own, which can have its own environment.
    pub fn threads(ranks: usize) -> Self {
        Self::under(&[&this_program(), "as-threads", &ranks.to_string()])
    }

    pub fn keeping_going(ranks: usize) -> Self {
        Self::under(&[&this_program(), "as-launcher", &ranks.to_string(), "keep-going"])
    }

    /// Runs each rank through `wrapper`.
    pub fn wrapped(mut self, wrapper: &[&str]) -> Self {
        self.words.extend(wrapper.iter().map(|&word| word.into()));
        self
    }

    /// Runs the launcher through `wrapper`.
    pub fn inside(mut self, wrapper: &[&str]) -> Self {
        self.words.splice(..0, wrapper.iter().map(|&word| word.into()));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    pub fn start(&self, scenario: &str, argument: &str) -> Running {
        let output = tempfile::tempfile().unwrap();
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]).args([&this_program(), "as-rank", scenario, argument]);
        command.envs(self.variables.clone()).stdin(Stdio::null());
        let child = command.stdout(output.try_clone().unwrap()).stderr(output.try_clone().unwrap()).spawn().unwrap();
        Running { child, output }
    }

    pub fn run(&self, scenario: &str, argument: &str) -> Ended {
        self.start(scenario, argument).wait()
    }

    #[track_caller]
    pub fn passes(&self, scenario: &str, argument: &str) -> Ended {
        self.run(scenario, argument).succeeded()
    }
}

pub struct Running {
    pub child: Child,
    output: File,
}

impl Running {
    pub fn output(&self) -> String {
        let mut bytes = vec![0; self.output.metadata().unwrap().len() as usize];
        self.output.read_exact_at(&mut bytes, 0).unwrap();
        String::from_utf8_lossy(&bytes).into()
    }

    /// The process ids that `ranks` ranks have announced, in rank order.
    pub fn pids(&self, ranks: usize) -> Vec<i32> {
        let announced = || -> Option<Vec<i32>> {
            let output = self.output();
            let of = |rank| {
                output.lines().find_map(|line| line.strip_prefix(&format!("rank {rank} has pid "))?.parse().ok())
            };
            (0..ranks).map(of).collect()
        };
        eventually("all ranks have started", DEADLINE, || announced().is_some());
        announced().unwrap()
    }

    pub fn wait(mut self) -> Ended {
        let start = Instant::now();
        loop {
            if let Some(status) = self.child.try_wait().unwrap() {
                return Ended { status, output: self.output() };
            }
            assert!(start.elapsed() < DEADLINE, "the job hangs:\n{}", self.output());
            std::thread::sleep(Duration::from_millis(3));
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

pub struct Ended {
    pub status: ExitStatus,
    pub output: String,
}

impl Ended {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert!(self.status.success(), "{}:\n{}", self.status, self.output);
        self
    }

    #[track_caller]
    pub fn failed(self) -> Self {
        assert!(!self.status.success(), "the job should have failed:\n{}", self.output);
        self
    }

    /// Asserts that exactly so many lines contain `text`.
    #[track_caller]
    pub fn says(self, text: &str, times: usize) -> Self {
        let found = self.output.lines().filter(|line| line.contains(text)).count();
        assert_eq!(found, times, "lines with `{text}` in:\n{}", self.output);
        self
    }
}
