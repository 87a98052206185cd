//! Mappings, futexes and identity on Linux.

use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::null_mut;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::{HUGE_PAGE, PAGE};

/// This host's name, for messages only.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Equal for processes that compete for one kernel's cores and memory, whether or not they can share any.
pub fn kernel_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| hostname())
}

pub(crate) fn allowed_cpus() -> Vec<usize> {
    use rustix::thread::{CpuSet, sched_getaffinity};
    sched_getaffinity(None).map_or(Vec::new(), |set| (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
}

/// Equal for threads that are confined to the same cache or NUMA node.
pub(crate) fn own_domain() -> u64 {
    super::machine::domain(&super::machine::allowed())
}

/// A nameless file of `len` zeros, which nobody can shrink under those who map it.
pub(crate) fn sealed_file(len: usize) -> io::Result<OwnedFd> {
    // Beyond this limit, the signal SIGXFSZ would end the process.
    if rustix::process::getrlimit(rustix::process::Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        return Err(rustix::io::Errno::FBIG.into());
    }
    let file = rustix::fs::memfd_create(c"allhands", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, len as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Futexes without the private flag, which work between processes.
#[cfg(not(loom))]
pub(crate) mod futex {
    use std::sync::atomic::AtomicU32;
    use std::time::Duration;

    use rustix::thread::futex::{self, Flags};

    pub fn wait(word: &AtomicU32, expected: u32, nap: Duration) {
        // Every error is a reason to look again: a changed word, a signal, or the end of the nap.
        let _woken = futex::wait(word, Flags::empty(), expected, nap.try_into().ok().as_ref());
    }

    pub fn wake(word: &AtomicU32) {
        let _woken = futex::wake(word, Flags::empty(), i32::MAX as u32);
    }
}

/// Memory that starts zeroed and is aligned to a huge page if it is large enough to hold one.
///
/// Pages are given up through the C library, never by rustix's bare system calls. On RDMA networks, MPI remembers the
/// pages behind the addresses that it has sent from or received into. It learns that they are gone only by hooking
/// `munmap` and `madvise`, and would otherwise use the old pages for the next buffer at that address.
pub(crate) struct Mapping {
    reserved: (*mut libc::c_void, usize),
    base: *mut u8,
    len: usize,
    shared: bool,
}

// SAFETY: a mapping only hands out raw pointers, and can be unmapped from any thread.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

    /// Memory of this process alone.
    pub fn private(len: usize) -> io::Result<Self> {
        let align = if len >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let reserve = len.checked_add(align).ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: the kernel picks a free address.
        let start =
            unsafe { mm::mmap_anonymous(null_mut(), reserve, Self::ACCESS, MapFlags::PRIVATE | MapFlags::NORESERVE) }?;
        let base = start.cast::<u8>().map_addr(|address| address.next_multiple_of(align));
        Ok(Self { reserved: (start, reserve), base, len, shared: false })
    }

    /// The first `len` bytes of `file`, which is sealed against shrinking.
    pub fn of_file(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        let mut mapping = Self::private(len)?;
        // SAFETY: this replaces only the reservation just made.
        unsafe { mm::mmap(mapping.base.cast(), len, Self::ACCESS, MapFlags::SHARED | MapFlags::FIXED, file, 0) }?;
        mapping.shared = true;
        Ok(mapping)
    }

    pub fn base(&self) -> *mut u8 {
        self.base
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Backs `range`, which starts on a page, with memory near the calling thread, in huge pages where it can.
    ///
    /// # Safety
    /// The range is inside the mapping, still zero, and used by nobody else.
    pub unsafe fn populate(&self, range: Range<usize>) {
        /// From linux/mman.h, since Linux 6.1; the libc crate has it for glibc alone.
        const MADV_COLLAPSE: libc::c_int = 25;
        let huge_len = if range.start.is_multiple_of(HUGE_PAGE) { range.len() / HUGE_PAGE * HUGE_PAGE } else { 0 };
        // SAFETY: the caller gives us the range, and neither the advice nor writing zeros changes its contents.
        unsafe {
            let start = self.base.add(range.start);
            let touch = |bytes: Range<usize>, step| bytes.step_by(step).for_each(|at| start.add(at).write_volatile(0));
            if huge_len > 0 {
                let _best_effort = mm::madvise(start.cast(), huge_len, Advice::LinuxHugepage);
                // Shared memory seldom gets huge pages on a fault, but one small page can be collapsed into one.
                touch(0..huge_len, HUGE_PAGE);
                if libc::madvise(start.cast(), huge_len, MADV_COLLAPSE) != 0 {
                    touch(0..huge_len, PAGE);
                }
            }
            touch(huge_len..range.len(), PAGE);
        }
    }

    /// Gives the whole pages of `range` back to the system, in every process that maps them. Tells
    /// whether that worked, and so whether they now hold zeros.
    ///
    /// # Safety
    /// The range is inside the mapping, and nobody relies on its contents.
    pub unsafe fn release(&self, range: Range<usize>) -> bool {
        // SAFETY: it only reads. rustix's `page_size` also reads the vDSO, which valgrind has unmapped.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let pages = range.start.next_multiple_of(page)..range.end / page * page;
        let advice = if self.shared { libc::MADV_REMOVE } else { libc::MADV_DONTNEED };
        // SAFETY: the caller gives up the contents, and the addresses stay mapped.
        unsafe { libc::madvise(self.base.wrapping_add(pages.start).cast(), pages.len(), advice) == 0 }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: we own the reservation, and pointers into it do not outlive `self`.
        let _infallible = unsafe { libc::munmap(self.reserved.0, self.reserved.1) };
    }
}

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    use std::cell::Cell;

    use libc::{c_int, c_void};

    use super::*;

    thread_local! {
        /// The address in this thread's last call of a hook.
        static SEEN: Cell<usize> = const { Cell::new(0) };
    }

    // These take the place of the C library's, as MPI's hooks do.
    #[unsafe(no_mangle)]
    unsafe extern "C" fn munmap(start: *mut c_void, len: usize) -> c_int {
        SEEN.set(start.addr());
        // SAFETY: it is the call that was asked for.
        unsafe { libc::syscall(libc::SYS_munmap, start, len) as c_int }
    }

    #[unsafe(no_mangle)]
    unsafe extern "C" fn madvise(start: *mut c_void, len: usize, advice: c_int) -> c_int {
        SEEN.set(start.addr());
        // SAFETY: as above.
        unsafe { libc::syscall(libc::SYS_madvise, start, len, advice) as c_int }
    }

    #[test]
    fn hooks_in_the_c_library_see_pages_go() {
        let mapping = Mapping::private(HUGE_PAGE / 2).unwrap();
        let base = mapping.base().addr();
        // SAFETY: nothing uses the contents.
        assert!(unsafe { mapping.release(0..mapping.len()) });
        assert_eq!(SEEN.take(), base);
        drop(mapping);
        assert_eq!(SEEN.take(), base);
    }
}
