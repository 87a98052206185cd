//! The threads of the test harness and of the test kit must not hide a deadlock.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use allhands::Communicator;
use allhands::testing::Ranks;

#[test]
fn a_deadlock_fails_a_test_before_its_deadline() {
    // A deadlock of thread ranks is certain only while the other tests' threads are idle, so these get their own process.
    Ranks::processes(1).run(|_| {
        let failure = Ranks::threads(2).try_run(|comm| Ok(comm.send(&[0u8], 1 - comm.rank(), 0)?)).unwrap_err();
        assert!(failure.to_string().contains("deadlock: world ranks 0 → 1 → 0"), "{failure}");
        Ok(())
    });
    let failure = Ranks::processes(2).try_run(|comm| Ok(comm.send(&[0u8], 1 - comm.rank(), 0)?)).unwrap_err();
    assert!(failure.to_string().contains("deadlock: world ranks 0 → 1 → 0"), "{failure}");
}

#[test]
fn a_rank_that_waits_for_a_timer_from_before_its_job_is_in_no_deadlock() {
    Ranks::processes(1).run(|_| {
        let (ring, alarm) = mpsc::channel::<()>();
        std::thread::spawn(move || (std::thread::sleep(Duration::from_secs(3)), drop(ring)));
        std::thread::sleep(Duration::from_millis(100));
        let alarm = Mutex::new(alarm);
        let rank = |comm: &Communicator| {
            if comm.rank() == 1 {
                return comm.recv(&mut [0u8], 0, 0).and_then(|()| comm.barrier());
            }
            let barrier = comm.start_barrier();
            alarm.lock().unwrap().recv().unwrap_err();
            comm.send(&[1u8], 1, 0).and_then(|()| Ok(barrier.wait()?))
        };
        // A real deadlock follows, to show that the detector was at work.
        let then_deadlock = |comm: Communicator| (rank(&comm), comm.send(&[0u8], 1 - comm.rank(), 0).unwrap_err());
        for (outcome, error) in allhands::spawn(2, then_deadlock)? {
            assert!(outcome.is_ok() && error.to_string().contains("deadlock: "), "{outcome:?}, {error}");
        }
        Ok(())
    });
}
