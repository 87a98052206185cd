//! The threads of the test harness and of the test kit must not hide a deadlock.

use allhands::testing::Ranks;

#[test]
fn a_deadlock_fails_a_test_before_its_deadline() {
    // Thread ranks wait until the other tests' threads are idle, so they get a process to themselves.
    Ranks::processes(1).run(|_| {
        let failure = Ranks::threads(2).try_run(|comm| Ok(comm.send(&[0u8], 1 - comm.rank(), 0)?)).unwrap_err();
        assert!(failure.to_string().contains("deadlock: world ranks 0 → 1 → 0"), "{failure}");
        Ok(())
    });
    let failure = Ranks::processes(2).try_run(|comm| Ok(comm.send(&[0u8], 1 - comm.rank(), 0)?)).unwrap_err();
    assert!(failure.to_string().contains("deadlock: world ranks 0 → 1 → 0"), "{failure}");
}
