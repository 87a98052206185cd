//! Grids and shardings.

use allhands::grid::{Grid, Sharding, Split};

use crate::{assert_refused, on_at_least, on_ranks, threads};

#[test]
fn free_axes_are_as_even_as_can_be() {
    let shapes = threads().spawn(12, |comm| {
        let wishes: [&[usize]; 5] = [&[0], &[0, 0], &[0, 0, 0], &[0, 3, 0], &[0, 0, 0, 0]];
        wishes.map(|wish| Grid::new(&comm, wish, &vec![false; wish.len()]).unwrap().shape().to_vec())
    });
    assert_eq!(shapes.unwrap()[11], [&[12][..], &[4, 3], &[3, 2, 2], &[2, 3, 2], &[3, 2, 2, 1]]);
}

#[test]
fn coordinates_neighbours_and_communicators_along_axes_follow_row_major_order() {
    threads()
        .spawn(12, |comm| {
            let grid = Grid::new(&comm, &[2, 3, 2], &[false, true, false]).unwrap();
            let (x, y, z) = (comm.rank() / 6, comm.rank() / 2 % 3, comm.rank() % 2);
            let at = |x: usize, y: usize, z: usize| 6 * x + 2 * y + z;
            assert_eq!(grid.coordinates(), [x, y, z]);
            assert_eq!((grid.coordinates_of(9), grid.coordinates_of(12)), (Some(vec![1, 1, 1]), None));
            assert_eq!([&[1, 2, 0][..], &[0, 3, 0], &[0]].map(|there| grid.rank_at(there)), [Some(10), None, None]);
            assert_eq!(grid.neighbour(0, 1), (x == 0).then(|| at(1, y, z)));
            assert_eq!(grid.neighbour(2, -1), (z == 1).then(|| at(x, y, 0)));
            assert_eq!(grid.neighbour(1, -4), Some(at(x, (y + 2) % 3, z)));
            assert_eq!(grid.neighbour(0, isize::MAX), None);
            let members = |axes: &[usize]| grid.along(axes).unwrap().all_gather_one(comm.rank()).unwrap();
            assert_eq!(members(&[]), [comm.rank()]);
            assert_eq!(members(&[1]), [0, 1, 2].map(|y| at(x, y, z)));
            assert_eq!(members(&[2, 0]), [at(0, y, 0), at(1, y, 0), at(0, y, 1), at(1, y, 1)]);
        })
        .unwrap();
}

#[test]
fn shifts_move_uneven_arrays_and_leave_open_ends_alone() {
    on_ranks(|comm| {
        for (periodic, offset) in [true, false].into_iter().flat_map(|periodic| [0, 1, -2, 7].map(|by| (periodic, by)))
        {
            let grid = Grid::balanced(comm, &[periodic])?;
            let (size, source) = (comm.size() as isize, comm.rank() as isize - offset);
            let source = (periodic || (0..size).contains(&source)).then_some(source.rem_euclid(size) as usize);
            let mut recv = vec![99; source.unwrap_or(2)];
            grid.shift(0, offset, &vec![comm.rank(); comm.rank()], &mut recv)?;
            assert_eq!(recv, source.map_or(vec![99; 2], |source| vec![source; source]));
        }
        Ok(())
    });
}

#[test]
fn shards_tile_the_array_with_the_longer_ones_first() {
    threads()
        .spawn(4, |comm| {
            let grid = Grid::balanced(&comm, &[false, false]).unwrap();
            let sharding = Sharding::new(&grid, &[6, 2], &[Split::over([1, 0]).halo(2, 1), Split::whole()]).unwrap();
            let owned = [0..2, 4..5, 2..4, 5..6];
            let own = owned[comm.rank()].clone();
            assert_eq!(sharding.owned(), [own.clone(), 0..2]);
            assert_eq!((sharding.owned_by(1), sharding.owned_by(4)), (Some(vec![4..5, 0..2]), None));
            assert_eq!((sharding.local_shape(), sharding.local_len()), (&[own.len() + 3, 2][..], 2 * own.len() + 6));
            assert_eq!(sharding.interior(), [2..2 + own.len(), 0..2]);
            assert_eq!(sharding.cells().nth(1), Some((vec![own.start, 1], 5)));
        })
        .unwrap();
}

#[test]
fn ranks_that_describe_grids_or_arrays_differently_all_get_an_error() {
    on_at_least(2, |comm| {
        let (odd, size) = (usize::from(comm.rank() == 1), comm.size());
        assert_refused(Grid::new(comm, &[[size, 1], [1, size]][odd], &[false; 2]), "as the shape of the grid");
        assert_refused(Grid::balanced(comm, &[odd == 1]), "[true] as the periodic axes");
        assert_refused(Grid::new(comm, &[size + 1, 0], &[false; 2]), "ranks cannot fill a grid");
        assert_refused(Grid::new(comm, &[usize::MAX, 2], &[false; 2]), "ranks cannot fill a grid");
        assert_refused(Grid::new(comm, &[0, 0], &[false]), "`periodic` has 1 elements, but 2");
        let grid = Grid::new(comm, &[size, 1], &[true; 2])?;
        assert_refused(grid.along(&[odd]), "[1] as the axes");
        assert_refused(grid.along(&[2]), "there is no axis 2");
        assert_refused(grid.shift(0, 1 + odd as isize, &[1], &mut [0]), "+2 along axis 0 as the shift");
        assert_refused(grid.shift(5, 1, &[1], &mut [0]), "there is no axis 5");
        assert_refused(grid.shift(0, 1, &[1], &mut [0, 0]), "sends 1 × i32");

        let sharding = |len, split| Sharding::new(&grid, &[len], &[split]);
        assert_refused(sharding(8 + odd, Split::over([0])), "[9] as the shape of the array");
        assert_refused(sharding(8, Split::over([0]).halo(1, 1 + odd)), "[over([0]).halo(1, 2)] as the splits");
        assert_refused(sharding(8, Split::over([0, 0])), "axis 0 of the grid is named twice");
        assert_refused(sharding(8, Split::over([0]).sizes([8])), "but 1 sizes");
        assert_refused(sharding(8, Split::over([0]).sizes(vec![usize::MAX; size])), "its sizes add up to");
        assert_refused(sharding(8, Split::whole().halo(usize::MAX, 1)), "with its halo is longer than");
        assert_refused(Sharding::new(&grid, &[1 << 40; 2], &[Split::whole(), Split::whole()]), "too large to address");
        assert_refused(Sharding::new(&grid, &[8, 8], &[Split::whole()]), "`splits` has 1 elements, but 2");
        sharding(8, Split::over([0])).map(drop)
    });
}
