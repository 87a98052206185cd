//! Halo updates and resharding, against a cell-by-cell reference.

use allhands::grid::{Corners, Grid, Halo, Reshard, Sharding, Split};
use allhands::{Communicator, Result, adjoint};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::{assert_refused, on_at_least, on_ranks, threads};

const UNTOUCHED: f64 = -1.0;

/// A sharding, and which of its dimensions wrap around.
pub struct Case {
    pub sharding: Sharding,
    wraps: Vec<bool>,
}

pub fn random_shape(random: &mut StdRng, longest: usize) -> Vec<usize> {
    (0..random.random_range(1..=3)).map(|_| random.random_range(0..=longest)).collect()
}

impl Case {
    /// Any split of `shape` over any grid: uneven, with empty shards, copies, and halos wider than the array.
    pub fn random(comm: &Communicator, random: &mut StdRng, shape: &[usize]) -> Result<Self> {
        let periodic: Vec<bool> = (0..random.random_range(1..=3)).map(|_| random.random()).collect();
        let grid = Grid::balanced(comm, &periodic)?;
        let mut axes = vec![Vec::new(); shape.len()];
        for axis in 0..periodic.len() {
            if random.random_bool(0.85) {
                axes[random.random_range(0..shape.len())].push(axis);
            }
        }
        axes.iter_mut().for_each(|axes| axes.shuffle(random));
        let split = |(axes, &len): (&Vec<usize>, &usize)| {
            let split = Split::over(&axes[..]).halo(random.random_range(0..4), random.random_range(0..4));
            let mut sizes = vec![0; axes.iter().map(|&axis| grid.shape()[axis]).product()];
            for _ in 0..len {
                let shard = random.random_range(0..sizes.len());
                sizes[shard] += 1;
            }
            if random.random() { split.sizes(sizes) } else { split }
        };
        let sharding = Sharding::new(&grid, shape, &axes.iter().zip(shape).map(split).collect::<Vec<_>>())?;
        Ok(Self { sharding, wraps: axes.iter().map(|axes| axes.first().is_some_and(|&axis| periodic[axis])).collect() })
    }

    /// A local array whose cells hold their global numbers plus `bias`, if the number of dimensions in which they lie in
    /// the halo is in the range `outside`.
    pub fn field(&self, outside: std::ops::RangeInclusive<usize>, bias: usize) -> Vec<f64> {
        let (sharding, interior) = (&self.sharding, self.sharding.interior());
        let cell = |mut position: usize| {
            let (mut number, mut halo_dimensions) = (0, 0);
            for dimension in (0..interior.len()).rev() {
                let (local, len) = (position % sharding.local_shape()[dimension], sharding.shape()[dimension] as isize);
                position /= sharding.local_shape()[dimension];
                halo_dimensions += usize::from(!interior[dimension].contains(&local));
                let global = (sharding.owned()[dimension].start + local) as isize - interior[dimension].start as isize;
                let global = if self.wraps[dimension] { global.checked_rem_euclid(len)? } else { global };
                number = number * len + Some(global).filter(|global| (0..len).contains(global))?;
            }
            outside.contains(&halo_dimensions).then_some(number as f64 + bias as f64)
        };
        (0..sharding.local_len()).map(|position| cell(position).unwrap_or(UNTOUCHED)).collect()
    }
}

#[test]
fn halos_of_random_shardings_get_their_owners_values_time_after_time() {
    on_ranks(|comm| {
        let random = &mut StdRng::seed_from_u64(comm.size() as u64);
        for _ in 0..60 {
            let shape = random_shape(random, 14);
            let case = Case::random(comm, random, &shape)?;
            for (corners, reach) in [(Corners::Without, 1), (Corners::With, 3)] {
                let mut halo = Halo::new(&case.sharding, corners)?;
                for step in 0..4 {
                    let mut field = case.field(0..=0, step);
                    if (comm.rank() + step) % 3 == 0 {
                        let pending = halo.start(&field);
                        field.fill(f64::NAN);
                        field.copy_from_slice(&case.field(0..=0, step));
                        pending.finish(&mut field)?;
                    } else {
                        halo.update(&mut field)?;
                    }
                    assert_eq!(field, case.field(0..=reach, step), "{corners:?} {:?}", case.sharding);
                }
            }
        }
        Ok(())
    });
}

