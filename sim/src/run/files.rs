//! States as `.npy` files, which every rank reads and writes its own part of.

use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use allhands::Communicator;
use npyz::{DType, Endianness, NpyHeader, TypeChar};
use num_complex::Complex64;

use super::sink::{HEADER_BYTES, Sink};
use crate::agree::all_succeed;
use crate::lower::{MAX_SLOTS, Wires};
use crate::plan::Stage;
use crate::state::{Engine, Executor, State};
use crate::{Error, Precision};

/// How far the squared length of a loaded state may be from 1.
const NORM_TOLERANCE: f64 = 1e-3;
/// The same for a file in single precision, which drifts this far in about a million gates unless it is normalised.
const F32_NORM_TOLERANCE: f64 = 1e-2;

#[derive(Default)]
pub(super) struct Files {
    source: Option<Source>,
    sink: Option<Sink>,
}

struct Source {
    path: PathBuf,
    file: File,
    start: u64,
    qubits: u32,
    /// The size and kind of one number, and whether there are two to an amplitude.
    number_bytes: usize,
    integer: bool,
    complex: bool,
}

pub(super) fn failure(path: &Path, cause: impl ToString) -> Error {
    Error::StateFile { path: path.into(), cause: cause.to_string() }
}

impl Files {
    /// Opens both files, so that a mistake in either shows before the simulation and not after it.
    pub fn open(
        comm: &Communicator,
        initial: Option<&Path>,
        save: Option<&Path>,
        qubits: usize,
        precision: Precision,
    ) -> Result<Self, Error> {
        let source = initial
            .map(|path| all_succeed(comm, Source::open(path, qubits).map_err(|cause| failure(path, cause))))
            .transpose()?;
        Ok(Self { source, sink: save.map(|path| Sink::open(comm, path, qubits, precision)).transpose()? })
    }

    /// Replaces a fresh state by the initial one, if there is one.
    pub fn load<E: Engine>(&self, executor: &Executor<E>, state: &mut State<E>) -> Result<(), Error> {
        let Some(source) = &self.source else { return Ok(()) };
        let is_f32 = source.number_bytes == 4 && !source.integer;
        let tolerance = if is_f32 { F32_NORM_TOLERANCE } else { NORM_TOLERANCE };
        let read = |first, amplitudes: &mut [_], bytes: &mut _| source.read(first, amplitudes, bytes);
        let loaded = executor.load(state, source.qubits, tolerance, &read)?;
        together(executor, loaded.map_err(|cause| failure(&source.path, cause)))?;
        executor.normalise(state).map_err(|error| match error {
            Error::BrokenState { squared_norm: sum, .. } => {
                failure(&source.path, format!("the state is not normalised: its probabilities add up to {sum}"))
            }
            error => error,
        })
    }

    /// Writes this rank's part, if the state is to be saved. Returns what that did to the layout.
    pub fn save<E: Engine>(
        &self,
        executor: &Executor<E>,
        state: &mut State<E>,
        wires: &Wires,
    ) -> Result<Option<Stage>, Error> {
        // Where every rank has the whole state, rank 0 writes it.
        let Some(sink) = self.sink.as_ref().filter(|sink| executor.comm().is_some() || sink.is_owner) else {
            return Ok(None);
        };
        let offset = |index: u64| HEADER_BYTES as u64 + index * sink.precision.amplitude_bytes() as u64;
        let (stage, stored) =
            executor.store(state, wires, &|first, bytes| sink.file.write_all_at(bytes, offset(first)))?;
        together(executor, stored.and_then(|()| sink.file.sync_data()).map_err(|cause| failure(&sink.path, cause)))?;
        Ok(stage)
    }

    /// Puts the saved state in place, after a run that succeeded.
    pub fn commit(self, comm: &Communicator) -> Result<(), Error> {
        self.sink.map_or(Ok(()), |sink| sink.commit(comm))
    }
}

fn together<E: Engine>(executor: &Executor<E>, result: Result<(), Error>) -> Result<(), Error> {
    match executor.comm() {
        Some(comm) => all_succeed(comm, result),
        None => result,
    }
}

impl Source {
    fn open(path: &Path, qubits: usize) -> Result<Self, Box<dyn std::error::Error>> {
        let mut reader = BufReader::new(File::open(path)?);
        let header =
            NpyHeader::from_reader(&mut reader).map_err(|cause| format!("this is not a .npy file: {cause}"))?;
        let (start, file) = (reader.stream_position()?, reader.into_inner());
        let (integer, complex, number_bytes) = match header.dtype() {
            DType::Plain(kind) if kind.endianness() == Endianness::Little => {
                match (kind.type_char(), kind.size_field()) {
                    (TypeChar::Complex, bytes @ (8 | 16)) => Some((false, true, bytes as usize / 2)),
                    (TypeChar::Float, bytes @ (4 | 8)) => Some((false, false, bytes as usize)),
                    // What NumPy makes of a basis state such as `[0, 1, 0, 0]`.
                    (TypeChar::Int, bytes @ (4 | 8)) => Some((true, false, bytes as usize)),
                    _ => None,
                }
            }
            _ => None,
        }
        .ok_or_else(|| format!("its elements are {}; save it with .astype(complex)", header.dtype().descr()))?;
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
        let source = Self { path: path.into(), start, qubits: qubits as u32, number_bytes, integer, complex, file };
        let (found, expected) = (source.file.metadata()?.len(), start + length * source.amplitude_bytes() as u64);
        if found != expected {
            return Err(format!("it is {found} bytes long, but its header describes {expected}").into());
        }
        Ok(source)
    }

    fn amplitude_bytes(&self) -> usize {
        self.number_bytes << usize::from(self.complex)
    }

    fn read(&self, first: u64, amplitudes: &mut [Complex64], bytes: &mut Vec<u8>) -> io::Result<()> {
        bytes.resize(amplitudes.len() * self.amplitude_bytes(), 0);
        self.file.read_exact_at(bytes, self.start + first * self.amplitude_bytes() as u64)?;
        let number = |index: usize| match (self.integer, self.number_bytes) {
            (false, 4) => f32::from_le_bytes(bytes.as_chunks().0[index]).into(),
            (false, _) => f64::from_le_bytes(bytes.as_chunks().0[index]),
            (true, 4) => i32::from_le_bytes(bytes.as_chunks().0[index]).into(),
            (true, _) => i64::from_le_bytes(bytes.as_chunks().0[index]) as f64,
        };
        for (index, amplitude) in amplitudes.iter_mut().enumerate() {
            *amplitude = if self.complex {
                Complex64::new(number(2 * index), number(2 * index + 1))
            } else {
                number(index).into()
            };
        }
        Ok(())
    }
}
