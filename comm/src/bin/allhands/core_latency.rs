//! How far apart the cores of two ranks are.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use allhands::{Communicator, Result, Shared};

const TRIPS: u32 = 512;

/// A cache line that ranks 0 and 1 pass back and forth.
pub struct PingPong<'a>(&'a Communicator, Shared<u32>);

impl<'a> PingPong<'a> {
    pub fn new(comm: &'a Communicator) -> Result<Self> {
        let is_possible = comm.size() > 1 && comm.host_of(1) == comm.host_of(0);
        comm.require(if is_possible { Ok(()) } else { Err("--trips needs ranks 0 and 1 on one host".into()) })?;
        Ok(Self(comm, comm.alloc(1)?))
    }

    /// The time of one trip, as rank 0 sees it.
    pub fn nanoseconds(&mut self) -> Result<f64> {
        let Self(comm, line) = self;
        line[0] = 0;
        comm.window_raw(line, |window| {
            let Some(line) = window.part(0).filter(|_| comm.rank() < 2) else { return 0.0 };
            // SAFETY: the word is aligned, lasts as long as the window, and is used only as this atomic.
            let (turn, mut start) = (unsafe { AtomicU32::from_ptr(line.as_ptr().cast()) }, Instant::now());
            for own in (comm.rank() as u32..TRIPS + 4).step_by(2) {
                // Yielding now and then lets the peer run if it shares this core.
                while !(0..100_000).any(|_| turn.load(Relaxed) == own) {
                    std::thread::yield_now();
                }
                // The first trip waits for the peer to arrive.
                if own == 2 {
                    start = Instant::now();
                }
                turn.store(own + 1, Relaxed);
            }
            start.elapsed().as_secs_f64() * 1e9 / f64::from(TRIPS)
        })
    }
}
