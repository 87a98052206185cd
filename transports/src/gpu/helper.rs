//! Threads for calls of CUDA and NCCL that may never return, so that the thread which needs them can keep a deadline.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use cudarc::driver::{CudaContext, result};

use crate::Fault;

/// A thread that runs tasks in order, with a GPU current. After a drop it ends with its last task.
pub struct Helper(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl Helper {
    /// Starts one for the GPU of `context`.
    pub fn start(name: &str, context: &Arc<CudaContext>) -> Result<Self, Fault> {
        let (context, (sender, tasks)) = (context.clone(), mpsc::channel::<Box<dyn FnOnce() + Send>>());
        let serve = move || {
            // SAFETY: the context lives. cudarc's own way would take an error that it keeps for the program.
            let _a_task_fails_instead = unsafe { result::ctx::set_current(context.cu_ctx()) };
            tasks.into_iter().for_each(|task| task());
        };
        let thread = std::thread::Builder::new().name(name.into()).spawn(serve);
        thread.map(|_| Self(sender)).map_err(|error| Fault::refused("starting a thread", error))
    }

    /// Queues `task`.
    pub fn run(&self, task: impl FnOnce() + Send + 'static) {
        let _unless_a_task_panicked = self.0.send(Box::new(task));
    }

    /// What `task` gives, if it ends within `patience`. Otherwise it goes on in the background.
    pub fn ask<R: Send + 'static>(&self, patience: Duration, task: impl FnOnce() -> R + Send + 'static) -> Option<R> {
        let (sender, answer) = mpsc::channel();
        self.run(move || drop(sender.send(task())));
        answer.recv_timeout(patience).ok()
    }
}
