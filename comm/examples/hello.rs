//! Sums one number per rank. Run it alone, or with `allhands run -n 4`, mpirun or srun.

use allhands::Op;

fn main() -> allhands::Result<()> {
    let comm = allhands::init()?;
    let total = comm.all_reduce_one(comm.rank() + 1, Op::Sum)?;
    if comm.rank() == 0 {
        println!("{} ranks on {} host(s) add up to {total}", comm.size(), comm.hosts());
    }
    Ok(())
}
