//! Gradients of half floats, on values that overflow or lose terms unless the arithmetic is in `f32`.

use allhands::adjoint::{self, Tape};
use allhands::grid::{Corners, Grid, Halo, Reshard, Sharding, Split};
use allhands::{Op, bf16, f16};
use ndarray::{Array1, s};

use crate::{on_at_least, on_ranks};

fn half(value: usize) -> f16 {
    f16::from_f32(value as f32)
}

#[test]
fn an_average_is_divided_before_it_is_rounded() {
    on_ranks(|comm| {
        let mut gradient = [half(40_000)];
        adjoint::all_reduce_in_place(comm, &[], &mut gradient, Op::Average)?;
        assert_eq!(gradient, [half(40_000)]);
        Ok(())
    });
}

#[test]
fn a_product_may_overflow_on_the_way() {
    on_at_least(3, |comm| {
        let (rank, last) = (comm.rank(), comm.size() - 1);
        let input = if rank == last { 0 } else { [300, 300].get(rank).copied().unwrap_or(1) };
        let mut gradient = [f16::from_f32(if rank == 0 { 0.5 } else { 0.0 })];
        adjoint::all_reduce_in_place(comm, &[half(input)], &mut gradient, Op::Product)?;
        assert_eq!(gradient, [half(if rank == last { 44_992 } else { 0 })]);
        Ok(())
    });
}

#[test]
fn a_scan_keeps_small_terms() {
    on_ranks(|comm| {
        let later = comm.size() - 1 - comm.rank();
        let mut gradient = [if later == 0 { bf16::from_f32(256.0) } else { bf16::ONE }];
        adjoint::scan_in_place(comm, &[], &mut gradient, Op::Sum)?;
        assert_eq!(gradient, [bf16::from_f32(256.0 + later as f32)]);
        Ok(())
    });
}

#[test]
fn a_sum_joins_the_earlier_gradient_before_it_is_rounded() {
    on_at_least(2, |comm| {
        let (size, big) = (comm.size(), half(40_000));
        let seeds = |len| vec![if comm.rank() < 2 { big } else { f16::ZERO }; len];
        let mut d_send = [[-big]; 3];
        adjoint::all_reduce(comm, &[], &mut d_send[0], &mut seeds(1), Op::Sum)?;
        adjoint::all_gather(comm, &mut d_send[1], &mut seeds(size))?;
        adjoint::all_gather_v(comm, &mut d_send[2], &mut seeds(size), &vec![1; size])?;
        assert_eq!(d_send, [[big]; 3]);
        Ok(())
    });
}

#[test]
fn a_cell_keeps_the_small_terms_of_its_copies() {
    on_ranks(|comm| {
        let (size, grid) = (comm.size(), Grid::balanced(comm, &[true])?);
        let ring = Sharding::new(&grid, &[2 * size], &[Split::over([0]).halo(8, 8)])?;
        let halo = Halo::new(&ring, Corners::With)?;
        let field = |own: [usize; 2], halo| [&[half(halo); 8][..], &own.map(half), &[half(halo); 8]].concat();
        let mut gradient = field([2048, 3000], 1);
        adjoint::update_halo(&halo, &mut gradient)?;
        assert_eq!(gradient, field([2056, 3008], 0));

        let mut memory = Array1::from_elem(36, f16::ZERO);
        let mut backwards = memory.slice_mut(s![..;-2]);
        backwards.assign(&Array1::from(field([2048, 3000], 1)));
        adjoint::update_halo(&halo, &mut backwards)?;
        assert_eq!(backwards.to_vec(), gradient);

        let copies = Reshard::new(&ring, &Sharding::new(&grid, &[2 * size], &[Split::whole()])?)?;
        adjoint::reshard(&copies, &mut gradient, &mut vec![f16::ONE; 2 * size])?;
        assert_eq!(gradient, field([2056 + size, 3008 + size], 0));
        Ok(())
    });
}

#[test]
fn a_tape_keeps_the_small_terms_of_many_uses() {
    on_ranks(|comm| {
        let mut tape = Tape::new(comm);
        let x = tape.input(vec![bf16::ONE]);
        let mut copy = || tape.local([x], |[x]| x.to_vec(), |_, d_copy, [d_x]| d_x.copy_from_slice(d_copy));
        let seeds: Vec<_> = (0..300).map(|_| (copy(), &[bf16::ONE][..])).collect();
        assert_eq!(tape.backward(&seeds)?[x], [bf16::from_f32(300.0)]);
        Ok(())
    });
}
