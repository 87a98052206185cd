//! The simulator's public interface.

use std::path::PathBuf;
use std::sync::Arc;

use allhands::Communicator;

use super::settings::Settings;
use super::{Outcome, job};
use crate::{Circuit, Device, Error, Forecast, Hamiltonian, Noise, PauliString, Precision, Tuning};

/// Runs circuits on the ranks of a communicator. Every rank makes the same calls and gets the same [`Outcome`].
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
    settings: Settings,
}

#[derive(Clone)]
enum Handle<'a> {
    Borrowed(&'a Communicator),
    Owned(Arc<Communicator>),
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

    /// Sets the type of the amplitudes.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.settings.method.precision = precision;
        self
    }

    /// Sets where the state is kept. With [`Device::Gpu`], the ranks of a host take its GPUs in turn.
    pub fn device(mut self, device: Device) -> Self {
        self.settings.method.device = device;
        self
    }

    /// Sets how often the circuit is sampled. Only a circuit that branches needs any shots.
    pub fn shots(mut self, shots: u64) -> Self {
        self.settings.shots = shots;
        self
    }

    /// Fixes the random numbers. In `f64`, one seed gives the same counts at any number of ranks and threads.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = Some(seed);
        self
    }

    /// Sets this rank's threads. The default is its share of the host's cores.
    pub fn threads(mut self, threads: usize) -> Self {
        self.settings.method.threads = Some(threads);
        self.settings.method.thread_pool = Arc::default();
        self
    }

    /// Gives a value to each of [`Circuit::parameters`], in that order.
    pub fn parameters(mut self, values: &[f64]) -> Self {
        self.settings.parameters = values.to_vec();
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

    /// Asks for the energy under `hamiltonian`.
    pub fn hamiltonian(mut self, hamiltonian: Hamiltonian) -> Self {
        self.settings.hamiltonian = Some(hamiltonian);
        self
    }

    /// Asks for the derivatives of the energy or, without a Hamiltonian, of the sum of the observed strings. That takes
    /// a second state.
    pub fn gradient(mut self, wanted: bool) -> Self {
        self.settings.gradient = wanted;
        self
    }

    /// Asks for the probability of every value of up to 20 qubits.
    pub fn marginal(mut self, qubits: impl IntoIterator<Item = usize>) -> Self {
        self.settings.marginal = qubits.into_iter().collect();
        self
    }

    /// Asks for the `count` most likely outcomes.
    pub fn most_likely(mut self, count: usize) -> Self {
        self.settings.most_likely = count;
        self
    }

    /// Runs each shot as a trajectory under `noise`.
    pub fn noise(mut self, noise: Noise) -> Self {
        self.settings.noise = noise;
        self
    }

    /// Starts from the state in a `.npy` file, which every rank must be able to read.
    pub fn initial_state(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.method.initial_state = Some(path.into());
        self
    }

    /// Saves the state before the final measurements as a `.npy` file, in a folder that every rank can write to. An
    /// existing file is replaced only by a complete one.
    ///
    /// On one host, a run that is killed leaves nothing behind. On several, or on a file system without `O_TMPFILE`, it
    /// leaves a hidden file unless the program calls [`abandon_saves`](crate::abandon_saves).
    pub fn save_state(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.method.save_state = Some(path.into());
        self
    }

    /// Overrides how the work is laid out.
    pub fn tuning(mut self, tuning: Tuning) -> Self {
        self.settings.method.tuning = tuning;
        self
    }

    /// Simulates `circuit`. This is a collective call, whose messages cannot meet the caller's.
    pub fn run(&self, circuit: &Circuit) -> Result<Outcome, Error> {
        self.run_with_progress(circuit, &|_| {})
    }

    /// As [`run`](Self::run), calling `progress` now and then with the fraction that is done.
    pub fn run_with_progress(&self, circuit: &Circuit, progress: &(dyn Fn(f64) + Sync)) -> Result<Outcome, Error> {
        job::run(self.communicator(), &self.settings, circuit, progress)
    }

    /// What [`run`](Self::run) would take on `ranks` ranks spread evenly over `hosts` hosts like this one. This
    /// allocates no state and involves no other rank.
    pub fn forecast(&self, circuit: &Circuit, ranks: usize, hosts: usize) -> Result<Forecast, Error> {
        job::forecast(self.communicator(), &self.settings, circuit, [ranks, hosts])
    }
}
