//! The threads of one rank.

use std::sync::{Mutex, OnceLock};

use allhands::raw::transports::lock;
use rayon::ThreadPoolBuilder;

use crate::plan::Planner;
use crate::precision::Line;

/// Its threads start when they are first needed, since starting them takes longer than a small circuit does.
pub(crate) struct ThreadPool {
    /// Its cache of schedules is kept here so that it lasts from one run to the next, as the threads do.
    pub planner: Planner,
    threads: usize,
    pool: OnceLock<Option<rayon::ThreadPool>>,
    scratch: Vec<Mutex<Vec<Line>>>,
}

/// One of the `count` threads that run a job, with memory of its own for tiles.
pub(crate) struct Worker<'a> {
    pub index: usize,
    pub count: usize,
    pub scratch: &'a mut Vec<Line>,
}

impl ThreadPool {
    pub fn new(threads: usize) -> Self {
        Self {
            planner: Planner::default(),
            threads,
            pool: OnceLock::new(),
            scratch: (0..threads).map(|_| Mutex::default()).collect(),
        }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Runs `job` on every thread if `in_parallel`, and otherwise on the caller's alone. The results are in order.
    pub fn run<R: Send>(&self, in_parallel: bool, job: impl Fn(Worker) -> R + Sync) -> Vec<R> {
        let work = |index: usize, count| {
            let scratch = &mut lock(&self.scratch[index]);
            job(Worker { index, count, scratch })
        };
        // The caller is one of the workers. If the system refuses more threads, it is the only one.
        let start = || ThreadPoolBuilder::new().num_threads(self.threads - 1).build().ok();
        let Some(pool) = (in_parallel && self.threads > 1).then(|| self.pool.get_or_init(start).as_ref()).flatten()
        else {
            return vec![work(0, 1)];
        };
        let mut results: Vec<_> = (0..self.threads).map(|_| None).collect();
        let (own, others) = results.split_at_mut(1);
        pool.in_place_scope(|scope| {
            for (index, result) in (1..).zip(others) {
                scope.spawn(move |_| *result = Some(work(index, self.threads)));
            }
            own[0] = Some(work(0, self.threads));
        });
        results.into_iter().flatten().collect()
    }
}
