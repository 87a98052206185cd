//! The simulator's public interface, which collects settings. `job` has the methods that use them.

use std::path::PathBuf;
use std::sync::Arc;

use allhands::Communicator;

use super::settings::Settings;
use crate::{Device, Hamiltonian, Noise, PauliString, Precision, Tuning};

/// Runs circuits on the ranks of a communicator. Every rank makes the same calls and gets the same outcome.
///
/// ```
/// use allhands_sim::{Circuit, Simulator};
///
/// let mut bell = Circuit::new(2);
/// bell.h(0).cx(0, 1);
/// let comm = allhands::init()?;
/// let outcome = Simulator::new(&comm).shots(100).observe(["X0 X1".parse()?]).run(&bell)?;
/// assert_eq!(outcome.counts.get("00") + outcome.counts.get("11"), 100);
/// assert!((outcome.expectations[0] - 1.0).abs() < 1e-12);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Simulator<'a> {
    comm: Handle<'a>,
    pub(super) settings: Settings,
}

#[derive(Clone)]
enum Handle<'a> {
    Borrowed(&'a Communicator),
    Owned(Arc<Communicator>),
}

/// Defines methods that each assign to one field of the settings.
macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($argument:ident: $type:ty) => $($field:ident).+ = $value:expr;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $argument: $type) -> Self {
            self.settings.$($field).+ = $value;
            self
        }
    )*};
}

impl<'a> Simulator<'a> {
    /// The number of shots unless [`shots`](Self::shots) says otherwise.
    pub const DEFAULT_SHOTS: u64 = 1000;

    /// A simulator in `f64` with a fresh seed for each run.
    pub fn new(comm: &'a Communicator) -> Self {
        Self { comm: Handle::Borrowed(comm), settings: Settings::default() }.shots(Self::DEFAULT_SHOTS)
    }

    /// As [`new`](Self::new), but it keeps a `Communicator` or an `Arc` of one, and so can be a `Simulator<'static>`.
    /// Its clones share that communicator.
    pub fn owning(comm: impl Into<Arc<Communicator>>) -> Self {
        Self { comm: Handle::Owned(comm.into()), settings: Settings::default() }.shots(Self::DEFAULT_SHOTS)
    }

    /// The communicator that it runs on.
    pub fn communicator(&self) -> &Communicator {
        match &self.comm {
            Handle::Borrowed(comm) => comm,
            Handle::Owned(comm) => comm,
        }
    }

    setters! {
        /// Sets the type of the amplitudes.
        precision(precision: Precision) => method.precision = precision;
        /// Sets where the state is kept. With [`Device::Gpu`], the ranks of a host take its GPUs in turn.
        device(device: Device) => method.device = device;
        /// Sets how often the circuit is sampled. Only a circuit that branches needs any shots.
        shots(shots: u64) => shots = shots;
        /// Fixes the random numbers. In `f64`, one seed gives the same counts at any number of ranks and threads.
        seed(seed: u64) => seed = Some(seed);
        /// Gives a value to each of [`Circuit::parameters`](crate::Circuit::parameters), in that order.
        parameters(values: &[f64]) => parameters = values.to_vec();
        /// Asks for the energy under `hamiltonian`.
        hamiltonian(hamiltonian: Hamiltonian) => hamiltonian = Some(hamiltonian);
        /// Asks for the derivatives of the energy or, without a Hamiltonian, of the sum of the observed strings. That
        /// takes a second state.
        gradient(wanted: bool) => gradient = wanted;
        /// Asks for the probability of every value of up to 20 qubits.
        marginal(qubits: impl IntoIterator<Item = usize>) => marginal = qubits.into_iter().collect();
        /// Asks for the `count` most likely outcomes.
        most_likely(count: usize) => most_likely = count;
        /// Runs each shot as a trajectory under `noise`.
        noise(noise: Noise) => noise = noise;
        /// Starts from the state in a `.npy` file, which every rank must be able to read.
        initial_state(path: impl Into<PathBuf>) => method.initial_state = Some(path.into());
        /// Saves the state before the final measurements as a `.npy` file, in a folder that every rank can write to. An
        /// existing file is replaced only by a complete one.
        ///
        /// On one host, a run that is killed leaves nothing behind. On several, or on a file system without
        /// `O_TMPFILE`, it leaves a hidden file unless the program calls [`abandon_saves`](crate::abandon_saves).
        save_state(path: impl Into<PathBuf>) => method.save_state = Some(path.into());
        /// Overrides how the work is laid out.
        tuning(tuning: Tuning) => method.tuning = tuning;
    }

    /// Sets this rank's threads. The default is its share of the host's cores.
    pub fn threads(mut self, threads: usize) -> Self {
        self.settings.method.threads = Some(threads);
        self.settings.method.thread_pool = Arc::default();
        self
    }

    /// Asks for the expectation values of more Pauli strings.
    pub fn observe(mut self, strings: impl IntoIterator<Item = PauliString>) -> Self {
        self.settings.observables.extend(strings);
        self
    }

    /// Asks for more amplitudes of the state before the final measurements. Qubit 0 is the lowest bit of an index.
    pub fn amplitudes(mut self, indices: impl IntoIterator<Item = u64>) -> Self {
        self.settings.amplitudes.extend(indices);
        self
    }
}
