//! Programs of point-to-point calls that cannot deadlock on host buffers, and so must not on device buffers.

use std::time::Duration;

use allhands::cudarc::driver::CudaSlice;
use allhands::{Communicator, Message, Op, gpu};

use crate::case::inputs;
use crate::device::OnGpu;

/// A message of a program, which is numbered by its place there.
#[derive(Clone, Copy, Debug)]
struct Planned {
    from: usize,
    to: usize,
    tag: u32,
    len: usize,
    on_host: bool,
}

impl Planned {
    fn new((from, to): (usize, usize)) -> Self {
        Self { from, to, tag: 0, len: 1000, on_host: false }
    }
}

enum Buffer {
    Host(Vec<u32>),
    Device(CudaSlice<u32>),
}

/// Makes this rank's part of `program`, in order. `ends_call` tells whether a call ends with the message of a number,
/// and `waits` whether the rank then waits for its stream.
///
/// However the ranks cut their parts into calls, the first message that has not ended has both ends in their calls.
fn run(comm: &Communicator, program: &[Planned], mut ends_call: impl FnMut(usize) -> bool, waits: bool) {
    let (rank, stream) = (comm.rank(), gpu::context(comm).unwrap().new_stream().unwrap());
    let mut calls = vec![Vec::new()];
    for (number, planned) in program.iter().enumerate() {
        for (_, is_send) in [(planned.from, true), (planned.to, false)].into_iter().filter(|end| end.0 == rank) {
            let start = if is_send { inputs(number, planned.len) } else { vec![0; planned.len] };
            let buffer =
                if planned.on_host { Buffer::Host(start) } else { Buffer::Device(stream.clone_htod(&start).unwrap()) };
            calls.last_mut().unwrap().push((number, is_send, buffer));
        }
        if [planned.from, planned.to].contains(&rank) && ends_call(number) {
            calls.push(Vec::new());
        }
    }
    for call in &mut calls {
        let messages = call.iter_mut().map(|(number, is_send, buffer)| {
            let Planned { from, to, tag, .. } = program[*number];
            match (buffer, is_send) {
                (Buffer::Host(data), true) => Message::send(data, to, tag),
                (Buffer::Host(data), false) => Message::recv(data, from, tag),
                (Buffer::Device(data), true) => Message::send(data, to, tag),
                (Buffer::Device(data), false) => Message::recv(data, from, tag),
            }
        });
        comm.exchange(messages.collect::<Vec<_>>()).unwrap();
        if waits {
            gpu::wait(comm, &stream).unwrap();
        }
    }
    gpu::wait(comm, &stream).unwrap();
    for (number, _, buffer) in calls.into_iter().flatten() {
        let found = match buffer {
            Buffer::Host(data) => data,
            Buffer::Device(data) => stream.clone_dtoh(&data).unwrap(),
        };
        assert!(found == inputs(number, program[number].len), "message {number} of {program:?}");
    }
}

pub fn all(comm: &Communicator, seed: u64) {
    let (rank, size) = (comm.rank(), comm.size());
    // Rank 0 gets its message back within one call, first over directions that NCCL has not connected.
    let backwards: Vec<_> = (0..size).map(|step| Planned::new(((size - step) % size, size - step - 1))).collect();
    for waits in [false, true] {
        run(comm, &backwards, |_| rank != 0, waits);
    }
    for number in 0..40 {
        let mut shared = fastrand::Rng::with_seed(seed << 16 | number);
        let plan = |_| Planned {
            from: shared.usize(..size),
            to: shared.usize(..size),
            tag: shared.u32(..2),
            len: [0, 1, 300, 5000, 20_000][shared.usize(..5)],
            on_host: shared.usize(..8) == 0,
        };
        let program: Vec<_> = (0..3 * size).map(plan).collect();
        let mut own = (0..=rank).map(|_| shared.fork()).last().unwrap();
        let waits = own.usize(..3) == 0;
        run(comm, &program, |_| own.usize(..3 + number as usize % 3) < 2, waits);
        if number % 8 == 7 {
            let mut count = OnGpu::new(&[1u32]);
            count.with_mut(|count| comm.all_reduce_in_place(count, Op::Sum)).unwrap();
            assert_eq!(count.fetch(comm).unwrap(), [size as u32]);
        }
    }
    if size == 4 {
        // Ranks 3 and 1 each have one call, in which NCCL would run the later message first. So rank 0's first send
        // would wait for its second, although each call has been answered in full before its votes.
        for _ in 0..10 {
            comm.barrier().unwrap();
            run(comm, &[(0, 3), (3, 1), (0, 1)].map(Planned::new), |_| rank == 0, false);
        }
    }
}

/// Two ranks swap data twice, and each is late once.
pub fn late_peer(comm: &Communicator) {
    for late in 0..2 {
        if comm.rank() == late {
            std::thread::sleep(Duration::from_millis(200));
        }
        run(comm, &[(0, 1), (1, 0)].map(Planned::new), |_| false, false);
    }
}
