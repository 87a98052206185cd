//! Device buffers for the cases of a rank.
//!
//! Each buffer has a stream of its own, and nothing is synchronised before a call, so that a missing wait shows.

use std::cell::{Cell, OnceCell};
use std::marker::PhantomData;
use std::sync::Arc;

use allhands::cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut};
use allhands::{Communicator, Pod, Result, gpu};

/// What lies around a buffer.
const FENCE: u8 = 0xa5;

thread_local! {
    static STREAMS: OnceCell<[Arc<CudaStream>; 3]> = const { OnceCell::new() };
    static BUFFERS_MADE: Cell<usize> = const { Cell::new(0) };
}

/// Has this thread's cases use device memory. Odd ranks do without cudarc's event tracking.
pub fn take_into_use(comm: &Communicator) {
    let context = gpu::context(comm).unwrap();
    if comm.rank() % 2 == 1 {
        // SAFETY: a buffer is only used on its own stream, and by the calls.
        unsafe { context.disable_event_tracking() };
    }
    STREAMS.with(|streams| streams.set([(); 3].map(|()| context.new_stream().unwrap()))).unwrap();
}

pub fn is_in_use() -> bool {
    STREAMS.with(|streams| streams.get().is_some())
}

/// Elements on the GPU, between fences. Some start at an aligned address, and some do not.
pub struct OnGpu<T> {
    memory: CudaSlice<u8>,
    start: usize,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> OnGpu<T> {
    pub fn new(elements: &[T]) -> Self {
        let number = BUFFERS_MADE.replace(BUFFERS_MADE.get() + 1);
        let stream = STREAMS.with(|streams| streams.get().unwrap()[number * number / 3 % 3].clone());
        let start = if number.is_multiple_of(5) { size_of::<T>() } else { 256 };
        let bytes = [&vec![FENCE; start], bytemuck::cast_slice(elements), &[FENCE; 16]].concat();
        Self { memory: stream.clone_htod(&bytes).unwrap(), start, len: elements.len(), element: PhantomData }
    }

    pub fn view(&self) -> CudaView<'_, T> {
        // SAFETY: the elements are there, and are plain data.
        unsafe { self.memory.slice(self.start..).transmute(self.len) }.unwrap()
    }

    pub fn with_mut<R>(&mut self, body: impl FnOnce(&mut CudaViewMut<'_, T>) -> R) -> R {
        let mut bytes = self.memory.slice_mut(self.start..);
        // SAFETY: as above.
        body(&mut unsafe { bytes.transmute_mut(self.len) }.unwrap())
    }

    /// Overwrites it in its stream's order.
    pub fn spoil(&mut self) {
        self.memory.stream().clone().memset_zeros(&mut self.memory).unwrap();
    }

    pub fn fetch(&self, comm: &Communicator) -> Result<Vec<T>> {
        gpu::wait(comm, self.memory.stream())?;
        let bytes = self.memory.stream().clone_dtoh(&self.memory)?;
        let elements = self.start..self.start + self.len * size_of::<T>();
        assert!(bytes[..elements.start].iter().chain(&bytes[elements.end..]).all(|&byte| byte == FENCE));
        Ok(bytemuck::pod_collect_to_vec(&bytes[elements]))
    }
}

/// Makes a call on copies of `send` and `recv` on the GPU, if `started` as a request, and brings `recv` back.
pub fn call<T: Pod + Send>(
    comm: &Communicator,
    send: &[T],
    recv: &mut [T],
    started: bool,
    call: impl FnOnce(&Communicator, &CudaView<'_, T>, &mut CudaViewMut<'_, T>) -> Result<()> + Send + 'static,
) -> Result<()> {
    let mut buffers = (OnGpu::new(send), OnGpu::new(recv));
    let run = |comm: &Communicator, (send, recv): &mut (OnGpu<T>, OnGpu<T>)| {
        recv.with_mut(|recv| call(comm, &send.view(), recv))
    };
    let (outcome, (mut send, output)) = match started {
        false => (run(comm, &mut buffers), buffers),
        true => match comm.start(buffers, run).wait() {
            Ok(buffers) => (Ok(()), buffers),
            Err(failed) => (Err(failed.error), failed.buffers),
        },
    };
    send.spoil();
    outcome.and(output.fetch(comm).map(|output| recv.copy_from_slice(&output)))
}
