//! NVRTC. It compiles a source for the host with g++, and its "cubin" holds the shared library that comes of that.

use std::ffi::{CStr, c_char};
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;

use regex_lite::{Captures, Regex};

use crate::{Code, directory, setting};

const PRELUDE: &str = include_str!("prelude.h");
const INVALID_OPTION: Code = 5;
const COMPILATION: Code = 6;

/// An image starts with these bytes, the number of its architecture and the length of its library.
pub const MAGIC: u64 = u64::from_le_bytes(*b"emulated");

/// Misaligned vectors, indices past an array and shifts by a whole word all go wrong on a GPU, but not on a CPU.
const FLAGS: &str = "-O1 -march=native -shared -fPIC -w -fno-exceptions -fno-strict-aliasing -ffp-contract=off \
    -fno-gnu-unique -Wl,-Bsymbolic -fsanitize=alignment,bounds,shift-exponent -fno-sanitize-recover=all";

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    (PRELUDE, include_str!("compiler.rs"), value).hash(&mut hasher);
    hasher.finish()
}

/// Replaces the prelude's markers and the PTX for `f16`, and describes each kernel.
fn translate(expanded: &str) -> String {
    let pattern = |text| Regex::new(text).expect("the pattern is valid");
    let mut descriptions = String::new();
    let kernel = pattern(r"DOUBLE_GLOBAL\s+void\s+(?:DOUBLE_BOUNDS\s*\[([^\]]*)\]\s*)?(\w+)");
    let text = kernel.replace_all(expanded, |found: &Captures<'_>| {
        let (name, bounds) = (&found[2], found.get(1).map_or("1024", |bounds| bounds.as_str()));
        descriptions += &format!(
            "extern \"C\" const emulation::Kernel double_kernel_{name} = emulation::describe<{name}>({name}, {bounds});\n"
        );
        format!("void {name}{}", "\n".repeat(found[0].matches('\n').count()))
    });
    // All threads read one copy of such a parameter.
    let text = pattern(r"DOUBLE_GRID_CONSTANT\s+([\w:\s]+(?:<[^()]*?>)?)\s+(\w+\s*[,)])").replace_all(&text, "$1& $2");
    let text = pattern(r"extern\s+DOUBLE_SHARED[^;]*unsigned char shared\[\]").replace_all(&text, "");
    let conversion = pattern(r#"asm\("cvt\.(?:rn\.)?(f\d\d)\.f\d\d %0, %1;" : "=."\((\w+)\) : "."\((\w+)\)\)"#);
    let text = conversion.replace_all(&text, "$2 = ::emulation::to_$1($3)");
    text.replace("DOUBLE_SHARED", "static __thread") + &descriptions
}

fn gxx(arguments: &[&str], input: &Path, output: &Path) -> Result<(), String> {
    let ran = Command::new("g++").arg("-std=c++17").args(arguments).arg(input).arg("-o").arg(output).output();
    let ran = ran.map_err(|error| format!("g++: {error}"))?;
    if ran.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&ran.stderr).into_owned()) }
}

/// The shared library of `source`. One process builds it, and the others wait for that.
fn build(source: &str, defines: &[&str]) -> std::io::Result<Result<Vec<u8>, String>> {
    let file = |extension: &str| directory().join(format!("{:016x}.{extension}", digest((source, defines))));
    let turn = File::create(file("lock"))?;
    turn.lock()?;
    if !file("so").exists() {
        std::fs::write(file("cpp"), format!("{PRELUDE}#line 1 \"kernels.cu\"\n{source}\n"))?;
        if let Err(log) = gxx(&[&["-E"], defines].concat(), &file("cpp"), &file("ii")) {
            return Ok(Err(log));
        }
        std::fs::write(file("ii"), translate(&std::fs::read_to_string(file("ii"))?))?;
        if let Err(log) = gxx(&FLAGS.split_whitespace().collect::<Vec<_>>(), &file("ii"), &file("new")) {
            return Ok(Err(log));
        }
        std::fs::rename(file("new"), file("so"))?;
    }
    std::fs::read(file("so")).map(Ok)
}

#[derive(Default)]
struct Program {
    source: String,
    log: String,
    image: Vec<u8>,
}

/// Whether this library was loaded from a file called `name`.
fn is_called(name: &str) -> bool {
    // SAFETY: the description is plain data, and the address is in this library, whose name is a C string.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(PRELUDE.as_ptr().cast(), &mut found) != 0
            && CStr::from_ptr(found.dli_fname).to_bytes().ends_with(name.as_bytes())
    }
}

/// Unless it is set, the minor version is no real one, so that no cache mixes these images up with real ones or with older ones.
#[unsafe(no_mangle)]
extern "C" fn nvrtcVersion(major: &mut i32, minor: &mut i32) -> Code {
    let own = 1000 + (digest(()) % 1_000_000) as i32;
    (*major, *minor) = match setting("GPU_DOUBLE_NVRTC_VERSION", 0) {
        _ if is_called("libnvrtc.so.12") => (12, own),
        0 => (13, own),
        version => (version / 1000, version % 1000 / 10),
    };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcCreateProgram(program: &mut *mut Program, source: *const c_char) -> Code {
    // SAFETY: the source is a C string.
    let source = unsafe { CStr::from_ptr(source) }.to_string_lossy().into_owned();
    *program = Box::into_raw(Box::new(Program { source, ..Program::default() }));
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcDestroyProgram(program: &mut Option<Box<Program>>) -> Code {
    *program = None;
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcCompileProgram(program: &mut Program, count: i32, options: *const *const c_char) -> Code {
    // SAFETY: there are so many C strings.
    let option = |index| unsafe { CStr::from_ptr(*options.add(index)) }.to_str().unwrap_or_default();
    let options: Vec<&str> = (0..count as usize).map(option).collect();
    let architecture = options.iter().find_map(|option| option.strip_prefix("--gpu-architecture=sm_")?.parse().ok());
    let Some(architecture) = architecture else { return INVALID_OPTION };
    let (mut major, mut minor) = (0, 0);
    nvrtcVersion(&mut major, &mut minor);
    if (major, minor) < (12, 6) {
        eprintln!("gpu double: NVRTC {major}.{minor} spills registers");
    }
    let defines: Vec<&str> = options.into_iter().filter(|option| option.starts_with("-D")).collect();
    match build(&program.source, &defines).unwrap_or_else(|error| Err(error.to_string())) {
        Ok(library) => {
            program.image = [MAGIC, architecture, library.len() as u64].map(u64::to_le_bytes).concat();
            program.image.extend(library);
            0
        }
        Err(log) => {
            program.log = log;
            COMPILATION
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcGetProgramLogSize(program: &Program, len: &mut usize) -> Code {
    *len = program.log.len() + 1;
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcGetProgramLog(program: &Program, log: *mut u8) -> Code {
    // SAFETY: the caller has asked for the size.
    unsafe { log.copy_from(format!("{}\0", program.log).as_ptr(), program.log.len() + 1) };
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcGetCUBINSize(program: &Program, len: &mut usize) -> Code {
    *len = program.image.len();
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcGetCUBIN(program: &Program, image: *mut u8) -> Code {
    // SAFETY: the caller has asked for the size.
    unsafe { image.copy_from(program.image.as_ptr(), program.image.len()) };
    0
}
