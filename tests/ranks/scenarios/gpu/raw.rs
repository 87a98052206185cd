//! The raw API on device memory that the library knows only by its address.

use allhands::cudarc::driver::DevicePtr;
use allhands::gpu::{self, DevicePointer};
use allhands::raw::{self, Collective, DataType, Input, Output};
use allhands::{Communicator, Error};

use crate::scenarios::raw::collectives::random_calls;

/// The elements come after so many bytes, so that they are aligned no more than a `u32` needs.
const PADDING: usize = 4;

pub fn all(comm: &Communicator, seed: u64) {
    let stream = gpu::context(comm).unwrap().new_stream().unwrap();
    let upload = |data_type: DataType, bytes: &[u8]| {
        let padded = [&[0; PADDING], bytes].concat();
        let memory = stream.clone_htod(&padded).unwrap();
        stream.synchronize().unwrap();
        // Libraries give an empty array the address 0.
        let address = if bytes.is_empty() { 0 } else { memory.device_ptr(&stream).0 + PADDING as u64 };
        // SAFETY: callers keep the memory until they have waited for the stream, and use it only on that.
        let pointer = unsafe { DevicePointer::new(&stream, address, data_type, bytes.len() / data_type.size()) };
        (memory, pointer)
    };
    random_calls(comm, &[0, 1, 24, 24, 70_001], seed, true, &mut |collective, data_type, send, recv| {
        let (source, (memory, target)) = (send.map(|send| upload(data_type, send)), upload(data_type, recv));
        let (mut input, mut target) = (source.as_ref().map(|(_, pointer)| pointer.as_ref().unwrap().input()), target?);
        // One of the two buffers may be an empty one of the host.
        if send == Some(&[]) && !recv.is_empty() {
            input = Some(Input::empty(data_type));
        }
        let has_only_input = recv.is_empty() && send.is_some_and(|send| !send.is_empty());
        raw::collective(
            comm,
            collective,
            input,
            if has_only_input { Output::empty(data_type) } else { target.output() },
        )?;
        gpu::wait(comm, &stream)?;
        let result = stream.clone_dtoh(&memory)?;
        stream.synchronize()?;
        recv.copy_from_slice(&result[PADDING..]);
        Ok(())
    });

    assert!(matches!(upload(DataType::F64, &[0; 8]).1, Err(Error::Gpu(text)) if text.contains("not aligned for f64")));
    assert!(upload(DataType::LOCATED_F64, &[0; 16]).1.is_ok());
    let (_memory, on_device) = upload(DataType::U8, &vec![0; comm.size()]);
    let (all_gather, on_host) = (Collective::AllGather(raw::Layout::Even), Input::new(DataType::U8, &[1]));
    let mixed = raw::collective(comm, all_gather, on_host, on_device.unwrap().output()).unwrap_err();
    assert!(mixed.to_string().ends_with("the other is in host memory"), "{mixed}");
}
