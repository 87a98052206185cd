//! The raw API on device memory that the library knows only by its address.

use allhands::cudarc::driver::DevicePtr;
use allhands::gpu::{self, DevicePointer};
use allhands::raw::{self, Collective, DataType, Input};
use allhands::{Communicator, Error};

use crate::scenarios::raw::collectives::random_calls;

pub fn all(comm: &Communicator) {
    let stream = gpu::context(comm).unwrap().new_stream().unwrap();
    // The elements come after some padding, so that they are aligned only as their type needs.
    let upload = |data_type: DataType, bytes: &[u8]| {
        let memory = stream.clone_htod(&[&[0; 4], bytes].concat()).unwrap();
        let address = memory.device_ptr(&stream).0 + 4;
        // SAFETY: callers keep the memory until they have waited for the stream, and use it only on that.
        let pointer = unsafe { DevicePointer::new(&stream, address, data_type, bytes.len() / data_type.size()) };
        (memory, pointer)
    };
    random_calls(comm, &[0, 1, 24, 24, 70_001], true, &mut |collective, data_type, send, recv| {
        let (source, (memory, target)) = (send.map(|send| upload(data_type, send)), upload(data_type, recv));
        let input = source.as_ref().map(|(_, pointer)| pointer.as_ref().unwrap().input());
        raw::collective(comm, collective, input, target?.output())?;
        gpu::wait(comm, &stream)?;
        let result = stream.clone_dtoh(&memory)?;
        stream.synchronize()?;
        recv.copy_from_slice(&result[4..]);
        Ok(())
    });

    assert!(matches!(upload(DataType::F64, &[0; 8]).1, Err(Error::Gpu(text)) if text.contains("not aligned for f64")));
    let (_memory, on_device) = upload(DataType::U8, &vec![0; comm.size()]);
    let (all_gather, on_host) = (Collective::AllGather(raw::Layout::Even), Input::new(DataType::U8, &[1]));
    let mixed = raw::collective(comm, all_gather, on_host, on_device.unwrap().output()).unwrap_err();
    assert!(mixed.to_string().ends_with("the other is in host memory"), "{mixed}");
}
