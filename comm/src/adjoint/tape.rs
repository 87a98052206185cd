//! Recording calls, and running their adjoints in reverse order.

use std::sync::atomic::{AtomicU64, Ordering};

use super::pairing::Pairing;
use super::{Scalar, add};
use crate::base::expect_len;
use crate::call::Signature;
use crate::grid::{Grid, Halo, Reshard};
use crate::reduction::scalar::widened;
use crate::{Communicator, Op, Result, adjoint};

/// Names an array on a [`Tape`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Var {
    tape: u64,
    index: usize,
}

impl Var {
    #[track_caller]
    fn index_on(self, tape: u64) -> usize {
        assert!(self.tape == tape, "the variable belongs to another tape");
        self.index
    }
}

/// The reverse rule of a local step. It is given all of the tape's arrays and the gradient of the step's result, and
/// calls its last argument with the index and the gradient of each input.
type LocalRule<'a, T> = Box<dyn Fn(&[Vec<T>], &[T], &mut dyn FnMut(usize, &[T])) + 'a>;

/// A call's arguments other than its buffers.
enum Call<'a, T> {
    Broadcast { root: usize },
    AllReduce(Op),
    Reduce { op: Op, root: usize },
    ReduceScatter { op: Op, counts: Vec<usize> },
    Scan(Op),
    ExclusiveScan(Op),
    AllGather { counts: Vec<usize> },
    Gather { counts: Vec<usize>, root: usize },
    Scatter { counts: Vec<usize>, root: usize },
    AllToAll { sends: Vec<usize>, receives: Vec<usize> },
    SendRecv { to: Option<usize>, from: Option<usize> },
    Shift { grid: &'a Grid, axis: usize, offset: isize },
    UpdateHalo(&'a Halo<T>),
    Reshard(&'a Reshard<T>),
}

/// How an array was made. A call holds the index of its input array.
enum Step<'a, T> {
    Input,
    Local(LocalRule<'a, T>),
    Call(Call<'a, T>, usize),
}

/// A record of calls and local computations, from which [`backward`](Self::backward) finds gradients.
///
/// Each step makes a new array, which is zero where the call writes nothing, and the tape keeps them all. Ranks
/// record the calls that they make, so their tapes may differ in the local steps. A call must be on the tapes of all
/// ranks that took part in it, or else the backward pass is a [mismatch](crate::Error::Mismatch) on every rank.
///
/// ```
/// use allhands::Op;
/// use allhands::adjoint::Tape;
///
/// allhands::spawn(2, |comm| {
///     let mut tape = Tape::new(&comm);
///     let x = tape.input(vec![1.0 + comm.rank() as f64]);
///     let sum = tape.all_reduce(x, Op::Sum).unwrap();
///     let square = tape.local([sum], |[s]| vec![s[0] * s[0]], |[s], d, [d_s]| d_s[0] = 2.0 * s[0] * d[0]);
///     let gradients = tape.backward_replicated(square).unwrap();
///     assert_eq!((tape[square][0], gradients[x][0]), (9.0, 6.0));
/// })?;
/// # Ok::<(), allhands::Error>(())
/// ```
///
/// # Panics
/// Like a bad index, a [`Var`] of another tape panics wherever it is used.
#[derive(derive_more::Debug)]
#[debug("Tape({} steps)", steps.len())]
pub struct Tape<'a, T> {
    comm: &'a Communicator,
    id: u64,
    values: Vec<Vec<T>>,
    steps: Vec<Step<'a, T>>,
    pairing: Pairing,
}

/// The gradient of every array on a [`Tape`], indexed by [`Var`].
#[derive(Clone, Debug)]
pub struct Gradients<T> {
    tape: u64,
    values: Vec<Vec<T>>,
}

impl<'a, T: Scalar> Tape<'a, T> {
    /// An empty tape for calls on `comm`, and on grids made from it.
    pub fn new(comm: &'a Communicator) -> Self {
        static TAPES: AtomicU64 = AtomicU64::new(0);
        let id = TAPES.fetch_add(1, Ordering::Relaxed);
        Self { comm, id, values: Vec::new(), steps: Vec::new(), pairing: Pairing::default() }
    }

    /// Puts an array on the tape.
    pub fn input(&mut self, value: Vec<T>) -> Var {
        self.push(value, Step::Input)
    }

    /// Records a computation on this rank alone. `forward` makes its result from the `inputs`. `reverse` is given the
    /// inputs and the gradient of the result, and writes the inputs' gradients into zeroed slices. It is not
    /// called if that gradient is all zeros.
    #[track_caller]
    pub fn local<const N: usize>(
        &mut self,
        inputs: [Var; N],
        forward: impl FnOnce([&[T]; N]) -> Vec<T>,
        reverse: impl Fn([&[T]; N], &[T], [&mut [T]; N]) + 'a,
    ) -> Var {
        let inputs = inputs.map(|input| input.index_on(self.id));
        let rule = move |values: &[Vec<T>], seed: &[T], pass_on: &mut dyn FnMut(usize, &[T])| {
            let mut returned = inputs.map(|input| bytemuck::zeroed_vec(values[input].len()));
            reverse(inputs.map(|input| &values[input][..]), seed, returned.each_mut().map(Vec::as_mut_slice));
            inputs.iter().zip(&returned).for_each(|(&input, returned)| pass_on(input, returned));
        };
        self.push(forward(inputs.map(|input| &self.values[input][..])), Step::Local(Box::new(rule)))
    }

    /// Records [`Communicator::broadcast`]. Of the other ranks' `x`, only the length is used.
    #[track_caller]
    pub fn broadcast(&mut self, x: Var, root: usize) -> Result<Var> {
        self.record(Call::Broadcast { root }, x, self[x].len())
    }

    /// Records [`Communicator::all_reduce`].
    #[track_caller]
    pub fn all_reduce(&mut self, x: Var, op: Op) -> Result<Var> {
        self.record(Call::AllReduce(op), x, self[x].len())
    }

    /// Records [`Communicator::reduce`]. The result is empty on the other ranks.
    #[track_caller]
    pub fn reduce(&mut self, x: Var, op: Op, root: usize) -> Result<Var> {
        self.record(Call::Reduce { op, root }, x, if self.comm.rank() == root { self[x].len() } else { 0 })
    }

    /// Records [`Communicator::reduce_scatter_v`].
    #[track_caller]
    pub fn reduce_scatter(&mut self, x: Var, counts: &[usize], op: Op) -> Result<Var> {
        self.record(Call::ReduceScatter { op, counts: counts.to_vec() }, x, self.own_count(counts))
    }

    /// Records [`Communicator::scan`].
    #[track_caller]
    pub fn scan(&mut self, x: Var, op: Op) -> Result<Var> {
        self.record(Call::Scan(op), x, self[x].len())
    }

    /// Records [`Communicator::exclusive_scan`].
    #[track_caller]
    pub fn exclusive_scan(&mut self, x: Var, op: Op) -> Result<Var> {
        self.record(Call::ExclusiveScan(op), x, self[x].len())
    }

    /// Records [`Communicator::all_gather_vec`].
    #[track_caller]
    pub fn all_gather(&mut self, x: Var) -> Result<Var> {
        let counts = self.comm.all_gather_one(self[x].len())?;
        let len = counts.iter().sum();
        self.record(Call::AllGather { counts }, x, len)
    }

    /// Records [`Communicator::gather_vec`].
    #[track_caller]
    pub fn gather(&mut self, x: Var, root: usize) -> Result<Var> {
        let counts = self.comm.gather_vec(&[self[x].len()], root)?;
        let len = counts.iter().sum();
        self.record(Call::Gather { counts, root }, x, len)
    }

    /// Records [`Communicator::scatter_v`]. Every rank gives the `counts`.
    #[track_caller]
    pub fn scatter(&mut self, x: Var, counts: &[usize], root: usize) -> Result<Var> {
        self.record(Call::Scatter { counts: counts.to_vec(), root }, x, self.own_count(counts))
    }

    /// Records [`Communicator::all_to_all_v`].
    #[track_caller]
    pub fn all_to_all(&mut self, x: Var, send_counts: &[usize], recv_counts: &[usize]) -> Result<Var> {
        let call = Call::AllToAll { sends: send_counts.to_vec(), receives: recv_counts.to_vec() };
        self.record(call, x, recv_counts.iter().sum())
    }

    /// Records a [`Communicator::send_recv`] that receives `len` elements.
    #[track_caller]
    pub fn send_recv(
        &mut self,
        x: Var,
        to: impl Into<Option<usize>>,
        len: usize,
        from: impl Into<Option<usize>>,
    ) -> Result<Var> {
        self.record(Call::SendRecv { to: to.into(), from: from.into() }, x, len)
    }

    /// Records a [`Grid::shift`] that receives `len` elements.
    #[track_caller]
    pub fn shift(&mut self, grid: &'a Grid, axis: usize, offset: isize, x: Var, len: usize) -> Result<Var> {
        self.record(Call::Shift { grid, axis, offset }, x, len)
    }

    /// Records [`Halo::update`] on a copy of `x`.
    #[track_caller]
    pub fn update_halo(&mut self, halo: &'a Halo<T>, x: Var) -> Result<Var> {
        self.record(Call::UpdateHalo(halo), x, self[x].len())
    }

    /// Records [`Reshard::run`].
    #[track_caller]
    pub fn reshard(&mut self, reshard: &'a Reshard<T>, x: Var) -> Result<Var> {
        let len = reshard.plan().target_len();
        self.record(Call::Reshard(reshard), x, len)
    }

    /// The gradients of a `loss` that every rank holds, such as the result of an `all_reduce`. It is collective.
    ///
    /// The loss counts once, however many ranks there are. It must have one element, which is equal on all ranks. Of a
    /// complex loss, the real part counts.
    #[track_caller]
    pub fn backward_replicated(&self, loss: Var) -> Result<Gradients<T>> {
        let value = format!("{:?}", &self[loss]);
        let signature = Signature::same::<T>(0).with_value("the replicated loss", &value);
        self.pairing.check(self.comm, signature, expect_len("loss", self[loss].len(), 1, 1))?;
        self.backward_pass(&[(loss, &[if self.comm.rank() == 0 { T::UNIT_SEED } else { T::zeroed() }])])
    }

    /// The gradients of the objective Σ `seed` · `var` over all `seeds` of all ranks. It is collective, and can be
    /// called again with other seeds.
    ///
    /// A loss that every rank holds and seeds would count once for each. [`Self::backward_replicated`] is for that.
    #[track_caller]
    pub fn backward(&self, seeds: &[(Var, &[T])]) -> Result<Gradients<T>> {
        let valid = seeds.iter().try_for_each(|(var, seed)| expect_len("seed", seed.len(), self[*var].len(), 1));
        self.pairing.check(self.comm, Signature::same::<T>(0).with_form("the backward pass of a tape"), valid)?;
        self.backward_pass(seeds)
    }

    /// Runs the steps' adjoints from last to first. All ranks have checked that their tapes hold the same calls.
    #[track_caller]
    fn backward_pass(&self, seeds: &[(Var, &[T])]) -> Result<Gradients<T>> {
        let mut sums: Vec<Vec<T::Wide>> = self.values.iter().map(|value| bytemuck::zeroed_vec(value.len())).collect();
        seeds.iter().for_each(|(var, seed)| add(&mut sums[var.index], &widened(seed)));
        let mut gradients = vec![Vec::new(); sums.len()];
        for (index, step) in self.steps.iter().enumerate().rev() {
            // Only later steps add to an array's gradient, so it is complete and can be rounded.
            let gradient: Vec<T> = std::mem::take(&mut sums[index]).into_iter().map(T::from_wide).collect();
            let mut pass_on = |input: usize, term: &[T]| add(&mut sums[input], &widened(term));
            match step {
                Step::Input => {}
                // The objective does not use the result. Its derivative may be infinite, and 0 × ∞ would be NaN.
                Step::Local(_) if gradient.iter().all(|&element| element == T::zeroed()) => {}
                Step::Local(rule) => rule(&self.values, &gradient, &mut pass_on),
                Step::Call(call, x) => {
                    let mut d_x = bytemuck::zeroed_vec(self.values[*x].len());
                    call.reverse(self.comm, &self.values[*x], &mut d_x, &mut gradient.clone())?;
                    pass_on(*x, &d_x);
                }
            }
            gradients[index] = gradient;
        }
        Ok(Gradients { tape: self.id, values: gradients })
    }

    fn own_count(&self, counts: &[usize]) -> usize {
        counts.get(self.comm.rank()).copied().unwrap_or_default()
    }

    /// Makes `call` on `x`, and puts its result of `len` elements on the tape.
    #[track_caller]
    fn record(&mut self, call: Call<'a, T>, x: Var, len: usize) -> Result<Var> {
        let mut y = bytemuck::zeroed_vec(len);
        call.forward(self.comm, &self[x], &mut y)?;
        match call {
            Call::SendRecv { to, from } => self.pairing.note_send_recv(self.comm, to, from),
            Call::Shift { grid, .. } => self.pairing.note_collective(grid.communicator()),
            Call::UpdateHalo(halo) => self.pairing.note_exchange(halo.plan().last_exchange()),
            Call::Reshard(reshard) => self.pairing.note_exchange(reshard.plan().last_exchange()),
            _ => self.pairing.note_collective(self.comm),
        }
        Ok(self.push(y, Step::Call(call, x.index)))
    }

    fn push(&mut self, value: Vec<T>, step: Step<'a, T>) -> Var {
        self.values.push(value);
        self.steps.push(step);
        Var { tape: self.id, index: self.steps.len() - 1 }
    }
}

impl<T: Scalar> Call<'_, T> {
    #[track_caller]
    fn forward(&self, comm: &Communicator, x: &[T], y: &mut [T]) -> Result<()> {
        if matches!(self, Self::Broadcast { .. } | Self::UpdateHalo(_)) {
            y.copy_from_slice(x);
        }
        match self {
            Self::Broadcast { root } => comm.broadcast(y, *root),
            Self::AllReduce(op) => comm.all_reduce(x, y, *op),
            Self::Reduce { op, root } => comm.reduce(x, y, *op, *root),
            Self::ReduceScatter { op, counts } => comm.reduce_scatter_v(x, counts, y, *op),
            Self::Scan(op) => comm.scan(x, y, *op),
            Self::ExclusiveScan(op) => comm.exclusive_scan(x, y, *op),
            Self::AllGather { counts } => comm.all_gather_v(x, y, counts),
            Self::Gather { counts, root } => comm.gather_v(x, y, counts, *root),
            Self::Scatter { counts, root } => comm.scatter_v(x, counts, y, *root),
            Self::AllToAll { sends, receives } => comm.all_to_all_v(x, sends, y, receives),
            Self::SendRecv { to, from } => comm.send_recv(x, *to, y, *from),
            Self::Shift { grid, axis, offset } => grid.shift(*axis, *offset, x, y),
            Self::UpdateHalo(halo) => halo.update(y),
            Self::Reshard(reshard) => reshard.run(x, y),
        }
    }

    #[track_caller]
    fn reverse(&self, comm: &Communicator, x: &[T], d_x: &mut [T], d_y: &mut [T]) -> Result<()> {
        match self {
            Self::Broadcast { root } => adjoint::broadcast(comm, d_y, *root).map(|()| add(d_x, d_y)),
            Self::AllReduce(op) => adjoint::all_reduce(comm, x, d_x, d_y, *op),
            Self::Reduce { op, root } => adjoint::reduce(comm, x, d_x, d_y, *op, *root),
            Self::ReduceScatter { op, counts } => adjoint::reduce_scatter_v(comm, x, d_x, counts, d_y, *op),
            Self::Scan(op) => adjoint::scan(comm, x, d_x, d_y, *op),
            Self::ExclusiveScan(op) => adjoint::exclusive_scan(comm, x, d_x, d_y, *op),
            Self::AllGather { counts } => adjoint::all_gather_v(comm, d_x, d_y, counts),
            Self::Gather { counts, root } => adjoint::gather_v(comm, d_x, d_y, counts, *root),
            Self::Scatter { counts, root } => adjoint::scatter_v(comm, d_x, counts, d_y, *root),
            Self::AllToAll { sends, receives } => adjoint::all_to_all_v(comm, d_x, sends, d_y, receives),
            Self::SendRecv { to, from } => adjoint::send_recv(comm, d_x, *to, d_y, *from),
            Self::Shift { grid, axis, offset } => adjoint::shift(grid, *axis, *offset, d_x, d_y),
            Self::UpdateHalo(halo) => adjoint::update_halo(halo, d_y).map(|()| add(d_x, d_y)),
            Self::Reshard(reshard) => adjoint::reshard(reshard, d_x, d_y),
        }
    }
}

/// The value of an array.
impl<T> std::ops::Index<Var> for Tape<'_, T> {
    type Output = [T];

    fn index(&self, var: Var) -> &[T] {
        &self.values[var.index_on(self.id)]
    }
}

impl<T> std::ops::Index<Var> for Gradients<T> {
    type Output = [T];

    fn index(&self, var: Var) -> &[T] {
        &self.values[var.index_on(self.tape)]
    }
}
