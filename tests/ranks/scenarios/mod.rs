//! What the ranks of a trial do. A scenario takes one word as its argument.

mod children;
mod collectives;
pub mod costs;
mod deadlocks;
mod elements;
pub mod faults;
#[cfg(feature = "nccl")]
mod gpu;
mod grids;
mod leaks;
pub mod limits;
mod memory;
mod messages;
mod mistakes;
mod ordering;
mod pipelines;
pub mod raw;
mod requests;
mod values;

use allhands::Communicator;

use crate::job::say;

pub fn find(name: &str) -> fn(Communicator, &str) {
    match name {
        "conformance" => |comm, _| conformance(&comm),
        "collectives" => |comm, _| {
            collectives::all_forms(&comm);
            raw::all(&comm);
        },
        "raw" => |comm, seed| raw::short(&comm, seed.parse().unwrap()),
        "sites" => raw::front::sites,
        "rendezvous" => raw::front::rendezvous,
        "messages" => |comm, _| messages::all(&comm),
        "mistakes" => |comm, seed| {
            mistakes::all(&comm, seed.parse().unwrap());
            raw::mistakes::all(&comm);
        },
        "past-the-caches" => |comm, _| {
            collectives::past_the_caches(&comm);
            raw::long(&comm);
        },
        "pipelines" => |comm, _| pipelines::all(&comm),
        "ordering" => |comm, _| ordering::all(&comm),
        "requests" => |comm, _| requests::all(&comm),
        "backlog" => |comm, _| requests::many_receives_follow_a_cancellable_one(&comm),
        "outlived" => |comm, _| requests::a_closure_that_outlives_its_rank_sends_nothing(&comm),
        "values" => |comm, _| values::all(&comm),
        "huge" => |comm, _| memory::beyond_four_gib(&comm),
        "too-much" => |comm, bytes| memory::refuses(&comm, bytes.parse().unwrap()),
        "children" => children::outlive_their_rank,
        "forks" => |comm, _| children::leave_their_parents_alone(comm),
        "leaks" => leaks::run,
        "limited" => limits::are_named,
        "steady" => |comm, _| costs::steady_calls_allocate_nothing(&comm),
        "domains" => |comm, count| costs::cross_each_domain_once(&comm, count.parse().unwrap()),
        "writer" => |comm, _| memory::keep_writing_peers(&comm),
        "idle" => |comm, _| costs::a_waiting_rank_sleeps(&comm),
        "link" => |comm, _| costs::each_link_is_crossed_once(&comm),
        "dropped-update" => grids::late_peers_get_a_dropped_update,
        #[cfg(feature = "mpi")]
        "unmet-update" => grids::nobody_meets_a_dropped_update,
        #[cfg(feature = "mpi")]
        "unmet-send" => requests::nobody_receives_a_dropped_send,
        "churn" => faults::churn_until_an_error,
        "victim" => faults::victim,
        "leaver" => faults::leaver,
        "stall" => faults::stall,
        "deadlocks" => deadlocks::certain,
        "slow-ranks" => deadlocks::slow,
        "lent-to-inner-job" => deadlocks::lent_to_an_inner_job,
        "waiting-for-outer-job" => deadlocks::waiting_for_an_outer_job,
        "likely-deadlock" => deadlocks::likely,
        "shrink-among-rows" => deadlocks::shrink_among_rows,
        "shrink-after-deadlocks" => deadlocks::shrink_after_deadlocks,
        "blame" => deadlocks::blame,
        "describe" => |comm, _| describe(&comm),
        #[cfg(feature = "nccl")]
        "gpu" => gpu::run,
        _ => panic!("no scenario is called {name}"),
    }
}

/// Everything that must work on any communicator.
fn conformance(comm: &Communicator) {
    collectives::all_forms(comm);
    collectives::inferred_counts(comm);
    collectives::sub_communicators(comm);
    collectives::overlapping_requests(comm);
    collectives::from_several_threads(comm);
    elements::all(comm);
    messages::all(comm);
    memory::all(comm);
    raw::all(comm);
    describe(comm);
}

/// Prints what a trial needs to see that it tested what it meant to.
fn describe(comm: &Communicator) {
    comm.barrier().unwrap();
    if comm.rank() == 0 {
        let path = comm.path(allhands::Operation::AllGather, 4 << 20);
        say(format!("{} ranks on {} hosts, {} cores each, by {path}", comm.size(), comm.hosts(), comm.cores()));
    }
}
