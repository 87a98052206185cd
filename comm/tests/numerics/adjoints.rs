//! Every adjoint against finite differences and the dot-product identity.
//!
//! A rank's *state* is all its buffers, joined. Each call is tested as a function from states to states, which also
//! covers the buffers that it overwrites or ignores.

use allhands::grid::{Corners, Grid, Halo, Reshard};
use allhands::{Communicator, Complex, Op, Result, adjoint, bf16, exact};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::halos::{Case, random_shape};
use crate::{assert_refused, on_at_least, on_ranks};

const OPS: [Op; 5] = [Op::Sum, Op::Average, Op::Product, Op::Min, Op::Max];
/// The step of the finite differences. Every call is linear in each element except where a minimum or maximum moves to
/// another rank, so any step that is too small to cross such a tie is exact.
const STEP: f64 = 1e-5;

/// Checks `reverse`, which gets the first buffer as it was and both gradients, against `forward` on buffers of `lens`.
pub fn check(
    comm: &Communicator,
    name: &str,
    lens: [usize; 2],
    forward: impl Fn(&mut [f64], &mut [f64]) -> Result<()>,
    reverse: impl Fn(&[f64], &mut [f64], &mut [f64]) -> Result<()>,
) -> Result<()> {
    let mut random = StdRng::seed_from_u64(comm.rank() as u64);
    let len = lens[0] + lens[1];
    let [state, seed, direction] =
        [(); 3].map(|()| (0..len).map(|_| random.random_range(-2.0..2.0)).collect::<Vec<_>>());
    let mut gradient = seed.clone();
    let (d_first, d_second) = gradient.split_at_mut(lens[0]);
    reverse(&state[..lens[0]], d_first, d_second)?;

    let derivative = |along: &[f64]| -> Result<Vec<f64>> {
        let [up, down] = [STEP, -STEP].map(|step| {
            let mut moved: Vec<f64> = state.iter().zip(along).map(|(x, v)| x + step * v).collect();
            let (first, second) = moved.split_at_mut(lens[0]);
            forward(first, second).map(|()| moved)
        });
        Ok(up?.iter().zip(down?).map(|(up, down)| (up - down) / (2.0 * STEP)).collect())
    };
    let assert_near = |a: f64, b: f64| assert!((a - b).abs() < 1e-6, "{name} on {} ranks: {a} ≠ {b}", comm.size());
    assert_near(exact::dot(comm, &seed, &derivative(&direction)?)?, exact::dot(comm, &gradient, &direction)?);
    for (rank, their_len) in comm.all_gather_one(len)?.into_iter().enumerate() {
        for index in (0..their_len).step_by(their_len / 16 + 1) {
            let unit: Vec<f64> = (0..len).map(|at| f64::from(rank == comm.rank() && at == index)).collect();
            let difference = exact::dot(comm, &seed, &derivative(&unit)?)?;
            if rank == comm.rank() {
                assert_near(difference, gradient[index]);
            }
        }
    }
    Ok(())
}

/// Checks the call and the adjoint of one `name`, with buffers called `a` and `b`. Only the adjoint gets `[input]`.
macro_rules! check {
    ($comm:ident, $lens:expr, |$a:ident, $b:ident| $name:ident $([$input:ident])? ($($argument:ident),*)) => {
        check(
            $comm,
            stringify!($name($($argument),*)),
            $lens,
            |$a, $b| $comm.$name($($argument),*),
            |_input, $a, $b| {
                $(let $input = _input;)?
                adjoint::$name($comm, $($input,)? $($argument),*)
            },
        )?
    };
}

/// Uneven counts, with a zero among them.
pub fn uneven(comm: &Communicator) -> Vec<usize> {
    (0..comm.size()).map(|rank| (2 * rank + 2) % 3 + rank / 3).collect()
}

#[test]
fn reductions_and_scans() {
    on_ranks(|comm| {
        let (size, root, counts) = (comm.size(), comm.size() / 2, &uneven(comm)[..]);
        for op in OPS {
            check!(comm, [3, 3], |a, b| all_reduce[input](a, b, op));
            check!(comm, [3, 0], |a, _b| all_reduce_in_place[input](a, op));
            check!(comm, [3, 3], |a, b| reduce[input](a, b, op, root));
            check!(comm, [3, 0], |a, _b| reduce_in_place[input](a, op, root));
            check!(comm, [size, 1], |a, b| reduce_scatter[input](a, b, op));
            check!(comm, [2 * size, 0], |a, _b| reduce_scatter_in_place[input](a, op));
            check!(comm, [counts.iter().sum(), counts[comm.rank()]], |a, b| reduce_scatter_v[input](a, counts, b, op));
            check!(comm, [3, 3], |a, b| scan[input](a, b, op));
            check!(comm, [3, 0], |a, _b| scan_in_place[input](a, op));
            check!(comm, [3, 3], |a, b| exclusive_scan[input](a, b, op));
            check!(comm, [3, 0], |a, _b| exclusive_scan_in_place[input](a, op));
            check!(comm, [0, 0], |a, b| all_reduce[input](a, b, op));
        }
        Ok(())
    });
}

