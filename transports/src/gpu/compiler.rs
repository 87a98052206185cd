//! Compiling kernels with NVRTC, and keeping the results.
//!
//! Kernels go straight to a cubin, since a driver refuses PTX from an NVRTC that is newer than itself. The library is
//! loaded here and not by cudarc, which takes the first that it finds whether or not the driver can load its cubins.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::{CudaContext, CudaModule};
use cudarc::nvrtc::Ptx;
use cudarc::nvrtc::result::NvrtcError;
use cudarc::nvrtc::sys::{nvrtcProgram as Handle, nvrtcResult as Code};
use sha2::{Digest, Sha256};

use super::library::library;
use super::{OLDEST_CUDA, device_count, driver_version};
use crate::{Fault, lock};

impl From<NvrtcError> for Fault {
    fn from(error: NvrtcError) -> Self {
        Self::System(format!("NVRTC reports {:?}", error.0))
    }
}

library! {
    version = nvrtcVersion(&mut c_int, &mut c_int) -> Code;
    create = nvrtcCreateProgram(&mut Handle, *const c_char, *const c_char, c_int, Texts, Texts) -> Code;
    destroy = nvrtcDestroyProgram(&mut Handle) -> Code;
    compile = nvrtcCompileProgram(Handle, c_int, Texts) -> Code;
    log_len = nvrtcGetProgramLogSize(Handle, &mut usize) -> Code;
    log = nvrtcGetProgramLog(Handle, *mut u8) -> Code;
    cubin_len = nvrtcGetCUBINSize(Handle, &mut usize) -> Code;
    cubin = nvrtcGetCUBIN(Handle, *mut u8) -> Code;
}

type Texts = *const *const c_char;
/// A library, with its major and minor version.
type Nvrtc = (Library, (i32, i32));

/// What the loader finds by each name, and then each file on the library path, where one would hide the later ones.
fn candidates() -> Vec<String> {
    // Once it is loaded, a `libnvrtc.so` also answers to its versioned name.
    const NAMES: [&str; 3] = ["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"];
    let path = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    let directories = path.split(':').filter(|directory| !directory.is_empty());
    let files = directories.flat_map(|directory| NAMES.map(|name| format!("{directory}/{name}")));
    NAMES.map(String::from).into_iter().chain(files).collect()
}

/// The newest NVRTC whose cubins the driver can load, since those before 12.6 make slower kernels.
fn find() -> Result<Nvrtc, Fault> {
    let newest = device_count().and_then(|_| driver_version()).map_or(i32::MAX, |version| version / 1000);
    let (mut best, mut problem) = (None::<Nvrtc>, None);
    for library in candidates().iter().flat_map(|file| Library::load(file)) {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: it only writes the numbers.
        unsafe { (library.version)(&mut major, &mut minor) }.result()?;
        let objection = match (major, minor) {
            version if version < OLDEST_CUDA => "12.1 or later is needed".into(),
            _ if major > newest => format!("the NVIDIA driver is for CUDA {newest} and cannot load its kernels"),
            version => {
                best = best.take().filter(|best| best.1 >= version).or(Some((library, version)));
                continue;
            }
        };
        problem.get_or_insert(format!("NVRTC {major}.{minor} was found, but {objection}"));
    }
    if let Some(best) = best {
        return Ok(best);
    }
    let (major, package) = if newest == 12 { (12, "nvidia-cuda-nvrtc-cu12") } else { (13, "nvidia-cuda-nvrtc") };
    Err(Fault::system(
        problem.as_deref().unwrap_or("NVRTC, which compiles GPU kernels, was not found"),
        format!("put the directory of libnvrtc.so.{major} on LD_LIBRARY_PATH; `pip install {package}` has it"),
    ))
}

fn nvrtc() -> Result<&'static Nvrtc, Fault> {
    static NVRTC: OnceLock<Result<Nvrtc, Fault>> = OnceLock::new();
    NVRTC.get_or_init(find).as_ref().map_err(Fault::clone)
}

/// The major and minor version of NVRTC, if there is one that will do.
pub fn compiler_version() -> Result<(i32, i32), Fault> {
    Ok(nvrtc()?.1)
}

/// The log or the cubin of a live `program`: what `read` gives, whose length `measure` tells.
fn output(
    program: Handle,
    measure: unsafe extern "C" fn(Handle, &mut usize) -> Code,
    read: unsafe extern "C" fn(Handle, *mut u8) -> Code,
) -> Result<Vec<u8>, Fault> {
    let mut len = 0;
    // SAFETY: the program lives.
    unsafe { measure(program, &mut len) }.result()?;
    let mut output = vec![0; len];
    if len > 0 {
        // SAFETY: there is the room that NVRTC asks for.
        unsafe { read(program, output.as_mut_ptr()) }.result()?;
    }
    Ok(output)
}

