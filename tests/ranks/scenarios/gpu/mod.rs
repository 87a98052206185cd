//! The scenarios with device buffers. Those of the host run unchanged, with their cases on the GPU.

mod driver;
mod faults;
mod kernels;
mod messages;
mod patterns;
mod raw;

use allhands::{
    Communicator, Complex, Disagreement, Error, Located, Number, Op, Operation, bf16, f16, gpu, reduce_local,
};

use super::elements::check;
use super::{collectives, elements, mistakes};
use crate::case::{Arena, COLLECTIVES, Case, Form, inputs};
use crate::device::{self, OnGpu};
use crate::job::say;

/// `argument` is a name, and after a colon that scenario's argument.
pub fn run(comm: Communicator, argument: &str) {
    let (name, argument) = argument.split_once(':').unwrap_or((argument, ""));
    if name == "absent" {
        say(gpu::context(&comm).unwrap_err());
        say(gpu::connect(&comm).unwrap_err());
        return comm.barrier().unwrap();
    }
    device::take_into_use(&comm);
    match name {
        "conformance" => {
            // Unless a transport is forced, these are the messages of a communicator that is not connected.
            messages::all(&comm);
            collectives::all_forms(&comm);
            mixed_forms(&comm);
            messages::all(&comm);
            reductions_that_nccl_has(&comm);
            collectives::sub_communicators(&comm);
            streams(&comm);
            calls_on_two_streams(&comm);
        }
        "elements" => {
            elements::all(&comm);
            local_reductions(&comm);
            kernels::kernels(&comm).unwrap();
        }
        "mistakes" => {
            mistakes::all(&comm, argument.parse().unwrap());
            wrong_memory(&comm);
            messages::mistakes(&comm);
        }
        "raw" => raw::all(&comm, argument.parse().unwrap()),
        "brief" => mixed_forms(&comm),
        "connect" => gpu::connect(&comm).unwrap(),
        "duplicate" => [&comm, &comm.duplicate().unwrap()].into_iter().for_each(mixed_forms),
        "frees" => driver::frees_after_each_call(&comm, argument),
        "loads" => driver::loads_kernels_between_calls(&comm),
        "timed" => return driver::times_events(&comm),
        "connecting" => return faults::connecting(&comm),
        "patterns" => patterns::all(&comm, argument.parse().unwrap()),
        "late" => return patterns::late_peer(&comm),
        "one-core" => return on_one_core(&comm),
        "compile" => {
            return say(gpu::compile("", &[], "sm_90").map_or_else(|error| error.to_string(), |_| "compiled".into()));
        }
        "another-gpu" => another_gpu(&comm),
        "long" => long(&comm, argument.parse().unwrap()),
        "victim" => return super::faults::victim(comm, argument),
        "planted" => return kernels::planted(&comm, argument).unwrap(),
        "slow" => return kernels::slow(&comm).unwrap(),
        "stuck" => return faults::stuck(&comm, argument),
        "hasty" => return faults::hasty(comm),
        _ => panic!("no scenario on a GPU is called {name}"),
    }
    let sharing = gpu::ranks_sharing(&comm).unwrap();
    if comm.rank() == 0 {
        say(format!("{sharing} on a GPU, by {}", gpu::path(&comm, Operation::AllReduce, 4 << 20).unwrap()));
    }
}

/// Makes calls from a thread that has one core, as have the threads that it starts.
fn on_one_core(comm: &Communicator) {
    // SAFETY: the set is plain data, and is as long as is said.
    unsafe {
        let mut cores: libc::cpu_set_t = std::mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut cores);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&cores), &cores), 0);
    }
    let mut data = OnGpu::new(&[1u32; 4]);
    for _ in 0..100 {
        data.with_mut(|data| comm.all_reduce_in_place(data, Op::Sum)).unwrap();
    }
}

/// Some ranks work in place and the others do not.
fn mixed_forms(comm: &Communicator) {
    let form = if comm.rank().is_multiple_of(2) { Form::InPlace } else { Form::Plain };
    let [mut send, mut recv] = [(); 2].map(|()| vec![0; Arena::len_for(30_000, comm.size())]);
    for &operation in COLLECTIVES {
        Case { form, root: comm.size() - 1, ..Case::new(operation, 30_000) }
            .verify(comm, &mut Arena(&mut send, &mut recv));
    }
}

