//! Ranks that disagree.

use allhands::{Communicator, Disagreement, Error, Operation};
use fastrand::Rng;

use crate::case::{Arena, COLLECTIVES, Case, Combine, Form, inputs};

/// On both sides of every threshold between paths.
const LENS: [usize; 7] = [0, 1, 20, 300, 1500, 9000, 140_000];
const SEQUENCES: usize = 60;

pub fn all(comm: &Communicator, seed: u64) {
    the_message_names_everything(comm);
    random_sequences(comm, seed);
    messages(comm);
    let error = comm.require(if comm.rank() == 1 { Err("the file is missing".into()) } else { Ok(()) }).unwrap_err();
    assert!(
        matches!(error, Error::InvalidArgument { rank: 1, .. }) && error.to_string().ends_with("the file is missing")
    );
    // A form that infers its counts cannot meet one that does not.
    let crossed =
        if comm.rank() == 0 { comm.broadcast_vec::<u8>(&[], 0).map(drop) } else { comm.broadcast::<u8>(&mut [], 0) };
    let error = crossed.unwrap_err();
    assert!(matches!(error, Error::Mismatch { what: Disagreement::Operation, .. }), "{error}");
    assert!(error.to_string().contains("calls broadcast (inferring the counts) at tests/"), "{error}");
    // Of a long value, the part that differs is shown.
    let mut table = vec!["é"; 2000];
    table[1500] = if comm.rank() == 1 { "odd" } else { "usual" };
    let text = comm.agree_on("the table", &table).unwrap_err().to_string();
    assert!(text.len() < 1000 && ["odd", "usual", "… as the table"].iter().all(|part| text.contains(part)), "{text}");
    comm.barrier().unwrap();
}

fn the_message_names_everything(comm: &Communicator) {
    let (last, counts) = (comm.size() - 1, vec![4; comm.size()]);
    for (sequence, sent) in [(1, 6), (2, 3)] {
        // The first time the last rank's counts fit what it sends, and the second time they are the others'.
        let mut own_counts = counts.clone();
        own_counts[last] = if comm.rank() == last && sequence == 1 { sent } else { 4 };
        let (send, mut recv) =
            (vec![1u64; if comm.rank() == last { sent } else { 4 }], vec![0; own_counts.iter().sum()]);
        let (error, line) = (comm.all_gather_v(&send, &mut recv, &own_counts).unwrap_err(), line!());
        let others = if last == 1 { "rank 0 expects".into() } else { format!("ranks 0-{} expect", last - 1) };
        let text = error.to_string();
        assert!(
            text.starts_with(&format!("all_gather_v #{sequence} at {}:{line}: rank {last} (host ", file!())),
            "{text}"
        );
        assert!(text.ends_with(&format!(") sends {sent} × u64, but {others} 4 from it")), "{text}");
        assert!(recv.iter().all(|&element| element == 0));
    }
}

fn random_case(rng: &mut Rng, size: usize) -> Case {
    Case {
        form: rng.choice([Form::Plain, Form::Plain, Form::InPlace, Form::NonBlocking]).unwrap(),
        root: rng.usize(..size),
        combine: rng.choice([Combine::Sum, Combine::Closure]).unwrap(),
        ..Case::new(*rng.choice(COLLECTIVES).unwrap(), LENS[rng.usize(..LENS.len()).min(rng.usize(..LENS.len() + 2))])
    }
}

/// A wrong version of `case` for `culprit`, and the disagreement that it is, or none for a bad argument.
fn plant(rng: &mut Rng, case: Case, culprit: usize, size: usize) -> (Case, Option<Disagreement>) {
    let has_data = case.operation != Operation::Barrier;
    // These are the calls in which the culprit's `recv` is a buffer of its own, and is used.
    let has_recv = has_data
        && case.form != Form::InPlace
        && (!case.has_root()
            || matches!(case.operation, Operation::Gather | Operation::Reduce) && culprit == case.root)
        && case.operation != Operation::ReduceScatterV;
    let varies = case.operation.name().ends_with("_v");
    // A rank with no part of a variable-count call may have no count to get wrong.
    let has_count = has_data && (!varies || Case { len: 1, ..case }.count(culprit, culprit) > 0);
    loop {
        let other = Case { root: case.root, ..random_case(rng, size) };
        return match rng.u8(..7) {
            0 if other.operation != case.operation => (other, Some(Disagreement::Operation)),
            1 if has_data => (Case { signed: true, ..case }, Some(Disagreement::ElementType)),
            2 if case.reduces() => (Case { combine: Combine::Xor, ..case }, Some(Disagreement::Reduction)),
            3 if case.has_root() => (Case { root: (case.root + 1) % size, ..case }, Some(Disagreement::Root)),
            4 if has_count && other.len != case.len => (Case { len: other.len, ..case }, Some(Disagreement::Count)),
            5 if has_recv => (Case { long_recv: true, ..case }, None),
            6 if case.has_root() => (Case { root: size + 3, ..case }, Some(Disagreement::Root)),
            _ => continue,
        };
    }
}

