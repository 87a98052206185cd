//! Conformance and fault tests on real threads, processes and hosts.
//!
//! A *scenario* is what each rank does, with its own assertions. A *trial* runs one under some launcher and judges
//! what is left. This binary is also the ranks, the launcher and the wrappers of the trials.

#[cfg(feature = "mpi")]
mod audit;
mod case;
#[cfg(feature = "nccl")]
mod device;
mod job;
mod scenarios;
mod sockets;
mod trials;
mod wrappers;

use std::process::ExitCode;

use allhands::{Communicator, Launcher};

#[global_allocator]
static ALLOCATOR: scenarios::costs::Counting = scenarios::costs::Counting;

fn as_rank(comm: allhands::Result<Communicator>, scenario: &str, argument: &str) -> ExitCode {
    match comm {
        Ok(comm) => {
            scenarios::find(scenario)(comm, argument);
            ExitCode::SUCCESS
        }
        Err(error) => {
            job::say(error);
            ExitCode::from(job::INIT_FAILED)
        }
    }
}

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match &args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["as-rank", scenario, argument] => as_rank(allhands::init(), scenario, argument),
        ["on-sockets", folder, hosts, _program, "as-rank", scenario, argument] => {
            as_rank(sockets::init(folder.as_ref(), hosts), scenario, argument)
        }
        ["interrupted-in-init", ..] => {
            scenarios::raw::front::a_hook_ends_init();
            ExitCode::from(job::INIT_FAILED)
        }
        ["as-threads", ranks, _program, "as-rank", scenario, argument] => {
            allhands::spawn(ranks.parse().unwrap(), |comm| scenarios::find(scenario)(comm, argument)).unwrap();
            ExitCode::SUCCESS
        }
        ["as-launcher", ranks, policy, program, args @ ..] => {
            let launcher = Launcher::new(ranks.parse().unwrap()).keep_going(*policy == "keep-going").kill_orphans(true);
            launcher.run(program, args).unwrap()
        }
        #[cfg(feature = "mpi")]
        ["with-own-mpi", threading, ..] => wrappers::with_own_mpi(threading),
        #[cfg(feature = "mpi")]
        ["audited", _program, "as-rank", program, _] => audit::run(program),
        ["terminated-after-launching", ..] => {
            assert_eq!(Launcher::new(1).run("true", [""; 0]).unwrap(), ExitCode::SUCCESS);
            // SAFETY: it only signals this process.
            unsafe { libc::raise(libc::SIGTERM) };
            ExitCode::SUCCESS
        }
        ["without-cma", command @ ..] => wrappers::without_cma(command),
        _ => libtest_mimic::run(&libtest_mimic::Arguments::from_args(), trials::all()).exit_code(),
    }
}
