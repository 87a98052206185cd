//! A simulator borrows or owns its communicator, and leaves the caller's messages on it alone.

use std::sync::Arc;
use std::time::Duration;

use allhands::Builder;
use allhands_sim::{Circuit, Simulator, Tuning};

use crate::random::device;

#[test]
fn the_callers_messages_pass_through_a_run() {
    const QUBITS: usize = 14;
    let mut circuit = Circuit::new(QUBITS);
    for layer in 1..=3 {
        (0..QUBITS).for_each(|qubit| _ = circuit.ry(0.3 * layer as f64, qubit).cx(qubit, (qubit + layer) % QUBITS));
    }
    let mut tuning = Tuning::default();
    (tuning.replicate_bytes, tuning.share_memory) = (0, false);
    let ranks = Builder::new().timeout(Duration::from_secs(60)).spawn(2, |comm| {
        let simulator = || Simulator::new(&comm).device(device()).threads(1).seed(1).tuning(tuning.clone());
        let (other, kept, new) = (1 - comm.rank(), simulator(), simulator());
        let receive = comm.start_recv(vec![usize::MAX], other, 0);
        let first = kept.run(&circuit).unwrap();
        assert!(first.bytes_exchanged > 0);
        assert_eq!(kept.run(&circuit).unwrap(), first);
        // Rank 1 comes with a simulator that has not run, and then with one that last ran with another.
        assert_eq!([&kept, &new][comm.rank()].run(&circuit).unwrap(), first);
        assert_eq!(kept.run(&circuit).unwrap(), first);
        comm.send(&[comm.rank()], other, 0).unwrap();
        receive.wait().unwrap()
    });
    assert_eq!(ranks.unwrap(), [[1], [0]]);
}

#[test]
fn a_simulator_can_own_its_communicator_and_outlive_the_code_that_made_it() {
    let mut bell = Circuit::new(2);
    bell.h(0).cx(0, 1);
    let ranks = Builder::new().timeout(Duration::from_secs(60)).spawn(2, |comm| {
        let borrowed = Simulator::new(&comm).seed(1).run(&bell).unwrap();
        let owner: Simulator<'static> = Simulator::owning(comm).seed(1);
        let (clone, bell) = (owner.clone(), bell.clone());
        drop(owner);
        let on_another_thread = std::thread::spawn(move || (clone.run(&bell).unwrap(), clone.communicator().size()));
        assert_eq!(on_another_thread.join().unwrap(), (borrowed, 2));
    });
    ranks.unwrap();
}

#[test]
fn simulators_can_share_a_communicator_with_their_caller() {
    let comm = Arc::new(allhands::init().unwrap());
    let simulator = Simulator::owning(Arc::clone(&comm));
    assert_eq!(simulator.run(Circuit::new(1).x(0)).unwrap().counts.get("1"), Simulator::DEFAULT_SHOTS);
    drop(simulator);
    assert!(Arc::into_inner(comm).is_some());
}
