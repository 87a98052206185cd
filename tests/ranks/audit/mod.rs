//! Rules of MPI's standard that no library enforces, checked through its profiling interface.
//!
//! The functions here stand in front of MPI's own in this binary. Until [`run`] is called, they only pass calls on.

mod programs;

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use allhands::mpi::ffi::{self, MPI_Comm};

use crate::job::say;

/// The largest tag that an audited MPI admits to.
const TAG_LIMIT: c_int = 47;

static IS_ON: AtomicBool = AtomicBool::new(false);
static INITIALISER: OnceLock<libc::pid_t> = OnceLock::new();
static REQUESTED_LEVEL: AtomicI32 = AtomicI32::new(-1);
/// The duplicates that have not been freed.
static DUPLICATES: Mutex<Vec<Duplicate>> = Mutex::new(Vec::new());

struct Duplicate(MPI_Comm);

// SAFETY: a handle means the same in all threads.
unsafe impl Send for Duplicate {}

pub fn run(program: &str) -> std::process::ExitCode {
    IS_ON.store(true, Relaxed);
    programs::run(program);
    std::process::ExitCode::SUCCESS
}

fn this_thread() -> libc::pid_t {
    // SAFETY: it has no conditions.
    unsafe { libc::gettid() }
}

/// It is collective, and so it hangs unless all ranks free `comm` together.
unsafe fn assert_all_is_received(comm: MPI_Comm) {
    let mut found = 0;
    // SAFETY: the caller vouches for the handle.
    unsafe {
        ffi::PMPI_Barrier(comm);
        ffi::PMPI_Iprobe(ffi::RSMPI_ANY_SOURCE, ffi::RSMPI_ANY_TAG, comm, &mut found, ffi::RSMPI_STATUS_IGNORE);
    }
    assert_eq!(found, 0, "a message is never received");
}

/// As the first attribute of `MPI_COMM_SELF`, it is the last to be deleted when MPI is finalised.
unsafe extern "C" fn at_finalize(_: MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    assert_eq!(INITIALISER.get(), Some(&this_thread()), "MPI is finalised by another thread than initialised it");
    // SAFETY: they have not been freed.
    DUPLICATES.lock().unwrap().iter().for_each(|comm| unsafe { assert_all_is_received(comm.0) });
    say("audited");
    0
}

extern "C" fn never_copied(
    _: MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_int,
) -> c_int {
    unreachable!("no program duplicates MPI_COMM_SELF")
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Init_thread(
    argc: *mut c_int,
    argv: *mut *mut *mut c_char,
    level: c_int,
    granted: *mut c_int,
) -> c_int {
    // SAFETY: the caller vouches for the arguments, and the callbacks have MPI's types.
    unsafe {
        let code = ffi::PMPI_Init_thread(argc, argv, level, granted);
        if IS_ON.load(Relaxed) {
            INITIALISER.set(this_thread()).unwrap();
            REQUESTED_LEVEL.store(level, Relaxed);
            let mut key = 0;
            ffi::PMPI_Comm_create_keyval(Some(never_copied), Some(at_finalize), &mut key, std::ptr::null_mut());
            ffi::PMPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, std::ptr::null_mut());
        }
        code
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Comm_dup(parent: MPI_Comm, comm: *mut MPI_Comm) -> c_int {
    // SAFETY: the caller vouches for the arguments.
    unsafe {
        let code = ffi::PMPI_Comm_dup(parent, comm);
        DUPLICATES.lock().unwrap().extend(IS_ON.load(Relaxed).then(|| Duplicate(*comm)));
        code
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Comm_free(comm: *mut MPI_Comm) -> c_int {
    // SAFETY: the caller vouches for the argument.
    unsafe {
        DUPLICATES
            .lock()
            .unwrap()
            .extract_if(.., |known| known.0 == *comm)
            .for_each(|comm| assert_all_is_received(comm.0));
        ffi::PMPI_Comm_free(comm)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Comm_get_attr(comm: MPI_Comm, key: c_int, value: *mut c_void, found: *mut c_int) -> c_int {
    // SAFETY: the caller vouches for the arguments, and the value of this attribute is a pointer to an integer.
    unsafe {
        let code = ffi::PMPI_Comm_get_attr(comm, key, value, found);
        if IS_ON.load(Relaxed) && key == ffi::MPI_TAG_UB as c_int {
            value.cast::<&'static c_int>().write(&TAG_LIMIT);
        }
        code
    }
}
