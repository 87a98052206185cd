//! Grids on one host. Those on several are among the trials under MPI.

use libtest_mimic::Trial;

use super::trial;
use crate::job::Job;
use crate::scenarios::find;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("grids::a_dropped_update_reaches_late_threads", || {
            allhands::spawn(3, |comm| find("dropped-update")(comm, "")).unwrap();
        }),
        trial("grids::a_dropped_update_reaches_late_processes", || drop(Job::local(3).passes("dropped-update", ""))),
    ]
}