#[test]
fn collectives_that_move_data() {
    on_ranks(|comm| {
        let (size, root, counts) = (comm.size(), comm.size() / 2, &uneven(comm)[..]);
        let (own, total) = (counts[comm.rank()], counts.iter().sum());
        check!(comm, [3, 0], |a, _b| broadcast(a, root));
        check!(comm, [2, 2 * size], |a, b| all_gather(a, b));
        check!(comm, [2 * size, 0], |a, _b| all_gather_in_place(a));
        check!(comm, [own, total], |a, b| all_gather_v(a, b, counts));
        check!(comm, [total, 0], |a, _b| all_gather_v_in_place(a, counts));
        check!(comm, [2, 2 * size], |a, b| gather(a, b, root));
        check!(comm, [own, total], |a, b| gather_v(a, b, counts, root));
        check!(comm, [2 * size, 2], |a, b| scatter(a, b, root));
        check!(comm, [total, own], |a, b| scatter_v(a, counts, b, root));
        check!(comm, [size, size], |a, b| all_to_all(a, b));
        check!(comm, [2 * size, 0], |a, _b| all_to_all_in_place(a));
        let receives = &vec![own; size][..];
        check!(comm, [total, own * size], |a, b| all_to_all_v(a, counts, b, receives));
        Ok(())
    });
}

#[test]
fn messages_and_shifts() {
    on_ranks(|comm| {
        let (rank, size) = (comm.rank(), comm.size());
        let (to, from) = ((rank + 1 < size).then_some(rank + 1), rank.checked_sub(1));
        check!(comm, [rank + 2, rank + 1], |a, b| send_recv(a, to, b, from));
        let relay = |a: &mut [f64], b: &mut [f64]| {
            from.map_or(Ok(()), |from| comm.recv(b, from, 7))?;
            to.map_or(Ok(()), |to| comm.send(a, to, 7))
        };
        check(comm, "send and recv", [rank + 2, rank + 1], relay, |_, a, b| {
            to.map_or(Ok(()), |to| adjoint::send(comm, a, to, 7))?;
            from.map_or(Ok(()), |from| adjoint::recv(comm, b, from, 7))
        })?;
        for (periodic, offset) in [(true, 1), (true, -2), (false, 2), (false, 0)] {
            let grid = Grid::balanced(comm, &[periodic])?;
            let lens = [rank, grid.neighbour(0, -offset).unwrap_or(2)];
            check(
                comm,
                "shift",
                lens,
                |a, b| grid.shift(0, offset, a, b),
                |_, a, b| adjoint::shift(&grid, 0, offset, a, b),
            )?;
        }
        Ok(())
    });
}

#[test]
fn halos_and_reshards_of_random_shardings() {
    on_ranks(|comm| {
        let random = &mut StdRng::seed_from_u64(20 + comm.size() as u64);
        for corners in [Corners::With, Corners::Without].repeat(8) {
            let shape = random_shape(random, 7);
            let (from, to) =
                (Case::random(comm, random, &shape)?.sharding, Case::random(comm, random, &shape)?.sharding);
            let (halo, reshard) = (Halo::new(&from, corners)?, Reshard::new(&from, &to)?);
            let lens = [from.local_len(), to.local_len()];
            check(comm, "halo", [lens[0], 0], |a, _| halo.update(a), |_, a, _| adjoint::update_halo(&halo, a))?;
            check(comm, "reshard", lens, |a, b| reshard.run(a, b), |_, a, b| adjoint::reshard(&reshard, a, b))?;
        }
        Ok(())
    });
}

