//! Modules and launches.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::io::Write;
use std::os::fd::IntoRawFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::block::{Block, Launch};
use crate::compiler::MAGIC;
use crate::device::{
    INVALID_IMAGE, INVALID_VALUE, NO_BINARY_FOR_GPU, NOT_FOUND, SHARED_BY_DEFAULT, SHARED_BY_OPT_IN, current,
    expect_current,
};
use crate::memory::{bytes, memory_file};
use crate::stream::{Stream, finish, work_with_peers};
use crate::{Code, code, lock, violation};

const MAX_PARAMETER_BYTES: usize = 32_764;

/// As in prelude.h.
#[repr(C)]
pub struct Kernel {
    pub call: unsafe extern "C" fn(*const *const u8),
    max_threads: usize,
    argument_count: usize,
    sizes: [usize; 64],
}

pub struct Function {
    pub name: String,
    pub kernel: &'static Kernel,
    pub enter: unsafe extern "C" fn(*mut Block, *mut u8),
    /// The handle of its library, whose thread-local variables are the static shared memory.
    pub library: usize,
    device: usize,
    max_dynamic_shared: AtomicUsize,
}

struct Module {
    library: usize,
    device: usize,
    functions: Mutex<BTreeMap<String, &'static Function>>,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: &mut *mut Module, image: *const [u64; 3]) -> Code {
    static LIBRARIES: Mutex<BTreeMap<Vec<u8>, usize>> = Mutex::new(BTreeMap::new());
    let open = |contents: &Vec<u8>| {
        let mut file = memory_file();
        file.write_all(contents).expect("memory can be written");
        let path = CString::new(format!("/proc/self/fd/{}", file.into_raw_fd())).expect("it has no zero");
        // SAFETY: the path is a C string.
        match unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) } as usize {
            // SAFETY: so is the reason for a failure.
            0 => violation(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy()),
            library => library,
        }
    };
    code(|| {
        // SAFETY: every kind of image is longer than this header.
        let contents = match unsafe { image.read_unaligned() } {
            // SAFETY: the library follows the header.
            [MAGIC, 90, len] => unsafe { bytes(image.add(1) as usize, len as usize) }.to_vec(),
            [MAGIC, ..] => return Err(NO_BINARY_FOR_GPU),
            _ => return Err(INVALID_IMAGE),
        };
        finish(&work_with_peers(current()?));
        let library = *lock(&LIBRARIES).entry(contents).or_insert_with_key(open);
        *module = Box::into_raw(Box::new(Module { library, device: current()?, functions: Mutex::default() }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Box<Module>) -> Code {
    code(|| expect_current(module.device))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(function: &mut *const Function, module: &Module, name: *const c_char) -> Code {
    // SAFETY: the name is a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
    // SAFETY: the library is never closed.
    let symbol = |name: &str| unsafe { libc::dlsym(module.library as _, format!("{name}\0").as_ptr().cast()) };
    code(|| {
        expect_current(module.device)?;
        // A kernel that is not `extern "C"` has no symbol of its plain name.
        let kernel = if symbol(&name).is_null() { symbol(&name) } else { symbol(&format!("double_kernel_{name}")) };
        // SAFETY: prelude.h gives these symbols these types.
        let (kernel, enter) = unsafe {
            let enter = std::mem::transmute::<*mut libc::c_void, unsafe extern "C" fn(_, _)>(symbol("double_enter"));
            (kernel.cast::<Kernel>().as_ref().ok_or(NOT_FOUND)?, enter)
        };
        let Module { library, device, .. } = *module;
        let max_dynamic_shared = SHARED_BY_DEFAULT.into();
        let new = Function { name: name.clone(), kernel, enter, library, device, max_dynamic_shared };
        *function = *lock(&module.functions).entry(name).or_insert_with(|| Box::leak(Box::new(new)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: &Function, attribute: u32, value: i32) -> Code {
    const MAX_DYNAMIC_SHARED: u32 = 8;
    const CARVE_OUT: u32 = 9;
    code(|| {
        expect_current(function.device)?;
        match attribute {
            MAX_DYNAMIC_SHARED if value as usize <= SHARED_BY_OPT_IN => {
                function.max_dynamic_shared.store(value as usize, Ordering::Relaxed);
                Ok(())
            }
            CARVE_OUT if (-1..=100).contains(&value) => Ok(()),
            _ => Err(INVALID_VALUE),
        }
    })
}

/// It knows nothing of registers.
#[unsafe(no_mangle)]
extern "C" fn cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    blocks: &mut i32,
    function: &Function,
    threads: i32,
    shared: usize,
) -> Code {
    *blocks = (2048 / threads).min(32).min(((SHARED_BY_OPT_IN + 1024) / (shared + 1024)) as i32);
    code(|| expect_current(function.device))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: &'static Function,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared: u32,
    stream: usize,
    parameters: *const usize,
) -> Code {
    code(|| {
        let stream = Stream::current(stream)?;
        expect_current(function.device)?;
        let (grid, block, kernel) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z], function.kernel);
        let sizes = &kernel.sizes[..kernel.argument_count];
        let within = |dims: [u32; 3], limits: [u32; 3]| (0..3).all(|axis| (1..=limits[axis]).contains(&dims[axis]));
        if !within(grid, [i32::MAX as u32, 65_535, 65_535])
            || !within(block, [1024, 1024, 64])
            || block.iter().product::<u32>() as usize > kernel.max_threads.min(1024)
            || shared as usize > function.max_dynamic_shared.load(Ordering::Relaxed)
            || sizes.iter().sum::<usize>() > MAX_PARAMETER_BYTES
        {
            return Err(INVALID_VALUE);
        }
        let copy = |(index, &len): (usize, &usize)| {
            let mut aligned = vec![0u128; len.div_ceil(16)];
            // SAFETY: the caller gives a pointer to a value for each parameter.
            unsafe { bytes(aligned.as_mut_ptr() as usize, len).copy_from_slice(bytes(*parameters.add(index), len)) };
            aligned
        };
        let arguments = sizes.iter().enumerate().map(copy).collect();
        let launch = Launch { function, grid, block, shared: shared as usize, arguments };
        stream.push(move || launch.run());
        Ok(())
    })
}