/// Compiles CUDA C++ to a cubin for an `architecture` such as `sm_90`. It needs no GPU and no driver.
pub fn compile(source: &str, options: &[String], architecture: &str) -> Result<Vec<u8>, Fault> {
    let library = &nvrtc()?.0;
    let text = |text: &str| CString::new(text).map_err(|error| Fault::system("a kernel's source or option", error));
    let target = format!("--gpu-architecture={architecture}");
    let options = options.iter().chain([&target]).map(|option| text(option)).collect::<Result<Vec<_>, _>>()?;
    let pointers: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
    let (source, mut handle, no_headers) = (text(source)?, std::ptr::null_mut(), std::ptr::null());
    // SAFETY: the source and the name are C strings that outlive the program.
    unsafe { (library.create)(&mut handle, source.as_ptr(), c"kernels.cu".as_ptr(), 0, no_headers, no_headers) }
        .result()?;
    // SAFETY: the program is ours, and is not used after this function.
    let _destroy = std::mem::DropGuard::new(handle, |mut handle| _ = unsafe { (library.destroy)(&mut handle) });
    // SAFETY: the program lives, and there are so many C strings.
    if let Err(error) = unsafe { (library.compile)(handle, pointers.len() as c_int, pointers.as_ptr()) }.result() {
        let log = output(handle, library.log_len, library.log)?;
        let log = String::from_utf8_lossy(&log);
        let log = log.trim_end_matches(['\0', '\n']);
        return Err(Fault::System(format!("a kernel does not compile for {architecture} ({:?}): {log}", error.0)));
    }
    match output(handle, library.cubin_len, library.cubin)? {
        cubin if cubin.is_empty() => {
            Err(Fault::System(format!("NVRTC makes no cubin for {architecture} with these options")))
        }
        cubin => Ok(cubin),
    }
}

/// Loads the kernels of `source` into `context`, compiling them unless this process or an earlier one has.
pub fn load_kernels(context: &Arc<CudaContext>, source: &str, options: &[String]) -> Result<Arc<CudaModule>, Fault> {
    type Cubin = Arc<OnceLock<Result<Vec<u8>, Fault>>>;
    static CUBINS: Mutex<BTreeMap<String, Cubin>> = Mutex::new(BTreeMap::new());
    let (major, minor) = context.compute_capability()?;
    let architecture = format!("sm_{major}{minor}");
    let key = Sha256::digest(format!("{:?}", (compiler_version()?, &architecture, options, source)));
    let name: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
    let cubin = lock(&CUBINS).entry(name.clone()).or_default().clone();
    let cubin =
        cubin.get_or_init(|| cached(cache_directory().as_deref(), &name, || compile(source, options, &architecture)));
    Ok(context.load_module(Ptx::from_binary(cubin.clone()?))?)
}

fn cache_directory() -> Option<PathBuf> {
    let given = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(given.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("allhands/kernels"))
}

/// The contents of the file `name`, or else what `make` gives, which is then stored if it can be.
///
/// A file starts with a digest of the rest, because the driver trusts a cubin. It appears whole or not at all.
fn cached(
    directory: Option<&Path>,
    name: &str,
    make: impl FnOnce() -> Result<Vec<u8>, Fault>,
) -> Result<Vec<u8>, Fault> {
    let Some(directory) = directory else { return make() };
    let stored = std::fs::read(directory.join(name)).unwrap_or_default();
    if let Some((digest, contents)) = stored.split_first_chunk::<32>()
        && Sha256::digest(contents)[..] == digest[..]
    {
        return Ok(contents.to_vec());
    }
    let contents = make()?;
    let store = || -> std::io::Result<()> {
        std::fs::create_dir_all(directory)?;
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(&[&Sha256::digest(&contents)[..], &contents].concat())?;
        file.persist(directory.join(name))?;
        Ok(())
    };
    let _only_costs_time = store();
    Ok(contents)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_cubin_is_reused_unless_it_is_damaged() {
        let directory = tempfile::tempdir().unwrap();
        let get = |made: &[u8]| cached(Some(directory.path()), "name", || Ok(made.to_vec())).unwrap();
        assert_eq!(get(b"first"), b"first");
        assert_eq!(get(b"second"), b"first");
        let file = directory.path().join("name");
        for len in [0, 10, 35] {
            std::fs::write(&file, &std::fs::read(&file).unwrap()[..len]).unwrap();
            assert_eq!(get(&[len as u8; 9]), [len as u8; 9]);
        }
    }

    #[test]
    fn a_directory_that_cannot_be_written_is_no_error() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(cached(Some(&file.path().join("below")), "name", || Ok(vec![1])), Ok(vec![1]));
    }
}