/// All ranks draw the same sequences, each with one planted mistake.
fn random_sequences(comm: &Communicator, seed: u64) {
    let (rank, size, rng) = (comm.rank(), comm.size(), &mut Rng::with_seed(seed));
    let room = Arena::len_for(LENS[LENS.len() - 1], size);
    let (mut send, mut recv) = (comm.alloc::<u32>(room).unwrap(), vec![0; room]);
    for sequence in 0..SEQUENCES {
        let arena = &mut if sequence % 2 == 0 { Arena(&mut send, &mut recv) } else { Arena(&mut recv, &mut send) };
        for _ in 0..rng.usize(..3) {
            random_case(rng, size).verify(comm, arena);
        }
        let (case, culprit) = (random_case(rng, size), rng.usize(..size));
        let (wrong, expected) = plant(rng, case, culprit, size);
        let own = if rank == culprit { wrong } else { case };
        let outcome = own.perform(comm, arena);
        let context =
            format!("seed {seed}, {comm:?}: rank {culprit} makes {wrong:?} of {case:?}: {:?}", outcome.result);
        assert!(outcome.untouched, "{context}");
        match outcome.result {
            Err(Error::Mismatch { call, what, ranks, .. }) => {
                assert!(call.operation == own.operation && call.site.file().ends_with("case.rs"), "{context}");
                // Of two ranks neither is the odd one, and a wrong expectation is reported by its sender.
                let is_named = ranks == [culprit] || size == 2 || case.operation.name().ends_with("_v");
                assert!(Some(what) == expected && is_named, "{context}");
            }
            Err(Error::InvalidArgument { rank, .. }) => assert!(expected.is_none() && rank == culprit, "{context}"),
            _ => panic!("{context}"),
        }
        case.verify(comm, arena);
    }
    let error = comm.broadcast(&mut [0u8], size).unwrap_err();
    assert!(matches!(error, Error::InvalidArgument { rank: 0, .. }), "{error}");
}

/// The first rank sends to the last, which is on another host if there is one.
fn messages(comm: &Communicator) {
    let last = comm.size() - 1;
    let (to, from) = ((comm.rank() == 0).then_some(last), (comm.rank() == last).then_some(0));
    if to.or(from).is_none() {
        return;
    }
    for (sent, expected) in [(5, 4), (4, 5), (0, 1), (1, 0), (200_000, 3), (3, 200_000), (200_001, 200_000)] {
        let mut recv = vec![0u32; expected];
        let text = comm.send_recv(&inputs(0, sent), to, &mut recv, from).unwrap_err().to_string();
        assert!(text.ends_with(&format!("sends {sent} × u32, but rank {last} expects {expected} from it")), "{text}");
        assert!(recv.iter().all(|&element| element == 0));
    }
    let complaint = |sending: allhands::Result<()>| sending.unwrap_err().to_string();
    let too_long = complaint(if to.is_some() {
        comm.send(&[0u8; 9], last, 1)
    } else {
        comm.recv_at_most(&mut [0u8; 8], 0, 1).map(drop)
    });
    assert!(too_long.contains(" #8 at ") && too_long.ends_with("expects at most 8 from it"), "{too_long}");
    let types = complaint(if to.is_some() { comm.send(&[0f32; 2], last, 1) } else { comm.recv(&mut [0u32; 2], 0, 1) });
    assert!(types.contains("sends 2 × f32") && types.contains("expects 2 × u32"), "{types}");
    // The receiver's own `to` is bad, and its sender must not be left waiting.
    let bad_peer = comm.send_recv(&[1u8], to.unwrap_or(99), &mut [0], from).unwrap_err();
    assert!(matches!(bad_peer, Error::InvalidArgument { rank, .. } if rank == last), "{bad_peer}");
    let mut recv = [0];
    comm.send_recv(&[8u8], to, &mut recv, from).unwrap();
    assert_eq!(recv, [if from.is_some() { 8 } else { 0 }]);
}
