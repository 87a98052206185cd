//! Devices, their primary contexts, and the driver's result codes. A device answers as an H100.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::{CStr, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex};

use crate::{Code, code, hostname, lock, setting, violation};

pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
const NOT_INITIALIZED: Code = 3;
const NO_DEVICE: Code = 100;
const INVALID_DEVICE: Code = 101;
pub const INVALID_IMAGE: Code = 200;
pub const INVALID_CONTEXT: Code = 201;
pub const NO_BINARY_FOR_GPU: Code = 209;
pub const INVALID_HANDLE: Code = 400;
pub const NOT_FOUND: Code = 500;
pub const NOT_READY: Code = 600;
const PEER_ACCESS_ALREADY_ENABLED: Code = 704;

pub const SHARED_BY_DEFAULT: usize = 48 << 10;
pub const SHARED_BY_OPT_IN: usize = 227 << 10;

static COUNT: LazyLock<usize> = LazyLock::new(|| setting("GPU_DOUBLE_DEVICES", 1));
pub static MEMORY: LazyLock<usize> = LazyLock::new(|| setting("GPU_DOUBLE_MEMORY", 4 << 30));
static INITIALISED: AtomicBool = AtomicBool::new(false);
/// The pairs of a device and another that may use its pool.
pub static POOL_ACCESS: Mutex<BTreeSet<(usize, usize)>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// The handle of the current context, which is its device plus 1.
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

pub fn driver_version() -> i32 {
    setting("GPU_DOUBLE_DRIVER_VERSION", 13_000)
}

/// The device of the current context.
pub fn current() -> Result<usize, Code> {
    CURRENT.get().checked_sub(1).ok_or(INVALID_CONTEXT)
}

/// Fails unless the current context is that of `device`.
pub fn expect_current(device: usize) -> Result<(), Code> {
    if current()? == device { Ok(()) } else { Err(INVALID_HANDLE) }
}

/// Gives `value` as the answer about `device`, if there is such a device.
fn answer<T>(out: &mut T, device: i32, value: T) -> Code {
    match INITIALISED.load(Ordering::Relaxed) {
        false => NOT_INITIALIZED,
        true if !(0..*COUNT as i32).contains(&device) => INVALID_DEVICE,
        true => {
            *out = value;
            0
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> Code {
    INITIALISED.store(*COUNT > 0, Ordering::Relaxed);
    if *COUNT > 0 { 0 } else { NO_DEVICE }
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: &mut i32) -> Code {
    *version = driver_version();
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(error: Code, text: &mut *const c_char) -> Code {
    let description: &CStr = match error {
        INVALID_VALUE => c"invalid argument",
        OUT_OF_MEMORY => c"out of memory",
        NO_DEVICE => c"no CUDA-capable device is detected",
        INVALID_CONTEXT => c"no context is current",
        INVALID_HANDLE => c"the handle is not of the current context",
        _ => c"refused by the double",
    };
    *text = description.as_ptr();
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(error: Code, text: &mut *const c_char) -> Code {
    cuGetErrorString(error, text)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: &mut i32) -> Code {
    answer(count, 0, *COUNT as i32)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: &mut i32, ordinal: i32) -> Code {
    answer(device, ordinal, ordinal)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetName(name: &mut [u8; 32], len: i32, device: i32) -> Code {
    if len < 32 { INVALID_VALUE } else { answer(name, device, *b"test double, emulated on a CPU\0\0") }
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: i32) -> Code {
    let mut hasher = DefaultHasher::new();
    (hostname(), device).hash(&mut hasher);
    answer(uuid, device, u128::from(hasher.finish()).to_le_bytes())
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: &mut usize, device: i32) -> Code {
    answer(bytes, device, *MEMORY)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: &mut i32, attribute: u32, device: i32) -> Code {
    // The numbers are those of `CUdevice_attribute`.
    let known = match attribute {
        1..=3 => 1024,                 // threads of a block, and its x and y
        4 => 64,                       // z of a block
        5 => i32::MAX as usize,        // x of a grid
        6 | 7 => 65_535,               // y and z of a grid
        8 => SHARED_BY_DEFAULT,        // shared memory of a block
        10 => 32,                      // warp size
        12 | 82 => 65_536,             // registers of a block and of a multiprocessor
        16 => 132,                     // multiprocessors
        36 => 2_619_000,               // memory clock in kHz
        37 => 5120,                    // memory bus in bits
        38 => 50 << 20,                // L2 cache
        39 => 2048,                    // threads of a multiprocessor
        41 | 115 => 1,                 // unified addressing, memory pools
        75 => 9,                       // compute capability, major
        76 => 0,                       // and minor
        81 => SHARED_BY_OPT_IN + 1024, // shared memory of a multiprocessor
        97 => SHARED_BY_OPT_IN,        // shared memory of a block that opts in
        106 => 32,                     // blocks of a multiprocessor
        111 => 1024,                   // shared memory reserved in each block
        _ => violation(format!("the device attribute {attribute} is not emulated")),
    };
    answer(value, device, known as i32)
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: &mut usize, device: i32) -> Code {
    answer(context, device, device as usize + 1)
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Code {
    answer(&mut (), device, ())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: &mut usize) -> Code {
    answer(context, 0, CURRENT.get())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> Code {
    CURRENT.set(context);
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxEnablePeerAccess(peer: usize) -> Code {
    static ENABLED: Mutex<BTreeSet<(usize, usize)>> = Mutex::new(BTreeSet::new());
    code(|| match (current()?, peer - 1) {
        (own, peer) if own == peer => Err(INVALID_DEVICE),
        pair if lock(&ENABLED).insert(pair) => Ok(()),
        _ => Err(PEER_ACCESS_ALREADY_ENABLED),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Code {
    code(|| current().map(crate::stream::finish_all))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceCanAccessPeer(can: &mut i32, device: i32, peer: i32) -> Code {
    answer(can, device.max(peer), i32::from(device != peer))
}

/// The handle of a pool is its device plus 1.
#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetMemPool(pool: &mut usize, device: i32) -> Code {
    answer(pool, device, device as usize + 1)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolSetAccess(pool: usize, access: &[u32; 3], count: usize) -> Code {
    // A location of the type "device", and the flags for reading and writing.
    let (&[1, peer, 3], 1) = (access, count) else { return INVALID_VALUE };
    lock(&POOL_ACCESS).insert((pool - 1, peer as usize));
    0
}
