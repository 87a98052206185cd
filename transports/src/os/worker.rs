//! Threads for calls that may never return, or that a library wants from one and the same thread.

use std::sync::mpsc;
use std::time::Duration;

/// A thread that runs tasks in order. After a drop it ends with its last task.
pub struct Worker(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl Worker {
    /// Starts it.
    pub fn spawn(thread: std::thread::Builder) -> std::io::Result<Self> {
        let (sender, tasks) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        thread.spawn(move || tasks.into_iter().for_each(|task| task())).map(|_| Self(sender))
    }

    /// Queues `task`.
    pub fn run(&self, task: impl FnOnce() + Send + 'static) {
        let _unless_a_task_panicked = self.0.send(Box::new(task));
    }

    /// Runs `task` and returns its result, if it ends within `timeout`. Otherwise it goes on in the background.
    pub fn call<R: Send + 'static>(&self, timeout: Duration, task: impl FnOnce() -> R + Send + 'static) -> Option<R> {
        let (sender, result) = mpsc::channel();
        self.run(move || drop(sender.send(task())));
        result.recv_timeout(timeout).ok()
    }
}
