//! Device memory, pinned memory, copies and IPC.
//!
//! Fresh memory is all ones, which is NaN in every float type. An allocation lies between inaccessible pages, as near
//! to the upper one as its alignment allows, and becomes inaccessible when it is freed.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Mutex;

use crate::device::{INVALID_CONTEXT, INVALID_VALUE, MEMORY, OUT_OF_MEMORY, current};
use crate::stream::{Stream, await_driver, lock_driver, work_with_peers};
use crate::{Code, code, lock, violation};

pub const GARBAGE: u8 = 0xff;
/// A multiple of every page size.
const GUARD: usize = 64 << 10;
/// What the driver promises for an allocation.
const ALIGNMENT: usize = 256;

/// Memory between two guards.
pub struct Guarded {
    base: usize,
    room: usize,
    pub start: usize,
    len: usize,
}

impl Guarded {
    pub fn new(len: usize, alignment: usize, file: Option<&File>) -> Self {
        use libc::{
            MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE,
        };
        let (room, private) = (len.max(1).next_multiple_of(GUARD), MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE);
        let (flags, fd) = file.map_or((private, -1), |file| (MAP_SHARED, file.as_raw_fd()));
        // SAFETY: the first call reserves new addresses, and the second maps some of those.
        let base = unsafe {
            let outer = libc::mmap(std::ptr::null_mut(), room + 2 * GUARD, PROT_NONE, private, -1, 0);
            assert_ne!(outer, libc::MAP_FAILED);
            libc::mmap(outer.byte_add(GUARD), room, PROT_READ | PROT_WRITE, flags | MAP_FIXED, fd, 0)
        };
        assert_ne!(base, libc::MAP_FAILED);
        Self { base: base as usize, room, start: base as usize + room - len.next_multiple_of(alignment), len }
    }

    /// Fills it, and the gap up to the guard, with garbage.
    pub fn spoil(&self) {
        // SAFETY: all of that is mapped.
        unsafe { (self.start as *mut u8).write_bytes(GARBAGE, self.base + self.room - self.start) };
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        let end = self.start + self.len;
        // SAFETY: the gap is mapped. The addresses stay reserved, so that a later use of them faults.
        unsafe {
            if bytes(end, self.base + self.room - end).iter().any(|&byte| byte != GARBAGE) {
                violation(format!("something wrote past the end of an allocation of {} bytes", self.len));
            }
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED;
            libc::mmap(self.base as *mut _, self.room, libc::PROT_NONE, flags, -1, 0);
        }
    }
}

enum Kind {
    /// From the stream-ordered pool, which cannot be exported.
    Pooled,
    Exportable(File),
    /// From another process, with its handle and how often that has been opened.
    Imported(IpcHandle, usize),
    Pinned,
}

struct Allocation {
    memory: Guarded,
    device: usize,
    kind: Kind,
}

/// By address. An allocation leaves when it is freed, even if its stream has yet to get there.
static ALLOCATIONS: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());

/// # Safety
/// The bytes are mapped.
pub unsafe fn bytes<'a>(start: usize, len: usize) -> &'a mut [u8] {
    // SAFETY: the caller vouches for them.
    if len == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(start as *mut u8, len) } }
}

/// Whether these bytes are pinned host memory, or nothing if they are not in one allocation.
fn is_pinned(start: usize, len: usize) -> Option<bool> {
    let all = lock(&ALLOCATIONS);
    let (_, found) = all.range(..=start).next_back()?;
    (start + len <= found.memory.start + found.memory.len).then_some(matches!(found.kind, Kind::Pinned))
}

pub fn expect_on_device(what: &str, start: usize, len: usize) {
    if len > 0 && is_pinned(start, len) != Some(false) {
        violation(format!("{what}: {len} bytes at {start:#x} are not inside one live device allocation"));
    }
}

fn free_bytes(all: &BTreeMap<usize, Allocation>, device: usize) -> usize {
    let counts = |each: &&Allocation| each.device == device && matches!(each.kind, Kind::Pooled | Kind::Exportable(_));
    *MEMORY - all.values().filter(counts).map(|each| each.memory.len).sum::<usize>()
}

fn allocate(len: usize, kind: Kind) -> Result<usize, Code> {
    let (device, mut all) = (current()?, lock(&ALLOCATIONS));
    if len > if matches!(kind, Kind::Pinned) { *MEMORY } else { free_bytes(&all, device) } {
        return Err(OUT_OF_MEMORY);
    }
    let file = if let Kind::Exportable(file) = &kind { Some(file) } else { None };
    if let Some(file) = file {
        file.set_len(len.next_multiple_of(GUARD) as u64).map_err(|_| OUT_OF_MEMORY)?;
    }
    let memory = Guarded::new(len, ALIGNMENT, file);
    memory.spoil();
    let start = memory.start;
    all.insert(start, Allocation { memory, device, kind });
    Ok(start)
}

fn take(start: usize) -> Allocation {
    lock(&ALLOCATIONS).remove(&start).unwrap_or_else(|| violation(format!("{start:#x} is freed, but is no allocation")))
}

