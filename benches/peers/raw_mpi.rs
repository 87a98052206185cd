//! A workload's call, made by MPI itself.

use allhands::Operation::*;
use allhands::Result;
use allhands::mpi::collective::SystemOperation;
use allhands::mpi::datatype::PartitionMut;
use allhands::mpi::point_to_point::send_receive_into;
use allhands::mpi::topology::SimpleCommunicator;
use allhands::mpi::traits::{Communicator as _, CommunicatorCollectives, Root};

use crate::workload::Workload;

pub fn call(workload: &mut Workload<'_>) -> Result<()> {
    let (world, root, rank, size) =
        (SimpleCommunicator::world(), workload.root(), workload.comm.rank(), workload.comm.size());
    let process = |rank: usize| world.process_at_rank((rank % size) as i32);
    let (send, recv) = (&mut *workload.send, &mut *workload.recv);
    match workload.operation {
        AllReduce => world.all_reduce_into(send, recv, SystemOperation::sum()),
        AllGather => world.all_gather_into(send, recv),
        AllGatherV => {
            let starts: Vec<i32> = (0..size).map(|rank| (rank * send.len()) as i32).collect();
            world.all_gather_varcount_into(send, &mut PartitionMut::new(recv, vec![send.len() as i32; size], starts));
        }
        AllToAll => world.all_to_all_into(send, recv),
        ReduceScatter => world.reduce_scatter_block_into(send, recv, SystemOperation::sum()),
        Broadcast => process(root).broadcast_into(send),
        _ => drop(send_receive_into(send, &process(rank + 1), recv, &process(rank + size - 1))),
    }
    Ok(())
}