#[test]
fn ties_go_to_the_lowest_rank_and_products_with_zeros_are_right() {
    on_at_least(3, |comm| {
        let (rank, ranks) = (comm.rank(), comm.size() as f64);
        let pull = |input: &[f64], op| {
            let mut gradient = vec![1.0; input.len()];
            adjoint::all_reduce_in_place(comm, input, &mut gradient, op).map(|()| gradient)
        };
        let only = |winner: usize, gradient: f64| if rank == winner { gradient } else { 0.0 };
        let contested = [5.0, f64::from(rank > 0), if rank > 1 { f64::NAN } else { 0.0 }];
        assert_eq!(pull(&contested, Op::Max)?, [0, 1, 2].map(|winner| only(winner, ranks)));
        assert_eq!(pull(&contested, Op::Min)?, [0, 0, 2].map(|winner| only(winner, ranks)));
        let zeros = [if rank == 1 { 0.0 } else { 2.0 }, if rank < 2 { 0.0 } else { 2.0 }];
        assert_eq!(pull(&zeros, Op::Product)?, [only(1, ranks * 2f64.powf(ranks - 1.0)), 0.0]);
        // No result of an exclusive scan depends on the last rank's input.
        let (is_last, mut gradient) = (rank + 1 == comm.size(), [f64::from(rank > 0)]);
        adjoint::exclusive_scan_in_place(comm, &[if is_last { f64::NAN } else { 1.0 }], &mut gradient, Op::Product)?;
        assert_eq!(gradient, [ranks - 1.0 - rank as f64]);
        Ok(())
    });
}

#[test]
fn complex_products_conjugate_and_half_floats_average() {
    on_ranks(|comm| {
        let mut gradient = [Complex::new(f64::from(comm.rank() == 0), 0.0)];
        adjoint::all_reduce_in_place(comm, &[Complex::i()], &mut gradient, Op::Product)?;
        assert_eq!(gradient, [Complex::new(0.0, -1.0).powu(comm.size() as u32 - 1)]);
        let mut gradient = [bf16::ONE];
        adjoint::all_reduce_in_place(comm, &[], &mut gradient, Op::Average)?;
        assert_eq!(gradient, [bf16::ONE]);
        Ok(())
    });
}

#[test]
fn mismatched_adjoints_fail_on_all_ranks_and_change_no_gradient() {
    on_at_least(2, |comm| {
        let (odd, size) = (usize::from(comm.rank() == 1), comm.size());
        let (mut d_send, mut d_recv, input) = ([1.0; 2], vec![2.0; 2 * size], [3.0; 2]);
        let d_send = &mut d_send;
        assert_refused(
            adjoint::all_reduce(comm, &input, d_send, &mut d_recv[..2], [Op::Sum, Op::Average][odd]),
            "average",
        );
        assert_refused(adjoint::all_reduce(comm, &input[odd..], d_send, &mut d_recv[..2], Op::Max), "`input` has 1");
        assert_refused(adjoint::all_reduce(comm, &input, d_send, &mut d_recv[odd..2], Op::Sum), "`d_recv` has 1");
        assert_refused(adjoint::all_reduce_in_place(comm, &[], &mut d_send[odd..], Op::Sum), "1 × f64");
        assert_refused(adjoint::all_reduce_in_place(comm, &input, d_send, Op::BitOr), "bit_or is not defined for f64");
        assert_refused(adjoint::reduce_in_place(comm, &[], d_send, Op::Sum, odd), "root 1");
        assert_refused(adjoint::broadcast(comm, d_send, size), "the last rank is");
        assert_refused(adjoint::all_gather_v(comm, d_send, &mut d_recv, &vec![2 + odd; size]), "3");
        assert_refused(adjoint::all_gather_v_in_place(comm, &mut d_recv, &[2]), "1 counts");
        assert_refused(adjoint::all_gather_in_place(comm, &mut d_recv[1..]), "cannot share evenly");
        assert_refused(adjoint::reduce_scatter_in_place(comm, &[], &mut d_recv[1..], Op::Sum), "cannot share evenly");
        let mixed = match odd {
            0 => comm.all_reduce_in_place(d_send, Op::Sum),
            _ => adjoint::all_reduce_in_place(comm, &[], d_send, Op::Sum),
        };
        assert_refused(mixed, "its adjoint");
        assert_eq!((*d_send, d_recv), ([1.0; 2], vec![2.0; 2 * size]));
        Ok(())
    });
}

#[test]
fn a_gradient_that_meets_forward_data_is_an_error_on_both_ranks() {
    let outcomes = crate::threads().spawn(2, |comm| {
        let (peer, mut first, mut second) = (1 - comm.rank(), [1.0_f64; 3], [2.0; 3]);
        let result = match comm.rank() {
            0 => allhands::adjoint::send_recv(&comm, &mut first, peer, &mut second, peer),
            _ => comm.send_recv(&first, peer, &mut second, peer),
        };
        (result.unwrap_err(), first, second)
    });
    for (error, first, second) in outcomes.unwrap() {
        assert!(matches!(error, allhands::Error::Mismatch { .. }), "{error}");
        assert_eq!((first, second), ([1.0; 3], [2.0; 3]));
    }
}