pub fn memory_file() -> File {
    // SAFETY: the name is a C string, and the new descriptor is ours.
    unsafe { File::from_raw_fd(libc::memfd_create(c"gpu double".as_ptr(), libc::MFD_CLOEXEC)) }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) -> Code {
    code(|| current().map(|device| (*free, *total) = (free_bytes(&lock(&ALLOCATIONS), device), *MEMORY)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(start: &mut usize, len: usize) -> Code {
    if len == 0 { INVALID_VALUE } else { code(|| allocate(len, Kind::Exportable(memory_file())).map(|at| *start = at)) }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(start: &mut usize, len: usize, stream: usize) -> Code {
    code(|| {
        let stream = Stream::current(stream)?;
        let at = if len == 0 { 0 } else { allocate(len, Kind::Pooled)? };
        // The memory is the program's only once the stream has come this far.
        // SAFETY: it is freed later in the stream's order.
        stream.push(move || unsafe { bytes(at, len.min(4096)) }.fill(GARBAGE));
        *start = at;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(start: &mut usize, len: usize, _flags: u32) -> Code {
    code(|| allocate(len, Kind::Pinned).map(|at| *start = at))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(start: usize) -> Code {
    code(|| {
        lock_driver(work_with_peers(current()?));
        await_driver();
        drop((start != 0).then(|| take(start)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(start: usize) -> Code {
    cuMemFree_v2(start)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(start: usize, stream: usize) -> Code {
    code(|| {
        let (stream, allocation) = (Stream::find(stream)?, (start != 0).then(|| take(start)));
        stream.push(move || drop(allocation));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(target: usize, value: u8, len: usize, stream: usize) -> Code {
    expect_on_device("memset", target, len);
    // SAFETY: the bytes are mapped, or else the fault is the finding.
    code(|| Stream::current(stream).map(|stream| stream.push(move || unsafe { bytes(target, len) }.fill(value))))
}

fn push_copy(stream: &Stream, target: usize, source: usize, len: usize) {
    if target < source + len && source < target + len {
        violation("a copy's source and target overlap");
    }
    // SAFETY: as for a memset.
    stream.push(move || unsafe { bytes(target, len).copy_from_slice(bytes(source, len)) });
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(target: usize, source: usize, len: usize, stream: usize) -> Code {
    expect_on_device("the target of a copy", target, len);
    expect_on_device("the source of a copy", source, len);
    code(|| Stream::current(stream).map(|stream| push_copy(&stream, target, source, len)))
}

/// The documentation says only that a copy with pageable memory might be synchronous.
fn copies_late() -> bool {
    std::env::var_os("GPU_DOUBLE_LATE_COPIES").is_some()
}

/// Pageable memory is read at once, and pinned memory when the stream gets there.
#[unsafe(no_mangle)]
extern "C" fn cuMemcpyHtoDAsync_v2(target: usize, source: usize, len: usize, stream: usize) -> Code {
    expect_on_device("the target of a copy", target, len);
    code(|| {
        let stream = Stream::current(stream)?;
        match is_pinned(source, len) {
            Some(true) => push_copy(&stream, target, source, len),
            Some(false) => violation("the source of a copy from the host is device memory"),
            None if copies_late() => push_copy(&stream, target, source, len),
            None => {
                // SAFETY: the caller vouches for the source.
                let staged = unsafe { bytes(source, len) }.to_vec();
                // SAFETY: as for a memset.
                stream.push(move || unsafe { bytes(target, len) }.copy_from_slice(&staged));
            }
        }
        Ok(())
    })
}

/// A copy to pageable memory waits, and one to pinned memory does not.
#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoHAsync_v2(target: usize, source: usize, len: usize, stream: usize) -> Code {
    expect_on_device("the source of a copy", source, len);
    code(|| {
        let stream = Stream::current(stream)?;
        push_copy(&stream, target, source, len);
        match is_pinned(target, len) {
            Some(false) => violation("the target of a copy to the host is device memory"),
            None if len > 0 && !copies_late() => stream.mark().wait(),
            _ => {}
        }
        Ok(())
    })
}

#[derive(Clone, Copy, PartialEq)]
#[repr(C, packed)]
struct IpcHandle {
    process: u32,
    descriptor: i32,
    len: usize,
    unused: [u8; 48],
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcGetMemHandle(handle: &mut IpcHandle, start: usize) -> Code {
    code(|| {
        current()?;
        let all = lock(&ALLOCATIONS);
        let Some(Allocation { memory, kind: Kind::Exportable(file), .. }) = all.get(&start) else {
            return Err(INVALID_VALUE);
        };
        *handle =
            IpcHandle { process: std::process::id(), descriptor: file.as_raw_fd(), len: memory.len, unused: [0; 48] };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcOpenMemHandle_v2(start: &mut usize, handle: IpcHandle, _flags: u32) -> Code {
    code(|| {
        let (device, IpcHandle { process, descriptor, len, .. }) = (current()?, handle);
        if process == std::process::id() || std::env::var_os("GPU_DOUBLE_NO_IPC").is_some() {
            return Err(INVALID_CONTEXT);
        }
        let mut all = lock(&ALLOCATIONS);
        for (at, allocation) in all.iter_mut() {
            if let Kind::Imported(opened, count) = &mut allocation.kind
                && *opened == handle
            {
                (*start, *count) = (*at, *count + 1);
                return Ok(());
            }
        }
        let file = File::options().read(true).write(true).open(format!("/proc/{process}/fd/{descriptor}"));
        let memory = Guarded::new(len, ALIGNMENT, Some(&file.map_err(|_| INVALID_VALUE)?));
        *start = memory.start;
        all.insert(*start, Allocation { memory, device, kind: Kind::Imported(handle, 1) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcCloseMemHandle(start: usize) -> Code {
    code(|| {
        current()?;
        let mut all = lock(&ALLOCATIONS);
        let Some(Allocation { kind: Kind::Imported(_, count), .. }) = all.get_mut(&start) else {
            return Err(INVALID_VALUE);
        };
        *count -= 1;
        if *count == 0 {
            all.remove(&start);
        }
        Ok(())
    })
}