/// Values whose results are exact however they are grouped, in each of NCCL's types. NaN must win all the same.
fn reductions_that_nccl_has(comm: &Communicator) {
    fn exact<T: Number + std::fmt::Debug + Send>(comm: &Communicator, ops: &[Op], convert: impl Fn(f64) -> T + Copy) {
        for &op in ops {
            // Two ranks' values differ in sign, which tells the signed types from the unsigned ones.
            let value = |rank: usize, index: usize| match (op, (rank + index) % 3) {
                (Op::Average, step) => (step * comm.size()) as f64,
                (_, step) => [1.0, -1.0, 2.0][step],
            };
            let own: Vec<T> = (0..40).map(|index| convert(value(comm.rank(), index))).collect();
            let on_host = comm.all_reduce_vec(&own, op).unwrap();
            assert_eq!(format!("{:?}", crate::case::all_reduce(comm, &own, op)), format!("{on_host:?}"), "{op}");
        }
    }
    macro_rules! integers {
        ($($type:ty)*) => { $(exact(comm, &[Op::Sum, Op::Product, Op::Min, Op::Max], |value| value as i64 as $type);)* };
    }
    integers!(i8 u8 i32 u32 i64 u64);
    // NCCL multiplies by the reciprocal of the number of ranks.
    let ops = &[Op::Sum, Op::Product, Op::Average][..2 + usize::from(comm.size().is_power_of_two())];
    exact(comm, ops, f16::from_f64);
    exact(comm, ops, bf16::from_f64);
    exact(comm, ops, |value| value as f32);
    exact(comm, ops, |value| value);
    exact(comm, ops, |value| Complex::new(value as f32, 1.0));
    check(comm, Op::Max, |rank, index| if rank == index % comm.size() { f32::NAN } else { 1.0 }, |_| f32::NAN);
    check(comm, Op::Average, |_, _| 200u8, |_| 200);
}

/// Whole slices, on the default stream and on the thread's own, with calls that follow each other unwaited.
fn streams(comm: &Communicator) {
    let (context, size) = (gpu::context(comm).unwrap(), comm.size() as u32);
    for stream in [context.default_stream(), context.per_thread_stream()] {
        let (mut total, mut all) =
            (stream.clone_htod(&[1u32; 5000]).unwrap(), OnGpu::new(&vec![0; 5000 * comm.size()]));
        for _ in 0..3 {
            comm.scan_in_place(&mut total, Op::Max).unwrap();
            comm.all_reduce_in_place(&mut total, Op::Sum).unwrap();
        }
        // Ranks that get nothing may pass an empty host buffer.
        match comm.rank() {
            0 => all.with_mut(|all| comm.gather(&total, all, 0)),
            _ => comm.gather(&total, &mut [], 0),
        }
        .unwrap();
        drop(total);
        assert!(all.fetch(comm).unwrap().iter().all(|&got| got == if comm.rank() == 0 { size.pow(3) } else { 0 }));
    }
}

/// Two calls need the library's device memory, and the later one is waited for first.
fn calls_on_two_streams(comm: &Communicator) {
    let streams = [(); 2].map(|()| gpu::context(comm).unwrap().new_stream().unwrap());
    let mut buffers = [0, 1].map(|call| streams[call].clone_htod(&[1u32 << (comm.rank() + 8 * call); 100]).unwrap());
    buffers.iter_mut().for_each(|data| comm.all_reduce_in_place(data, Op::BitOr).unwrap());
    for call in [1, 0] {
        gpu::wait(comm, &streams[call]).unwrap();
        assert_eq!(streams[call].clone_dtoh(&buffers[call]).unwrap(), [((1 << comm.size()) - 1) << (8 * call); 100]);
    }
}

