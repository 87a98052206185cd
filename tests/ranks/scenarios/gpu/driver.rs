//! Calls of the driver that wait for whole GPUs, or that older drivers lack.

use allhands::cudarc::driver::{result, sys};
use allhands::{Communicator, Op, gpu};

use crate::device::OnGpu;

/// Frees memory that is not from the pool, which waits for the kernels on this GPU and on its peers.
pub fn synchronising_free() {
    // SAFETY: the context is current, and nothing else has the memory.
    unsafe { result::free_sync(result::malloc_sync(256).unwrap()) }.unwrap();
}

/// A rank that frees while a peer has yet to launch would wait for ever.
pub fn frees_after_each_call(comm: &Communicator, call: &str) {
    let (rank, size) = (comm.rank(), comm.size());
    let (send, mut recv) = (OnGpu::new(&[1u32; 4]), OnGpu::new(&[0u32; 4]));
    for _ in 0..30 {
        recv.with_mut(|recv| match call {
            "send_recv" => comm.send_recv(&send.view(), (rank + 1) % size, recv, (rank + size - 1) % size),
            _ => comm.all_reduce(&send.view(), recv, Op::Sum),
        })
        .unwrap();
        synchronising_free();
    }
    assert_eq!(recv.fetch(comm).unwrap(), [if call == "send_recv" { 1 } else { size as u32 }; 4]);
}

/// The first reduction of each type loads its kernels, and no peer may have launched before that.
pub fn loads_kernels_between_calls(comm: &Communicator) {
    macro_rules! reduce {
        ($($type:ty)*) => {$(
            let own: $type = 1 << comm.rank();
            assert_eq!(crate::case::all_reduce(comm, &[own], Op::BitOr), [(1 << comm.size()) - 1]);
        )*};
    }
    reduce!(u8 u16 u32 u64);
}

pub fn times_events(comm: &Communicator) {
    let stream = gpu::context(comm).unwrap().new_stream().unwrap();
    let [start, end] = [(); 2].map(|()| stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT)).unwrap());
    assert!(start.elapsed_ms(&end).unwrap() >= 0.0);
}
