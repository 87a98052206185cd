//! What a container or a host program does around a rank.

use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};

/// Becomes `command`, with `process_vm_readv` refused by seccomp.
pub fn without_cma(command: &[&str]) -> ! {
    let instruction = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        instruction(BPF_JMP | BPF_JEQ | BPF_K, 1, libc::SYS_process_vm_readv as u32),
        instruction(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        instruction(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives the calls, which only restrict this process.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
    panic!("{}", Command::new(command[0]).args(&command[1..]).exec());
}

/// A program that starts and ends MPI itself, and lends us a communicator of its own making.
#[cfg(feature = "mpi")]
pub fn with_own_mpi(threading: &str) -> std::process::ExitCode {
    use allhands::mpi::{self, Threading, topology::Color, traits::*};

    let level = if threading == "multiple" { Threading::Multiple } else { Threading::Single };
    let (universe, _) = mpi::initialize_with_threading(level).unwrap();
    let world = universe.world();
    let reversed = world.split_by_color_with_key(Color::with_value(0), -world.rank()).unwrap();
    let comm = allhands::Builder::new().init_on(&reversed).unwrap();
    drop(reversed);
    assert_eq!(comm.all_gather_one(world.rank()).unwrap(), [2, 1, 0]);
    crate::scenarios::find("collectives")(comm.duplicate().unwrap(), "");
    // Even with no helper thread, a started receive answers its send while the rank waits in another call.
    let receive = (comm.rank() == 0).then(|| comm.start_recv(vec![0u8], 1, 0));
    (comm.rank() == 1).then(|| comm.send(&[7u8], 0, 0).unwrap());
    comm.barrier().unwrap();
    assert!(receive.is_none_or(|receive| receive.wait().unwrap() == [7]));
    let from_a_thread = std::thread::scope(|scope| scope.spawn(|| comm.barrier()).join().unwrap());
    assert_eq!(from_a_thread.is_ok(), level == Threading::Multiple);
    world.barrier();
    drop(universe);
    assert!(comm.barrier().is_err());
    crate::job::say("finalised by the program");
    std::process::ExitCode::SUCCESS
}
