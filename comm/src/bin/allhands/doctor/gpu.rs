//! The checks of CUDA and of the transports for device buffers.

use allhands::{Communicator, Result, gpu};
use allhands_transports::gpu::{compiler_version, device_count, driver_version, nccl};

use super::exchange;
use super::report::{Finding, Status, plural};

/// The driver, NVRTC and NCCL as this rank finds them.
pub(super) fn libraries() -> Vec<Finding> {
    let driver = device_count().and_then(|count| Ok((count, driver_version()?)));
    let has_gpu = driver.is_ok();
    let driver = match driver {
        Ok((count, version)) => Finding::ok("cuda driver", format!("for CUDA {}.{}, with {}", version / 1000, version % 1000 / 10, plural(count, "GPU"))),
        Err(fault) => Finding::new("cuda driver", Status::Absent, fault.to_string()).advising(
            "if this host has a GPU, check nvidia-smi and CUDA_VISIBLE_DEVICES, and ask for it (`srun --gpus`, `docker run --gpus`).",
        ),
    };
    let compiler = match compiler_version() {
        Ok((major, minor)) => Finding::ok("nvrtc", format!("{major}.{minor}")),
        Err(fault) => Finding::new("nvrtc", Status::Warning, fault.to_string()),
    };
    let nccl = match nccl::version() {
        Ok([major, minor, patch]) => Finding::ok("nccl library", format!("{major}.{minor}.{patch}")),
        Err(fault) => Finding::new("nccl library", Status::Warning, fault.to_string())
            .advising("put the directory of libnccl.so.2 on LD_LIBRARY_PATH; `pip install nvidia-nccl-cu13` has it."),
    };
    // Without a GPU, nothing else is missed.
    [driver, compiler, nccl].into_iter().filter(|finding| has_gpu || finding.status != Status::Warning).collect()
}

/// Exchanges device buffers, and gives the first rank whose data came wrong.
pub(super) fn exchange(comm: &Communicator) -> Result<Option<usize>> {
    let stream = gpu::context(comm)?.new_stream()?;
    exchange::all_pairs(comm, |send| {
        let (send, mut received) = (stream.clone_htod(send)?, stream.alloc_zeros::<u64>(send.len())?);
        // Even a copy to or from pageable memory may be asynchronous.
        stream.synchronize()?;
        comm.all_to_all(&send, &mut received)?;
        gpu::wait(comm, &stream)?;
        let received = stream.clone_dtoh(&received)?;
        stream.synchronize()?;
        Ok(received)
    })
}
