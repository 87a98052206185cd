//! States as `.npy` files, which every rank reads and writes its own part of.

use std::fs::File;
use std::io::{self, BufReader, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use allhands::Communicator;
use npyz::NpyHeader;
use num_complex::Complex64;

use super::atomic_file::AtomicFile;
use super::settings::StateVector;
use crate::agree::all_succeed;
use crate::lower::MAX_SLOTS;
use crate::{Error, Precision};

/// NumPy pads its header to a multiple of 64 bytes, and any that is written here fits in this.
pub(super) const HEADER_BYTES: usize = 128;

/// How far the squared length of a loaded state may be from 1.
const NORM_TOLERANCE: f64 = 1e-3;
/// The same for a file in single precision, which drifts this far in about a million gates unless it is normalised.
const F32_NORM_TOLERANCE: f64 = 1e-2;

/// The file that a run starts from, and the one that it saves to.
pub(super) struct StateFiles {
    pub input: Option<Input>,
    pub output: Option<AtomicFile>,
}

/// Converts a file's bytes to amplitudes.
type Decode = fn(&[u8], &mut [Complex64]);

pub(super) struct Input {
    pub path: PathBuf,
    pub qubits: u32,
    pub norm_tolerance: f64,
    file: File,
    /// The offset of the first amplitude.
    start: u64,
    amplitude_bytes: usize,
    decode: Decode,
}

impl StateFiles {
    /// Opens both files, so that a mistake in either shows before the simulation and not after it. It is collective.
    pub fn open(settings: &StateVector, comm: &Communicator, qubits: usize) -> Result<Self, Error> {
        let open = |path| all_succeed(comm, Input::open(path, qubits).map_err(|cause| Error::state_file(path, cause)));
        let create = |path| AtomicFile::create(comm, path, |file| write_header(file, qubits, settings.precision));
        let input = settings.initial_state.as_deref().map(open).transpose()?;
        Ok(Self { input, output: settings.save_state.as_deref().map(create).transpose()? })
    }

    /// Puts the saved state in place, after a run that succeeded.
    pub fn commit(self, comm: &Communicator) -> Result<(), Error> {
        self.output.map_or(Ok(()), |output| output.commit(comm))
    }
}

fn write_header(mut file: &File, qubits: usize, precision: Precision) -> io::Result<()> {
    if qubits > MAX_SLOTS as usize {
        return Err(io::Error::other(format!("no file can hold the 2^{qubits} amplitudes of the circuit's qubits")));
    }
    let (bytes, length) = (precision.amplitude_bytes(), 1_u64 << qubits);
    let text = format!("{{'descr': '<c{bytes}', 'fortran_order': False, 'shape': ({length},), }}");
    file.write_all(b"\x93NUMPY\x01\x00")?;
    file.write_all(&(HEADER_BYTES as u16 - 10).to_le_bytes())?;
    file.write_all(format!("{text:<0$}\n", HEADER_BYTES - 11).as_bytes())?;
    // Amplitudes that are never written are zero.
    file.set_len(HEADER_BYTES as u64 + length * bytes as u64)
}

/// Converts elements of type `T` to amplitudes.
fn decode<T: bytemuck::Pod>(bytes: &[u8], amplitudes: &mut [Complex64], convert: impl Fn(T) -> Complex64) {
    let elements = bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned);
    amplitudes.iter_mut().zip(elements).for_each(|(amplitude, element)| *amplitude = convert(element));
}

impl Input {
    fn open(path: &Path, qubits: usize) -> Result<Self, Box<dyn std::error::Error>> {
        let mut reader = BufReader::new(File::open(path)?);
        let header =
            NpyHeader::from_reader(&mut reader).map_err(|cause| format!("this is not a .npy file: {cause}"))?;
        let (start, file) = (reader.stream_position()?, reader.into_inner());
        let element = header.dtype().descr();
        let (amplitude_bytes, decode): (_, Decode) = match element.trim_matches('\'') {
            "<c16" => (16, |from, to| decode(from, to, |[re, im]: [f64; 2]| Complex64::new(re, im))),
            "<c8" => (8, |from, to| decode(from, to, |[re, im]: [f32; 2]| Complex64::new(re.into(), im.into()))),
            "<f8" => (8, |from, to| decode(from, to, |re: f64| re.into())),
            "<f4" => (4, |from, to| decode(from, to, |re: f32| f64::from(re).into())),
            // What NumPy makes of a basis state such as `[0, 1, 0, 0]`.
            "<i8" => (8, |from, to| decode(from, to, |re: i64| (re as f64).into())),
            "<i4" => (4, |from, to| decode(from, to, |re: i32| f64::from(re).into())),
            _ => return Err(format!("its elements are {element}; save it with .astype(complex)").into()),
        };
        let norm_tolerance = if matches!(&*element, "'<c8'" | "'<f4'") { F32_NORM_TOLERANCE } else { NORM_TOLERANCE };
        let shape = header.shape();
        if shape.iter().filter(|&&length| length != 1).count() > 1 {
            return Err(
                format!("its shape is {shape:?}; flatten it so that qubit 0 is the lowest bit of the index").into()
            );
        }
        let length: u64 = shape.iter().product();
        if qubits > MAX_SLOTS as usize || length != 1 << qubits {
            return Err(format!("it has {length} amplitudes, but the circuit's {qubits} qubits need 2^{qubits}").into());
        }
        let (found, expected) = (file.metadata()?.len(), start + length * amplitude_bytes as u64);
        if found != expected {
            return Err(format!("it is {found} bytes long, but its header describes {expected}").into());
        }
        Ok(Self { path: path.into(), file, start, qubits: qubits as u32, amplitude_bytes, decode, norm_tolerance })
    }

    /// Fills `amplitudes` from the index `first` on. `bytes` is a buffer to read into.
    pub fn read(&self, first: u64, amplitudes: &mut [Complex64], bytes: &mut Vec<u8>) -> io::Result<()> {
        bytes.resize(amplitudes.len() * self.amplitude_bytes, 0);
        self.file.read_exact_at(bytes, self.start + first * self.amplitude_bytes as u64)?;
        (self.decode)(bytes, amplitudes);
        Ok(())
    }
}