#[test]
fn resharding_between_random_shardings_moves_every_cell_and_no_halo() {
    on_ranks(|comm| {
        let random = &mut StdRng::seed_from_u64(10 + comm.size() as u64);
        for _ in 0..60 {
            let shape = random_shape(random, 14);
            let (from, to) = (Case::random(comm, random, &shape)?, Case::random(comm, random, &shape)?);
            let mut reshard = Reshard::new(&from.sharding, &to.sharding)?;
            for step in 0..3 {
                let (source, mut target) = (from.field(0..=0, step), vec![UNTOUCHED; to.sharding.local_len()]);
                if step == 1 { reshard.start(&source).finish(&mut target) } else { reshard.run(&source, &mut target) }?;
                assert_eq!(target, to.field(0..=0, step), "{:?} to {:?}", from.sharding, to.sharding);
            }
        }
        Ok(())
    });
}

/// Rows of `width` cells on a ring, with a halo row on each side.
fn ring(comm: &Communicator, width: usize) -> Result<Case> {
    let splits = [Split::over([0]).halo(1, 1), Split::whole()];
    let sharding = Sharding::new(&Grid::balanced(comm, &[true])?, &[2 * comm.size(), width], &splits)?;
    Ok(Case { sharding, wraps: vec![true, false] })
}

#[test]
fn a_rank_that_runs_ahead_never_overwrites_what_its_neighbour_is_reading() {
    on_ranks(|comm| {
        // The wider rows are stored past the caches.
        for (width, steps) in [(5, 3000), (20_000, 300), (300_001, 10u32)] {
            let case = ring(comm, width)?;
            let halo = Halo::new(&case.sharding, Corners::Without)?;
            let mut field = vec![0; case.sharding.local_len()];
            for step in 1..=steps {
                field[width..3 * width].fill(step);
                halo.update(&mut field)?;
                assert!(field.iter().all(|&cell| cell == step));
            }
        }
        Ok(())
    });
}

#[test]
fn an_update_that_is_dropped_still_serves_the_neighbours() {
    on_ranks(|comm| {
        let case = ring(comm, 50)?;
        let mut halo = Halo::new(&case.sharding, Corners::Without)?;
        for step in 0..6 {
            let mut field = case.field(0..=0, step);
            if comm.rank() == 0 && step % 3 < 2 {
                let _unfinished = halo.start(&field);
                continue;
            }
            let mut pending = halo.start(&field);
            while !pending.is_finished() {
                std::thread::yield_now();
            }
            pending.finish(&mut field)?;
            assert_eq!(field, case.field(0..=1, step));
        }
        Ok(())
    });
}

#[test]
fn ranks_that_plan_differently_all_get_an_error() {
    on_at_least(2, |comm| {
        let (case, is_odd) = (ring(comm, 3)?, comm.rank() == 1);
        let sharding = &case.sharding;
        assert_refused(
            Halo::<f64>::new(sharding, if is_odd { Corners::With } else { Corners::Without }),
            "with corners",
        );
        let of_any_type = match is_odd {
            true => Halo::<f32>::new(sharding, Corners::With).map(drop),
            false => Halo::<u32>::new(sharding, Corners::With).map(drop),
        };
        assert_refused(of_any_type, "f32");
        let other = Sharding::new(sharding.grid(), &[5, 3], &[Split::whole(), Split::over([0])])?;
        assert_refused(Halo::<f64>::new(if is_odd { &other } else { sharding }, Corners::With), "of [5, 3] split");
        assert_refused(Reshard::<f64>::new(sharding, &other), "cannot become one of shape [5, 3]");
        let reversed = ring(&comm.split(0, comm.size() - comm.rank())?, 3)?;
        assert_refused(Reshard::<f64>::new(sharding, &reversed.sharding), "over different ranks");
        Ok(())
    });
}

