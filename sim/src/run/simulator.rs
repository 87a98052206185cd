//! The settings of a simulation.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use allhands::Communicator;

use super::duplicate::Duplicate;
use super::forecast::forecast;
use super::job::Job;
use super::readout::Requests;
use super::{Forecast, Outcome, Tuning};
use crate::cpu::ThreadPool;
use crate::{Circuit, Device, Error, Hamiltonian, Noise, PauliString, Precision};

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
    pub(super) comm: &'a Communicator,
    pub(super) precision: Precision,
    pub(super) device: Device,
    pub(super) shots: u64,
    pub(super) seed: Option<u64>,
    pub(super) threads: Option<usize>,
    pub(super) parameters: Vec<f64>,
    pub(super) requests: Requests,
    pub(super) tuning: Tuning,
    pub(super) noise: Noise,
    pub(super) initial_state: Option<PathBuf>,
    /// Threads and their buffers last from one run to the next, and are shared with clones.
    thread_pool: Arc<OnceLock<ThreadPool>>,
    pub(super) duplicate: Arc<Duplicate>,
    #[cfg(feature = "cuda")]
    pub(super) cards: Arc<crate::gpu::Cards>,
}

impl<'a> Simulator<'a> {
    /// The number of shots unless [`shots`](Self::shots) says otherwise.
    pub const DEFAULT_SHOTS: u64 = 1000;

    /// A simulator in `f64` with a fresh seed for each run.
    pub fn new(comm: &'a Communicator) -> Self {
        Self {
            comm,
            precision: Precision::default(),
            device: Device::default(),
            shots: Self::DEFAULT_SHOTS,
            seed: None,
            threads: None,
            parameters: Vec::new(),
            requests: Requests::default(),
            tuning: Tuning::default(),
            noise: Noise::default(),
            initial_state: None,
            thread_pool: Arc::default(),
            duplicate: Arc::default(),
            #[cfg(feature = "cuda")]
            cards: Arc::default(),
        }
    }

    /// Sets the type of the amplitudes.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Sets where the state is kept. With [`Device::Gpu`], the ranks of a host take its GPUs in turn.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Sets how often the circuit is sampled. Only a circuit that branches needs any shots.
    pub fn shots(self, shots: u64) -> Self {
        Self { shots, ..self }
    }

    /// Fixes the random numbers. In `f64`, one seed gives the same counts at any number of ranks and threads.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Sets this rank's threads. The default is its share of the host's cores.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), thread_pool: Arc::default(), ..self }
    }

    /// Gives a value to each of [`Circuit::parameters`], in that order.
    pub fn parameters(self, values: &[f64]) -> Self {
        Self { parameters: values.to_vec(), ..self }
    }

    /// Asks for the expectation values of more Pauli strings.
    pub fn observe(mut self, strings: impl IntoIterator<Item = PauliString>) -> Self {
        self.requests.observables.extend(strings);
        self
    }

    /// Asks for more amplitudes of the state before the final measurements. Qubit 0 is the lowest bit of an index.
    pub fn amplitudes(mut self, indices: impl IntoIterator<Item = u64>) -> Self {
        self.requests.amplitudes.extend(indices);
        self
    }

    /// Asks for the energy under `hamiltonian`.
    pub fn hamiltonian(mut self, hamiltonian: Hamiltonian) -> Self {
        self.requests.hamiltonian = Some(hamiltonian);
        self
    }

    /// Asks for the derivatives of the energy or, without a Hamiltonian, of the sum of the observed strings. That takes
    /// a second state.
    pub fn gradient(mut self, wanted: bool) -> Self {
        self.requests.gradient = wanted;
        self
    }

    /// Asks for the probability of every value of up to 20 qubits.
    pub fn marginal(mut self, qubits: impl IntoIterator<Item = usize>) -> Self {
        self.requests.marginal = qubits.into_iter().collect();
        self
    }

    /// Asks for the `count` most likely outcomes.
    pub fn most_likely(mut self, count: usize) -> Self {
        self.requests.most_likely = count;
        self
    }

    /// Runs each shot as a trajectory under `noise`.
    pub fn noise(self, noise: Noise) -> Self {
        Self { noise, ..self }
    }

    /// Starts from the state in a `.npy` file, which every rank must be able to read.
    pub fn initial_state(self, path: impl Into<PathBuf>) -> Self {
        Self { initial_state: Some(path.into()), ..self }
    }

    /// Saves the state before the final measurements as a `.npy` file, in a folder that every rank can write to. An
    /// existing file is replaced only by a complete one.
    ///
    /// On one host, a run that is killed leaves nothing behind. On several, or on a file system without `O_TMPFILE`, it
    /// leaves a hidden file unless the program calls [`abandon_saves`](crate::abandon_saves).
    pub fn save_state(mut self, path: impl Into<PathBuf>) -> Self {
        self.requests.save = Some(path.into());
        self
    }

    /// Overrides how the work is laid out.
    pub fn tuning(self, tuning: Tuning) -> Self {
        Self { tuning, ..self }
    }

    /// Simulates `circuit`. This is a collective call, whose messages cannot meet the caller's.
    pub fn run(&self, circuit: &Circuit) -> Result<Outcome, Error> {
        self.run_with_progress(circuit, &|_| {})
    }

    /// As [`run`](Self::run), calling `progress` now and then with the fraction that is done.
    pub fn run_with_progress(&self, circuit: &Circuit, progress: &(dyn Fn(f64) + Sync)) -> Result<Outcome, Error> {
        Job::agree(self, circuit, progress)?.run()
    }

    /// What [`run`](Self::run) would take on `ranks` ranks spread evenly over `hosts` hosts like this one. This
    /// allocates no state and involves no other rank.
    pub fn forecast(&self, circuit: &Circuit, ranks: usize, hosts: usize) -> Result<Forecast, Error> {
        forecast(self, circuit, ranks, hosts)
    }

    pub(super) fn thread_pool(&self) -> &ThreadPool {
        self.thread_pool.get_or_init(|| ThreadPool::new(self.threads.unwrap_or_else(|| self.comm.cores())))
    }

    /// Whether the ranks of a host work in each other's memory.
    pub(super) fn shares_memory(&self) -> bool {
        self.tuning.share_memory && self.device == Device::Cpu
    }

    /// The most slots of a state that every rank keeps whole; see [`Tuning::replicate_bytes`].
    pub(super) fn replicated_width(&self, ranks: usize, branches: bool) -> Option<u32> {
        let factor = if branches || ranks == 1 { 16 } else { 1 };
        (self.tuning.replicate_bytes.saturating_mul(factor).min(1 << 32) / self.precision.amplitude_bytes())
            .checked_ilog2()
    }
}
