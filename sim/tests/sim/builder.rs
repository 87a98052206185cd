//! Circuits built in code.

use allhands_sim::{Circuit, Hamiltonian, Noise, Simulator};
use num_complex::Complex64;

use crate::qasm::{assert_outcomes, outcomes_of};
use crate::random::lone_simulator;

#[test]
fn the_builder_and_openqasm_give_the_same_results() {
    let mut built = Circuit::new(3);
    let (theta, phi) = (built.parameter("theta"), built.parameter("phi"));
    assert_eq!(built.parameter("theta"), theta);
    built.h(0).cx(0, 2).rzz(2.0 * theta - phi / 4.0, 1, 2).u(-theta, 0.5, theta * phi, 1).gate("iswap", &[], &[2, 0]);
    built.controlled(&[(2, false), (0, true)], "ry", &[phi.into()], &[1]);
    let source = "input float theta; input float phi; qubit[3] q;
         h q[0]; cx q[0], q[2]; rzz(2 * theta - phi / 4) q[1], q[2]; u(-theta, 0.5, theta * phi) q[1]; iswap q[2], q[0];
         negctrl @ ctrl @ ry(phi) q[2], q[0], q[1];";
    let assert_same = |simulator: Simulator, built: &Circuit, source: &str| {
        let hamiltonian: Hamiltonian = "X0 Y1 + 0.5 Z1 Z2 - X1".parse().unwrap();
        let simulator = simulator.parameters(&[0.3, 0.8]).hamiltonian(hamiltonian);
        assert_eq!(simulator.run(built).unwrap(), simulator.run(&Circuit::from_qasm(source).unwrap()).unwrap());
    };
    assert_same(lone_simulator().amplitudes(0..8).gradient(true), &built, source);
    let noise: Noise = "[[channel]]\ntype = 'depolarizing'\nprobability = 0.1\ngates = ['cx', 'ry']".parse().unwrap();
    let source = format!("{source} reset q[1]; bit[3] c = measure q;");
    assert_same(lone_simulator().noise(noise), built.reset(1).measure_all(), &source);
}

#[test]
fn conditions_follow_measurements() {
    let flip = [[Complex64::ZERO, Complex64::I], [Complex64::ONE, Complex64::ZERO]];
    let mut circuit = Circuit::new(3);
    let coin = circuit.register(2);
    circuit.h(0).measure(0, coin.bit(1));
    circuit.if_equals(coin, 2, |circuit| {
        circuit.unitary(flip, 1);
    });
    circuit.if_bit(coin.bit(1), false, |circuit| {
        circuit.x(2);
    });
    assert_outcomes(&outcomes_of(circuit.measure_all(), &[]), &[("100 00", 0.5), ("011 10", 0.5)]);
}

#[test]
fn the_first_mistake_comes_back_as_an_error() {
    let mut other = Circuit::new(1);
    let (foreign_parameter, foreign_register) = (other.parameter("t"), other.register(1));
    let fails = |message: &str, build: &dyn Fn(&mut Circuit) -> &mut Circuit| {
        let error = build(&mut Circuit::new(2)).h(9).check().unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    };
    fails("qubit 2 is out of range for a circuit of 2 qubits", &|c| c.x(2));
    fails("`cx` is given qubit 1 twice", &|c| c.cx(1, 1));
    fails("there is no gate `nope`", &|c| c.gate("nope", &[], &[0]));
    fails("`rx` takes 1 parameter, but got 0", &|c| c.gate("rx", &[], &[0]));
    fails("expected a finite number", &|c| c.rx(f64::NAN, 0));
    fails("not unitary", &|c| c.unitary([[Complex64::ONE; 2]; 2], 0));
    fails("not a finite number", &|c| c.unitary([[f64::NAN.into(); 2]; 2], 0));
    fails("a parameter of another circuit", &|c| c.rx(foreign_parameter, 0));
    fails("a register of another circuit", &|c| c.measure(0, foreign_register.bit(0)));
    fails("bit 2 is out of range", &|c| c.measure_all().measure(0, foreign_register.bit(2)));
    fails("can never hold 4", &|c| c.measure_all().if_equals(foreign_register, 4, |_| {}));
    assert!(Circuit::new(usize::MAX).measure_all().check().is_err());
}

#[test]
fn a_circuit_that_was_read_shares_its_inputs_with_added_gates() {
    let mut circuit = Circuit::from_qasm("input float a; input float b; qubit q; rx(a) q;").unwrap();
    let (b, c) = (circuit.parameter("b"), circuit.parameter("c"));
    assert_eq!(circuit.parameter("c"), c);
    assert_eq!(circuit.parameters(), ["a", "b", "c"]);
    circuit.rx(b - c, 0).measure_all();
    assert_outcomes(&outcomes_of(&circuit, &[std::f64::consts::PI, 2.0, 2.0]), &[("1", 1.0)]);
}

#[test]
fn parameter_values_are_checked() {
    let mut circuit = Circuit::new(1);
    circuit.parameter("theta");
    let message = |values: &[f64]| lone_simulator().parameters(values).run(&circuit).unwrap_err().to_string();
    assert_eq!(message(&[]), "parameter `theta` has no value");
    assert_eq!(message(&[1.0, 2.0]), "the circuit has 1 parameter, but got 2 values");
    assert_eq!(message(&[f64::INFINITY]), "parameter `theta` is inf, not a finite number");
}

const _: fn() = || {
    fn crosses_threads<T: Clone + Send + Sync>() {}
    crosses_threads::<(Circuit, Simulator<'static>)>();
};
