//! A run leaves its caller's messages alone.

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