fn local_reductions(comm: &Communicator) {
    fn same_as_on_host<T: allhands::Pod>(comm: &Communicator, values: &[T], op: impl allhands::Reduction<T> + Copy) {
        let (operand, accumulator) = values.split_at(values.len() / 2);
        let (mut expected, mut on_gpu) = (accumulator.to_vec(), OnGpu::new(accumulator));
        reduce_local(operand, &mut expected, op).unwrap();
        on_gpu.with_mut(|accumulator| reduce_local(&OnGpu::new(operand).view(), accumulator, op)).unwrap();
        assert!(bytemuck::cast_slice::<T, u8>(&on_gpu.fetch(comm).unwrap()) == bytemuck::cast_slice(&expected));
    }
    for len in [0, 1, 7, 4099] {
        let floats: Vec<f32> = (0..2 * len).map(|index| (index as f32).sin() * 100.0).collect();
        let complexes: Vec<_> = floats.iter().map(|&re| Complex::new(re, re.cos())).collect();
        for op in [Op::Sum, Op::Product, Op::Average] {
            same_as_on_host(comm, &floats, op);
            same_as_on_host(comm, &floats.iter().copied().map(f16::from_f32).collect::<Vec<_>>(), op);
            same_as_on_host(comm, &floats.iter().copied().map(bf16::from_f32).collect::<Vec<_>>(), op);
            same_as_on_host(comm, &floats.iter().map(|&value| value as i8).collect::<Vec<_>>(), op);
            same_as_on_host(comm, &complexes, op);
        }
        same_as_on_host(comm, &floats.iter().map(|&value| Located::new(value, len)).collect::<Vec<_>>(), Op::Min);
    }
    same_as_on_host(comm, &inputs(0, 3 << 20), |a: u32, b: u32| a.wrapping_sub(b));
    assert!(reduce_local(&OnGpu::new(&[1u8]).view(), &mut [1], Op::Sum).unwrap_err().is_recoverable());
}

fn wrong_memory(comm: &Communicator) {
    let (is_last, mut data) = (comm.rank() + 1 == comm.size(), OnGpu::new(&[1u32; 4]));
    let error = match is_last {
        true => comm.all_reduce_in_place(&mut [1u32; 4], Op::Sum),
        false => data.with_mut(|data| comm.all_reduce_in_place(data, Op::Sum)),
    }
    .unwrap_err();
    let text = error.to_string();
    assert!(matches!(error, Error::Mismatch { what: Disagreement::Memory, .. }), "{text}");
    assert!(text.contains("passes host memory") && text.contains(" device memory"), "{text}");
    let error = match is_last {
        true => data.with_mut(|data| comm.all_reduce(&[1u32; 4], data, Op::Sum)),
        false => data.with_mut(|data| comm.all_reduce_in_place(data, Op::Sum)),
    };
    assert!(error.unwrap_err().to_string().ends_with("but the other is in host memory"));
    assert_eq!(data.fetch(comm).unwrap(), [1; 4]);
}

/// Each rank has a GPU of its own, but all pass a buffer on the first.
fn another_gpu(comm: &Communicator) {
    assert_eq!(gpu::context(comm).unwrap().ordinal(), comm.rank());
    let stream = allhands::cudarc::driver::CudaContext::new(0).unwrap().new_stream().unwrap();
    let (send, mut recv) = (stream.clone_htod(&[1u8]).unwrap(), stream.clone_htod(&[0u8]).unwrap());
    let peer = 1 - comm.rank();
    for outcome in [comm.all_reduce(&send, &mut recv, Op::Sum), comm.send_recv(&send, peer, &mut recv, peer)] {
        assert!(matches!(outcome, Err(Error::InvalidArgument { rank: 1, .. })), "{outcome:?}");
    }
    mixed_forms(comm);
}

/// Calls on `len` bytes, which may be more than 32 bits can count. Only some windows of the data are set and looked at.
fn long(comm: &Communicator, len: usize) {
    const WINDOW: usize = 4096;
    let (stream, size) = (gpu::context(comm).unwrap().new_stream().unwrap(), comm.size());
    let [mut left, mut right] = [(); 2].map(|()| stream.alloc_zeros::<u8>(len).unwrap());
    let windows = [0, len / 2 - 100, len - WINDOW].map(|start| start..start + WINDOW);
    for (number, window) in (1..).zip(&windows) {
        stream.memcpy_htod(&[number; WINDOW], &mut left.slice_mut(window.clone())).unwrap();
    }
    comm.send_recv(&left, (comm.rank() + 1) % size, &mut right, (comm.rank() + size - 1) % size).unwrap();
    reduce_local(&left, &mut right, Op::Sum).unwrap();
    comm.all_reduce(&right, &mut left, Op::Sum).unwrap();
    comm.all_reduce(&left, &mut right, Op::BitOr).unwrap();
    gpu::wait(comm, &stream).unwrap();
    for (number, window) in (1..).zip(windows) {
        assert!(stream.clone_dtoh(&right.slice(window)).unwrap() == [2 * number * size as u8; WINDOW]);
    }
}
