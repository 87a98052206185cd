//! The tape, on a program that makes every call.

use allhands::adjoint::{Tape, Var};
use allhands::grid::{Corners, Grid, Halo, Reshard, Sharding, Split};
use allhands::{Op, Result};

use crate::adjoints::{check, uneven};
use crate::{assert_refused, on_at_least, on_ranks};

/// An array of `len` that depends on all of `x` and `y`, and not linearly.
fn blend(tape: &mut Tape<'_, f64>, x: Var, y: Var, len: usize) -> Var {
    let angle = move |inputs: [&[f64]; 2], at: usize| {
        let weighted = inputs.concat().into_iter().enumerate().map(|(index, value)| value / (2 + at + index) as f64);
        weighted.sum::<f64>() + at as f64
    };
    let reverse = move |inputs: [&[f64]; 2], seed: &[f64], [d_x, d_y]: [&mut [f64]; 2]| {
        for (index, gradient) in d_x.iter_mut().chain(d_y).enumerate() {
            *gradient = (0..len).map(|at| seed[at] * angle(inputs, at).cos() / (2 + at + index) as f64).sum();
        }
    };
    tape.local([x, y], |inputs| (0..len).map(|at| angle(inputs, at).sin()).collect(), reverse)
}

#[test]
fn gradients_through_every_call_match_finite_differences() {
    on_ranks(|comm| {
        let (rank, size, counts) = (comm.rank(), comm.size(), &uneven(comm)[..]);
        let grid = Grid::balanced(comm, &[true])?;
        let rows = Sharding::new(&grid, &[3, 4], &[Split::over([0]).halo(1, 0), Split::whole()])?;
        let columns = Sharding::new(&grid, &[3, 4], &[Split::whole(), Split::over([0])])?;
        let (halo, reshard) = (Halo::new(&rows, Corners::With)?, Reshard::new(&rows, &columns)?);
        let (own, total, cells) = (counts[rank], counts.iter().sum(), rows.local_len());
        let record = |input: &[f64]| -> Result<(Tape<'_, f64>, Var, Var)> {
            let mut tape = Tape::new(comm);
            let x = tape.input(input.to_vec());
            let mut sum = blend(&mut tape, x, x, 2);
            for (call, len) in
                [2, 2, 2, total, 2, 2, own, own, total, total, 2, 2, cells, cells].into_iter().enumerate()
            {
                let operand = blend(&mut tape, x, sum, len);
                let result = match call {
                    0 => tape.broadcast(operand, size - 1),
                    1 => tape.all_reduce(operand, Op::Product),
                    2 => tape.reduce(operand, Op::Max, size / 2),
                    3 => tape.reduce_scatter(operand, counts, Op::Average),
                    4 => tape.scan(operand, Op::Min),
                    5 => tape.exclusive_scan(operand, Op::Sum),
                    6 => tape.all_gather(operand),
                    7 => tape.gather(operand, 0),
                    8 => tape.scatter(operand, counts, size - 1),
                    9 => tape.all_to_all(operand, counts, &vec![own; size]),
                    10 => tape.send_recv(operand, (rank + 1 < size).then_some(rank + 1), 2, rank.checked_sub(1)),
                    11 => tape.shift(&grid, 0, -1, operand, 2),
                    12 => tape.update_halo(&halo, operand),
                    _ => tape.reshard(&reshard, operand),
                }?;
                // Adding keeps the early calls from fading out of the gradient.
                let term = blend(&mut tape, result, operand, 2);
                let add = |[a, b]: [&[f64]; 2]| vec![a[0] + b[0], a[1] + b[1]];
                sum = tape
                    .local([sum, term], add, |_, seed, both| both.into_iter().for_each(|d| d.copy_from_slice(seed)));
            }
            Ok((tape, x, sum))
        };
        let forward = |input: &mut [f64], output: &mut [f64]| {
            record(input).map(|(tape, _, sum)| output.copy_from_slice(&tape[sum]))
        };
        check(comm, "the tape", [3, 2], forward, |input, d_input, d_output| {
            let (tape, x, sum) = record(input)?;
            let gradients = tape.backward(&[(sum, d_output), (x, d_input)])?;
            assert_eq!(gradients[sum], *d_output);
            d_input.copy_from_slice(&gradients[x]);
            d_output.fill(0.0);
            Ok(())
        })
    });
}

#[test]
fn a_refused_call_is_not_recorded_and_a_bad_seed_fails_all_ranks() {
    on_at_least(2, |comm| {
        let (odd, mut tape) = (usize::from(comm.rank() == 1), Tape::new(comm));
        let x = tape.input(vec![1.0, 2.0]);
        assert_refused(tape.broadcast(x, odd), "root 1");
        let sum = tape.all_reduce(x, Op::Sum)?;
        assert_refused(tape.backward(&[(sum, &[1.0; 2][odd..])]), "`seed` has 1 elements, but 2");
        assert_eq!(tape.backward(&[(sum, &[1.0; 2])])?[x], [comm.size() as f64; 2]);
        Ok(())
    });
}

fn square(tape: &mut Tape<'_, f64>, x: Var) -> Var {
    tape.local([x], |[x]| vec![x[0] * x[0]], |[x], d_y, [d_x]| d_x[0] = 2.0 * x[0] * d_y[0])
}

