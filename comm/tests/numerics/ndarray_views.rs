//! ndarray's views give what slices give, whatever their strides.

use allhands::adjoint;
use allhands::grid::{Corners, Grid, Halo, Reshard, Sharding, Split};
use ndarray::{Array2, ArrayD, Axis, Slice, s};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::halos::{Case, random_shape};
use crate::{assert_refused, on_ranks};

/// An array of `values` whose dimensions lie in memory in any order, backwards or with gaps.
fn scrambled(random: &mut StdRng, shape: &[usize], values: &[f64]) -> ArrayD<f64> {
    let mut order: Vec<usize> = (0..shape.len()).collect();
    order.shuffle(random);
    let steps: Vec<isize> = shape.iter().map(|_| [1, 1, -1, 2, -3][random.random_range(0..5)]).collect();
    let mut stored = vec![0; shape.len()];
    (0..shape.len())
        .for_each(|dimension| stored[order[dimension]] = shape[dimension] * steps[dimension].unsigned_abs());
    let mut array = ArrayD::from_elem(stored, f64::NAN).permuted_axes(order);
    (0..shape.len())
        .for_each(|dimension| array.slice_axis_inplace(Axis(dimension), Slice::new(0, None, steps[dimension])));
    array.iter_mut().zip(values).for_each(|(cell, value)| *cell = *value);
    array
}

#[test]
fn halos_reshards_and_their_adjoints_work_on_any_strides() {
    on_ranks(|comm| {
        let (common, own) = (&mut StdRng::seed_from_u64(5), &mut StdRng::seed_from_u64(comm.rank() as u64));
        for _ in 0..25 {
            let shape = random_shape(common, 9);
            let (from, to) = (Case::random(comm, common, &shape)?, Case::random(comm, common, &shape)?);
            let (mut halo, reshard) =
                (Halo::new(&from.sharding, Corners::With)?, Reshard::new(&from.sharding, &to.sharding)?);
            for step in 0..5 {
                let (mut source, mut target) = (from.field(0..=0, step), to.field(0..=1, 7));
                let mut source_view = scrambled(own, from.sharding.local_shape(), &source);
                let mut target_view = scrambled(own, to.sharding.local_shape(), &target);
                match step {
                    0 => halo.update(&mut source).and(halo.update(&mut source_view.view_mut())),
                    1 => halo.update(&mut source).and(halo.start(&source_view).finish(&mut *source_view)),
                    2 => adjoint::update_halo(&halo, &mut source).and(adjoint::update_halo(&halo, &mut source_view)),
                    3 => reshard.run(&source, &mut target).and(reshard.run(&source_view.view(), &mut target_view)),
                    _ => adjoint::reshard(&reshard, &mut source, &mut target).and(adjoint::reshard(
                        &reshard,
                        &mut source_view,
                        &mut target_view,
                    )),
                }?;
                assert!(source_view.iter().eq(&source) && target_view.iter().eq(&target), "step {step}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_shift_takes_a_column_to_a_reversed_row() {
    on_ranks(|comm| {
        let grid = Grid::balanced(comm, &[false])?;
        let table = Array2::from_shape_fn((3, 2), |(row, column)| 100 * comm.rank() + 10 * row + column);
        let mut recv = Array2::zeros((2, 3));
        grid.shift(0, 1, &table.column(1), &mut recv.slice_mut(s![1, ..;-1]))?;
        let expected = comm.rank().checked_sub(1).map_or([0; 3], |from| [21, 11, 1].map(|cell| 100 * from + cell));
        assert_eq!(recv, ndarray::arr2(&[[0; 3], expected]));
        Ok(())
    });
}

#[test]
fn a_view_of_the_right_length_and_the_wrong_shape_is_refused() {
    on_ranks(|comm| {
        let splits = [Split::over([0]).halo(1, 1), Split::whole()];
        let halo = Halo::<u8>::new(
            &Sharding::new(&Grid::balanced(comm, &[true])?, &[comm.size(), 4], &splits)?,
            Corners::With,
        )?;
        assert_refused(
            halo.update(&mut Array2::zeros((4, 3))),
            "length 4 in dimension 0, but the sharding's local shape has 3",
        );
        assert_refused(halo.update(&mut ndarray::Array1::zeros(12)), "has 1 dimensions");
        Ok(())
    });
}

#[test]
fn a_reference_to_an_array_is_an_array_as_one_to_a_buffer_is_a_buffer() {
    on_ranks(|comm| {
        let (send, mut recv): (&[usize], &mut [usize]) = (&[comm.rank()], &mut [usize::MAX]);
        Grid::balanced(comm, &[true])?.shift(0, -1, &send, &mut recv)?;
        assert_eq!(recv, [(comm.rank() + 1) % comm.size()]);
        Ok(())
    });
}
