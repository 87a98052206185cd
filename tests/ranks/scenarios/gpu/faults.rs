//! NCCL's kernels that cannot finish. These need the double, which can hold a kernel up.

use allhands::{Communicator, Error, Op, gpu};

use crate::device::OnGpu;
use crate::job::say;

/// The second all-reduce never ends: the double sees to that, or with `dies` the last rank does.
/// Even ranks wait in the driver, where only the watchdog can release them: for their stream, or with `frees` in a free.
pub fn stuck(comm: &Communicator, how: &str) {
    let stream = gpu::context(comm).unwrap().new_stream().unwrap();
    let mut data = stream.clone_htod(&[1u32; 100]).unwrap();
    comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
    gpu::wait(comm, &stream).unwrap();
    let started = comm.all_reduce_in_place(&mut data, Op::Sum).and_then(|()| comm.barrier());
    if how == "dies" && comm.rank() + 1 == comm.size() {
        std::process::exit(3);
    }
    match (comm.rank() % 2, how) {
        (0, "frees") => super::driver::synchronising_free(),
        (0, _) => stream.synchronize().unwrap(),
        _ => {}
    }
    let error = started.and(gpu::wait(comm, &stream)).unwrap_err();
    assert!(!error.is_recoverable() && matches!(comm.barrier(), Err(Error::Poisoned { .. })));
    stream.synchronize().unwrap();
    say(format!("reported: {error}"));
}

/// The double ends rank 0 inside NCCL, while the others wait there to join it or to connect to it.
pub fn connecting(comm: &Communicator) {
    let mut data = OnGpu::new(&vec![0u8; comm.size()]);
    let error = data.with_mut(|data| comm.all_to_all_in_place(data)).unwrap_err();
    assert!(matches!(error, Error::RankLost { rank: 0, .. }), "{error}");
    say(format!("reported: {error}"));
}

/// Rank 0 drops its buffer and its communicator as soon as its send is enqueued. The message must still arrive.
pub fn hasty(comm: Communicator) {
    let stream = gpu::context(&comm).unwrap().new_stream().unwrap();
    let mut data = stream.clone_htod(&[comm.rank() + 7; 100]).unwrap();
    if comm.rank() == 0 {
        return comm.send(&data, 1, 0).unwrap();
    }
    comm.recv(&mut data, 0, 0).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(300));
    gpu::wait(&comm, &stream).unwrap();
    assert_eq!(stream.clone_dtoh(&data).unwrap(), [7; 100]);
}