#[test]
fn one_ranks_mistake_fails_it_and_its_neighbours_writes_nothing_and_passes() {
    on_at_least(2, |comm| {
        // Over MPI, the narrow halo rides with its notices and the wide one does not.
        for width in [2, 900] {
            let (case, is_odd) = (ring(comm, width)?, comm.rank() == 1);
            let (halo, mut twin) =
                (Halo::new(&case.sharding, Corners::With)?, Halo::new(&case.sharding, Corners::With)?);
            let one_sided = [Split::over([0]).halo(0, 2), Split::whole()];
            let one_sided = Sharding::new(case.sharding.grid(), case.sharding.shape(), &one_sided)?;
            let one_sided = Halo::new(&one_sided, Corners::With)?;
            let too_short =
                format!("the array has {} elements, but the sharding's local shape has {}", 4 * width - 1, 4 * width);
            for mistake in 0..5 {
                let mut field = case.field(0..=0, mistake);
                let (outcome, words) = match if is_odd { mistake } else { usize::MAX } {
                    0 => (halo.update(&mut field[1..]), &too_short[..]),
                    1 => (twin.update(&mut field), "runs the plan made in"),
                    2 => (adjoint::update_halo(&halo, &mut field), "runs the adjoint of the plan"),
                    3 => (one_sided.update(&mut field), "but rank 1 runs the plan"),
                    4 => (twin.start(&field).finish(&mut field), "runs the plan made in"),
                    _ => {
                        (halo.update(&mut field), if mistake == 0 { &too_short } else { "rank 1 (world rank 1, host" })
                    }
                };
                if comm.rank() <= 2 {
                    assert_refused(outcome, words);
                    assert_eq!(field, case.field(0..=0, mistake));
                } else {
                    assert_eq!((outcome, field), (Ok(()), case.field(0..=1, mistake)));
                }
                for halo in [&halo, &twin] {
                    let mut field = case.field(0..=0, 10 + mistake);
                    halo.update(&mut field)?;
                    assert_eq!(field, case.field(0..=1, 10 + mistake));
                }
            }
        }
        Ok(())
    });
}

#[test]
fn a_neighbour_that_leaves_is_an_error() {
    let outcomes = threads().spawn(2, |comm| {
        let case = ring(&comm, 100)?;
        let halo = Halo::new(&case.sharding, Corners::With)?;
        (0..2 + comm.rank()).try_for_each(|_| halo.update(&mut case.field(0..=0, 0)))
    });
    assert!(matches!(outcomes.unwrap()[..], [Ok(()), Err(allhands::Error::RankLost { rank: 0, .. })]));
}

#[test]
fn a_neighbour_that_stalls_is_named_by_the_timeout() {
    let finished = std::sync::Barrier::new(2);
    let outcomes = threads().timeout(std::time::Duration::from_millis(800)).spawn(2, |comm| {
        let case = ring(&comm, 100).unwrap();
        let halo = Halo::new(&case.sharding, Corners::With).unwrap();
        let errors = (comm.rank() == 0).then(|| [(); 2].map(|()| halo.update(&mut case.field(0..=0, 0)).unwrap_err()));
        finished.wait();
        errors
    });
    let [first, second] = outcomes.unwrap().swap_remove(0).unwrap();
    assert!(matches!(&first, allhands::Error::Timeout { missing, .. } if *missing == [1]), "{first}");
    assert!(matches!(second, allhands::Error::Poisoned { .. }), "{second}");
}

#[test]
fn several_updates_can_be_under_way_and_finish_in_any_order() {
    on_ranks(|comm| {
        let case = ring(comm, 700)?;
        let mut halos = (0..4).map(|_| Halo::new(&case.sharding, Corners::With)).collect::<Result<Vec<_>>>()?;
        for step in [0, 10, 20] {
            let start = halos.iter_mut().zip(step..).map(|(halo, bias)| (bias, halo.start(&case.field(0..=0, bias))));
            let mut pending: Vec<_> = start.collect();
            pending.rotate_left(comm.rank() % 4);
            for (bias, pending) in pending {
                let mut field = case.field(0..=0, bias);
                pending.finish(&mut field)?;
                assert_eq!(field, case.field(0..=1, bias));
            }
        }
        Ok(())
    });
}
