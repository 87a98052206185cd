//! Halo updates that a rank starts and never finishes.

use std::time::Duration;

use allhands::Communicator;
use allhands::grid::{Corners, Grid, Halo, Sharding, Split};

/// Longer than the drop of a communicator waits for a peer.
const LATE: Duration = Duration::from_millis(1500);

/// A ring, and a halo of `width` on both sides of as many cells.
fn ring(comm: &Communicator, width: usize) -> (Grid, Halo<usize>) {
    let grid = Grid::balanced(comm, &[true]).unwrap();
    let sharding = Sharding::new(&grid, &[width * comm.size()], &[Split::over([0]).halo(width, width)]).unwrap();
    (grid, Halo::new(&sharding, Corners::With).unwrap())
}

/// Rank 0 drops its update. The others get its cells, whether they are late or first wait for it in another call.
pub fn late_peers_get_a_dropped_update(comm: Communicator, _: &str) {
    let (rank, size) = (comm.rank(), comm.size());
    // Short cells ride with their notice, and long ones wait for the peer's.
    for (width, meets_first) in [(1, true), (1, false), (100_000, false)] {
        let (grid, mut halo) = ring(&comm, width);
        let mut field = vec![rank; 3 * width];
        if rank == 0 {
            drop(halo.start(&field));
            drop(halo);
            if meets_first {
                comm.barrier().unwrap();
            }
            drop(grid);
            continue;
        }
        if meets_first {
            comm.barrier().unwrap();
        } else {
            std::thread::sleep(LATE);
        }
        halo.update(&mut field).unwrap();
        assert!(field == [rank - 1, rank, (rank + 1) % size].map(|owner| vec![owner; width]).concat());
    }
}

/// Rank 0 drops an update that the others never make.
#[cfg(feature = "mpi")]
pub fn nobody_meets_a_dropped_update(comm: Communicator, _: &str) {
    let (_grid, mut halo) = ring(&comm, 1);
    if comm.rank() == 0 {
        drop(halo.start(&[0; 3]));
    }
}
