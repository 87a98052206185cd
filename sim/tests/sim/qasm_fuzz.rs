//! Mutated programs give an error or a normalised state, and never a panic.

use allhands_sim::{Circuit, Error, Noise};
use rand::prelude::*;

use crate::qasm::TRUTHS;
use crate::qasm_errors::MISTAKES;
use crate::random::lone_simulator;

const CASES: u64 = 20_000;
const EXAMPLES: [&str; 4] = [
    include_str!("../../examples/circuits/bell.qasm"),
    include_str!("../../examples/circuits/teleport.qasm"),
    include_str!("../../examples/circuits/qft.qasm"),
    include_str!("../../examples/circuits/ansatz.qasm"),
];
const ODDITIES: &str = "0 -1 64 127 128 65536 1e308 0.5 170141183460469231731687303715884105727 \"\" é \0 \r \n : :: @ # $1 ++ \
                        measure return end inv@ ctrl@ pow(0.5)@ gphase(1) durationof({}) q q[0] c c[0] {c} {q} im";

/// Splits between words and punctuation, so that most mutants still get past the lexer.
fn pieces(source: &str) -> Vec<&str> {
    let is_word = |c: char| c.is_alphanumeric() || "_.\"".contains(c);
    let (mut pieces, mut rest) = (Vec::new(), source);
    while let Some(first) = rest.chars().next() {
        let length = rest.find(|c| !is_word(c)).unwrap_or(rest.len()).max(first.len_utf8());
        pieces.push(rest.split_at(length).0);
        rest = &rest[length..];
    }
    pieces
}

/// Whether the program is accepted. A gate that is not unitary would break the state, and one whose qubits are absent
/// or not distinct would panic.
fn runs(source: &str, rng: &mut StdRng) -> bool {
    let Ok(circuit) = Circuit::from_qasm(source) else { return false };
    let mut simulator = lone_simulator().shots(2).seed(rng.random()).parameters(&vec![1.0; circuit.parameters().len()]);
    if rng.random() {
        simulator = simulator.noise("[[channel]]\ntype = 'depolarizing'\nprobability = 0.01".parse::<Noise>().unwrap());
    } else if !circuit.parameters().is_empty() {
        simulator = simulator.observe(["Z0".parse().unwrap()]).gradient(true);
    }
    let result = simulator.forecast(&circuit, 1, 1).and_then(|forecast| match forecast.stored_qubits {
        0..=16 => simulator.run(&circuit).map(drop),
        _ => Ok(()),
    });
    assert!(matches!(result, Ok(()) | Err(Error::Circuit(_) | Error::Request(_))), "{result:?}");
    result.is_ok()
}

#[test]
fn mutants_never_panic() {
    let mut seeds: Vec<String> = EXAMPLES.map(String::from).into();
    seeds.extend(
        TRUTHS.iter().map(|(setup, test)| format!("qubit[2] q; bit[2] m_ = measure q; {setup} if ({test}) h q;")),
    );
    seeds.extend(MISTAKES.iter().map(|(source, _)| format!("qubit[2] q; bit[2] c = measure q; {source}")));
    let seeds: Vec<_> = seeds.iter().map(|seed| pieces(seed)).collect();
    let oddities: Vec<_> = ODDITIES.split(' ').collect();

    let mut accepted = 0;
    for case in 0..CASES {
        let rng = &mut StdRng::seed_from_u64(case);
        let mut mutant = seeds.choose(rng).unwrap().clone();
        for _ in 0..rng.random_range(1..=2) {
            let at = rng.random_range(0..mutant.len());
            let donor = [&mutant, &oddities, seeds.choose(rng).unwrap()][rng.random_range(0..3)];
            let from = rng.random_range(0..donor.len());
            let graft: Vec<_> = donor[from..].iter().take(*[0, 1, 1, 1, 6].choose(rng).unwrap()).copied().collect();
            mutant.splice(at..at + rng.random_range(0..=1), graft);
        }
        let source = mutant.concat();
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| runs(&source, rng)));
        accepted += u64::from(result.unwrap_or_else(|_| panic!("case {case}: {source}")));
    }
    assert!(accepted > CASES / 20, "only {accepted} mutants ran, which says little about the machine");
}
