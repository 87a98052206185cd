//! Memory mappings.

use std::io;
use std::ops::Range;

use memmap2::{MmapOptions, MmapRaw};

/// The alignment of every mapping.
pub(crate) const PAGE: usize = 4096;
/// The size of a transparent huge page on x86-64, and on aarch64 with 4 KiB pages.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Memory that starts zeroed and is aligned to a huge page if it is large enough to hold one.
///
/// Pages are given up through the C library, never by rustix's bare system calls. On RDMA networks, MPI remembers the
/// pages behind the addresses that it has sent from or received into. It learns that they are gone only by hooking
/// `munmap` and `madvise`, and would otherwise use the old pages for the next buffer at that address.
pub(crate) struct Mapping {
    reserved: MmapRaw,
    /// The bytes of `reserved` that are skipped for alignment.
    padding: usize,
    len: usize,
    shared: bool,
}

impl Mapping {
    /// Memory of this process alone.
    pub fn private(len: usize) -> io::Result<Self> {
        let align = if len >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let reserve = len.checked_add(align).ok_or(io::ErrorKind::OutOfMemory)?;
        let reserved = MmapRaw::from(MmapOptions::new().len(reserve).no_reserve_swap().map_anon()?);
        Ok(Self { padding: reserved.as_ptr().addr().wrapping_neg() % align, reserved, len, shared: false })
    }

    /// The first `len` bytes of `file`, which is sealed against shrinking.
    #[cfg(target_os = "linux")]
    pub fn of_file(file: impl std::os::fd::AsFd, len: usize) -> io::Result<Self> {
        use rustix::mm::{MapFlags, ProtFlags, mmap};
        let (mapping, access) = (Self::private(len)?, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: this replaces only the reservation just made.
        unsafe { mmap(mapping.base().cast(), len, access, MapFlags::SHARED | MapFlags::FIXED, file, 0) }?;
        Ok(Self { shared: true, ..mapping })
    }

    pub fn base(&self) -> *mut u8 {
        self.reserved.as_mut_ptr().wrapping_add(self.padding)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Backs `range`, which starts on a page, with memory near the calling thread, in huge pages where it can.
    ///
    /// # Safety
    /// The range is inside the mapping, still zero, and used by nobody else.
    pub unsafe fn populate(&self, range: Range<usize>) {
        let (start, mut backed) = (self.base().wrapping_add(range.start), 0);
        // SAFETY: the caller gives us the range, and writing zeros does not change its contents.
        let touch =
            |bytes: Range<usize>, step| bytes.step_by(step).for_each(|at| unsafe { start.add(at).write_volatile(0) });
        #[cfg(target_os = "linux")]
        if range.start.is_multiple_of(HUGE_PAGE) && range.len() >= HUGE_PAGE {
            /// From linux/mman.h, since Linux 6.1; the libc crate has it for glibc alone.
            const MADV_COLLAPSE: libc::c_int = 25;
            let huge_len = range.len() / HUGE_PAGE * HUGE_PAGE;
            // SAFETY: the pages are mapped, and neither piece of advice changes their contents.
            let advise = |advice| unsafe { libc::madvise(start.cast(), huge_len, advice) } == 0;
            let _best_effort = advise(libc::MADV_HUGEPAGE);
            // Shared memory seldom gets huge pages on a fault, but one small page can be collapsed into one.
            touch(0..huge_len, HUGE_PAGE);
            backed = if advise(MADV_COLLAPSE) { huge_len } else { 0 };
        }
        touch(backed..range.len(), PAGE);
    }

    /// Gives the whole pages of `range` back to Linux, in every process that maps them. Other systems keep them.
    ///
    /// # Safety
    /// The range is inside the mapping, and nobody relies on its contents.
    pub unsafe fn release(&self, range: Range<usize>) {
        #[cfg(target_os = "linux")]
        // SAFETY: `sysconf` only reads. The caller gives up the contents, and the addresses stay mapped.
        unsafe {
            // rustix's `page_size` also reads the vDSO, which valgrind has unmapped.
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let pages = range.start.next_multiple_of(page)..range.end / page * page;
            let advice = if self.shared { libc::MADV_REMOVE } else { libc::MADV_DONTNEED };
            libc::madvise(self.base().wrapping_add(pages.start).cast(), pages.len(), advice);
        }
    }
}

#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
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
        unsafe { mapping.release(0..mapping.len()) };
        assert_eq!(SEEN.take(), base);
        drop(mapping);
        assert_eq!(SEEN.take(), base);
    }
}
