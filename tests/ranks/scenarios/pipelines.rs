//! Calls on several hosts that take several segments.

use allhands::Operation::*;
use allhands::{Communicator, Error, Op};

use crate::case::{Arena, Case, Form};

/// A rank's part, in elements. Segments end inside parts, and hosts with fewer ranks run out of theirs early.
const PART: usize = 150_001;

pub fn all(comm: &Communicator) {
    // Each host's ranks together, and interleaved with the others'.
    for team in [comm.duplicate().unwrap(), comm.split(0, comm.rank() % 2).unwrap()] {
        results_are_right(&team);
        a_mismatch_writes_nothing(&team);
        floats_repeat(&team);
    }
}

fn results_are_right(comm: &Communicator) {
    let room = Arena::len_for(PART, comm.size());
    let (mut shared, mut private) = (comm.alloc::<u32>(room).unwrap(), vec![0; room]);
    let parted = [AllGather, AllGatherV, ReduceScatter, ReduceScatterV].map(|operation| Case::new(operation, PART));
    let whole = [Broadcast, Reduce, AllReduce].map(|operation| Case::new(operation, PART * comm.size()));
    for case in parted.into_iter().chain(whole) {
        Case { root: 1, ..case }.verify(comm, &mut Arena(&mut shared, &mut private));
        Case { form: Form::InPlace, root: comm.size() - 1, ..case }.verify(comm, &mut Arena(&mut private, &mut shared));
    }
}

/// One rank has an element less than the others, or so few that it needs no pipeline.
fn a_mismatch_writes_nothing(comm: &Communicator) {
    let room = Arena::len_for(4 * PART, comm.size());
    let (mut send, mut recv) = (vec![0; room], vec![0; room]);
    for (turn, operation) in [AllGather, ReduceScatter, Broadcast, AllReduce].into_iter().enumerate() {
        let len = if matches!(operation, Broadcast | AllReduce) { 4 * PART } else { PART };
        for (culprit, wrong) in [(turn, 10), (comm.size() - 1 - turn, len - 1)] {
            let case = Case::new(operation, if comm.rank() == culprit { wrong } else { len });
            let outcome = case.perform(comm, &mut Arena(&mut send, &mut recv));
            assert!(matches!(outcome.result, Err(Error::Mismatch { .. })) && outcome.untouched, "{case:?}");
        }
    }
}

/// Every element is summed in the same order, whichever segment has it and however the stages interleave.
fn floats_repeat(comm: &Communicator) {
    let sum = |len: usize| {
        let terms: Vec<f32> = (0..len).map(|index| 1.0 / (1 + comm.rank() * 7 + index % 100) as f32).collect();
        comm.all_reduce_vec(&terms, Op::Sum).unwrap()
    };
    let short = sum(100);
    assert_eq!(comm.all_gather_vec(&short).unwrap(), short.repeat(comm.size()));
    assert!(sum(1_000_000) == short.repeat(10_000));
}