fn square_root(tape: &mut Tape<'_, f64>, x: Var) -> Var {
    tape.local([x], |[x]| vec![x[0].sqrt()], |[x], d_y, [d_x]| d_x[0] = d_y[0] / (2.0 * x[0].sqrt()))
}

#[test]
fn an_output_that_the_loss_does_not_use_leaves_the_gradients_alone() {
    on_ranks(|comm| {
        let mut tape = Tape::new(comm);
        let x = tape.input(vec![0.0]);
        let squared = square(&mut tape, x);
        let total = tape.all_reduce(squared, Op::Sum)?;
        let norm = square_root(&mut tape, total);
        tape.all_gather(norm)?;
        let overflowed = tape.local([x], |[x]| vec![(x[0] + 1e3).exp()], |_, _, _| panic!("it is not used"));
        tape.all_reduce(overflowed, Op::Product)?;
        tape.scan(overflowed, Op::Product)?;
        let loss = tape.all_reduce(x, Op::Sum)?;
        assert_eq!(tape.backward_replicated(loss)?[x], [1.0]);
        // Where the loss does use it, the missing derivative is not hidden.
        assert!(tape.backward_replicated(norm)?[x][0].is_nan());
        Ok(())
    });
}

#[test]
fn a_replicated_loss_counts_once_and_must_be_one_equal_number() {
    on_ranks(|comm| {
        let mut tape = Tape::new(comm);
        let x = tape.input(vec![if comm.rank() == 0 { 3.0 } else { 0.0 }]);
        let sum = tape.all_reduce(x, Op::Sum)?;
        let (loss, pair) = (square(&mut tape, sum), tape.input(vec![1.0; 2]));
        assert_refused(tape.backward_replicated(pair), "`loss` has 2 elements, but 1");
        if comm.size() > 1 {
            assert_refused(tape.backward_replicated(x), "[3.0] as the replicated loss");
            let mixed = if comm.rank() == 0 { tape.backward_replicated(loss) } else { tape.backward(&[]) };
            assert_refused(mixed, "the backward pass of a tape");
        }
        assert_eq!(tape.backward_replicated(loss)?[x], [6.0]);
        Ok(())
    });
}

#[test]
fn tapes_that_hold_different_calls_of_one_shape_fail_on_all_ranks() {
    on_at_least(2, |comm| {
        let (rank, grid) = (comm.rank(), Grid::balanced(comm, &[true])?);
        let ring = Sharding::new(&grid, &[comm.size()], &[Split::over([0]).halo(1, 1)])?;
        let whole = Sharding::new(&grid, &[comm.size()], &[Split::whole()])?;
        let (halo, reshard) = (Halo::new(&ring, Corners::With)?, Reshard::new(&ring, &whole)?);
        for call in 0..5 {
            let mut tapes = [Tape::new(comm), Tape::new(comm)];
            for tape in &mut tapes {
                let x = tape.input(vec![1.0; 3]);
                match call {
                    0 => tape.all_reduce(x, Op::Sum),
                    1 => tape.send_recv(x, (rank == 0).then_some(1), 3, (rank == 1).then_some(0)),
                    2 => tape.shift(&grid, 0, 1, x, 3),
                    3 => tape.update_halo(&halo, x),
                    _ => tape.reshard(&reshard, x),
                }?;
            }
            let error = assert_refused(tapes[usize::from(rank == 1)].backward(&[]), "the tapes differ: that of rank 0");
            assert!(error.to_string().contains(&format!("holds a call at {}:", file!())), "{error}");
            let empty = Tape::new(comm);
            assert_refused(if rank == 0 { &empty } else { &tapes[0] }.backward(&[]), "that of rank 0 does not");
            tapes.iter().try_for_each(|tape| tape.backward(&[]).map(drop))?;
        }
        Ok(())
    });
}

#[test]
fn tapes_agree_among_other_messages_and_after_mismatched_plans() {
    on_at_least(2, |comm| {
        let (rank, grid) = (comm.rank(), Grid::balanced(comm, &[true])?);
        let (next, previous) = (grid.neighbour(0, 1).unwrap(), grid.neighbour(0, -1).unwrap());
        let ring = Sharding::new(&grid, &[comm.size()], &[Split::over([0]).halo(1, 1)])?;
        let halos = [Halo::new(&ring, Corners::With)?, Halo::new(&ring, Corners::With)?];
        assert!(halos[usize::from(rank == 0)].update(&mut [0.0; 3]).is_err() || rank > 0);

        let mut tape = Tape::new(comm);
        let x = tape.input(vec![1.0; 3]);
        let overtaken = comm.start_send(vec![0u8], next, 7);
        let moved = tape.send_recv(x, next, 3, previous)?;
        comm.send_recv(&[0u8], next, &mut [0], previous)?;
        comm.recv(&mut [0u8], previous, 7)?;
        overtaken.wait()?;
        let filled = tape.update_halo(&halos[0], moved)?;
        assert_eq!(tape.backward(&[(filled, &[1.0; 3])])?[x], [0.0, 3.0, 0.0]);
        Ok(())
    });
}
