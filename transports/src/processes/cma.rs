//! Cross-memory attach: reading another process's memory with `process_vm_readv`.

use std::io;

use libc::pid_t;

use super::random_word;
use crate::local::Group;
use crate::{Fault, Watch, all_gather};

/// A process id, and a random secret that lies at an address of that process.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Token {
    pid: i64,
    address: usize,
    secret: [u8; 8],
}

/// What a probe found, besides the error numbers of the kernel.
const WORKS: i32 = 0;
const WRONG_PROCESS: i32 = -1;
const SWITCHED_OFF: i32 = -2;

/// Has every rank read every rank's secret. All come to the same result: the process ids, or why that failed.
///
/// A process id alone proves nothing: in another PID namespace it names another process, or the reader itself.
pub(super) fn probe_peers(group: &Group, wanted: bool, watch: &dyn Watch) -> Result<Result<Vec<pid_t>, String>, Fault> {
    let secret = random_word()?.to_ne_bytes();
    let own = Token { pid: std::process::id().into(), address: secret.as_ptr().expose_provenance(), secret };
    let tokens = all_gather(group, own, watch)?;
    let pids: Vec<_> = tokens.iter().map(|token| token.pid as pid_t).collect();
    let probe = |peer: usize| {
        let mut seen = [0; 8];
        // SAFETY: `seen` is ours.
        match wanted.then(|| unsafe { read(pids[peer], tokens[peer].address, &raw mut seen[..], usize::MAX) }) {
            None => SWITCHED_OFF,
            Some(Ok(())) if seen == tokens[peer].secret => WORKS,
            Some(Ok(())) => WRONG_PROCESS,
            Some(Err(error)) => error.raw_os_error().unwrap_or(WRONG_PROCESS),
        }
    };
    let failure = (0..tokens.len()).map(|peer| [peer as i32, probe(peer)]).find(|found| found[1] != WORKS);
    let findings = all_gather(group, failure.unwrap_or([0, WORKS]), watch)?;
    std::hint::black_box(&secret);
    let Some((reader, [peer, finding])) = findings.into_iter().enumerate().find(|(_, found)| found[1] != WORKS) else {
        return Ok(Ok(pids));
    };
    let cause = match finding {
        SWITCHED_OFF => "it is switched off".into(),
        WRONG_PROCESS | libc::ESRCH | libc::EFAULT => "they are in different PID namespaces".into(),
        libc::EPERM => "it is forbidden, by seccomp, kernel.yama.ptrace_scope or separate user namespaces".into(),
        number => io::Error::from_raw_os_error(number).to_string(),
    };
    Ok(Err(format!("local rank {reader} cannot read local rank {peer} with process_vm_readv: {cause}")))
}

/// Whether this process can read its own memory. The kernel allows that, so only a filter on the call can fail it.
pub fn can_read_itself() -> bool {
    // SAFETY: the target is a temporary of ours.
    unsafe { read(std::process::id() as pid_t, b"1".as_ptr().expose_provenance(), &mut [0][..], 1) }.is_ok()
}

/// Fills `target` from `address` in process `pid`.
///
/// # Safety
/// `target` is valid for writes.
pub(super) unsafe fn read(pid: pid_t, address: usize, target: *mut [u8], max_transfer: usize) -> io::Result<()> {
    let mut done = 0;
    while done < target.len() {
        let iov_len = max_transfer.min(target.len() - done);
        let local = libc::iovec { iov_base: target.cast::<u8>().wrapping_add(done).cast(), iov_len };
        let remote = libc::iovec { iov_base: std::ptr::without_provenance_mut(address + done), iov_len };
        // SAFETY: the kernel checks the remote side, and the caller vouches for ours. It may copy less than asked.
        match unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) } {
            ..0 => return Err(io::Error::last_os_error()),
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            copied => done += copied as usize,
        }
    }
    Ok(())
}
