//! Compiling kernels with NVRTC, and keeping the results.
//!
//! Kernels go straight to a cubin, since a driver refuses PTX from an NVRTC that is newer than itself.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::{CudaContext, CudaModule};
use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::{Ptx, sys};
use sha2::{Digest, Sha256};

use crate::{Fault, lock};

impl From<NvrtcError> for Fault {
    fn from(error: NvrtcError) -> Self {
        Self::System(format!("NVRTC reports {:?}", error.0))
    }
}

/// NVRTC's major and minor version.
pub fn compiler_version() -> Result<(i32, i32), Fault> {
    static VERSION: OnceLock<Result<(i32, i32), Fault>> = OnceLock::new();
    let ask = || {
        // SAFETY: loading NVRTC runs only its own initialisers. Without this probe, cudarc panics.
        if !unsafe { sys::is_culib_present() } {
            let remedy =
                "put the directory of libnvrtc.so.13 on LD_LIBRARY_PATH; `pip install nvidia-cuda-nvrtc` has it";
            return Err(Fault::system("NVRTC, which compiles GPU kernels, was not found", remedy));
        }
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are valid.
        unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result()?;
        match major {
            ..12 => Err(Fault::System(format!("NVRTC {major}.{minor} was found, but 12 or later is needed"))),
            _ => Ok((major, minor)),
        }
    };
    VERSION.get_or_init(ask).clone()
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours, and is not used again.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

/// Compiles CUDA C++ to a cubin for an `architecture` such as `sm_90`. It needs no GPU and no driver.
pub fn compile(source: &str, options: &[String], architecture: &str) -> Result<Vec<u8>, Fault> {
    compiler_version()?;
    let text = |text: &str| CString::new(text).map_err(|error| Fault::system("a kernel's source or option", error));
    let target = format!("--gpu-architecture={architecture}");
    let options = options.iter().chain([&target]).map(|option| text(option)).collect::<Result<Vec<_>, _>>()?;
    let source = text(source)?;
    let program = Program(result::create_program(&source, Some(c"kernels.cu"))?);
    // SAFETY: the program and its source live, and the cubin gets the room that NVRTC asks for.
    unsafe {
        if let Err(error) = result::compile_program(program.0, &options) {
            let log = result::get_program_log(program.0)?;
            let log = String::from_utf8_lossy(bytemuck::cast_slice(&log));
            let log = log.trim_end_matches(['\0', '\n']);
            return Err(Fault::System(format!("a kernel does not compile for {architecture} ({:?}): {log}", error.0)));
        }
        let mut len = 0;
        sys::nvrtcGetCUBINSize(program.0, &mut len).result()?;
        if len == 0 {
            return Err(Fault::System(format!("NVRTC makes no cubin for {architecture} with these options")));
        }
        let mut cubin = vec![0u8; len];
        sys::nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast()).result()?;
        Ok(cubin)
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
