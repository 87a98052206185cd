//! Building a circuit in code.

use super::classical::{Binary, Compute, Value};
use super::program::{Body, Definition, Instruction, Modifier, Program, Slot};
use super::{Angle, Circuit, CircuitError, Fallible, Matrix2, Parameter, Span, invalid, plural};
use crate::matrix::{IDENTITY, adjoint, distance, nearest_unitary, product};

/// How far `M†M` may be from the identity: enough for entries typed with ten digits.
const UNITARY_TOLERANCE: f64 = 1e-9;

/// A register of classical bits, made by [`Circuit::register`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register {
    slot: usize,
}

/// One bit of a [`Register`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegisterBit {
    register: Register,
    index: usize,
}

impl Register {
    /// The bit at this index. Bit 0 is the lowest.
    pub fn bit(self, index: usize) -> RegisterBit {
        RegisterBit { register: self, index }
    }
}

macro_rules! named_gates {
    ($($(#[$doc:meta])* $name:ident($($angle:ident),*; $($qubit:ident),*))*) => {$(
        $(#[$doc])*
        pub fn $name(&mut self, $($angle: impl Into<Angle>,)* $($qubit: usize),*) -> &mut Self {
            self.gate(stringify!($name), &[$($angle.into()),*], &[$($qubit),*])
        }
    )*};
}

impl Circuit {
    /// An empty circuit, whose qubits start in |0⟩.
    pub fn new(qubits: usize) -> Self {
        let mut circuit = Self { program: Program::default() };
        circuit.build(|program| program.widen(qubits));
        circuit
    }

    /// The free parameter of this name, which is added if it is new.
    pub fn parameter(&mut self, name: &str) -> Parameter {
        let (names, numbers) = (&mut self.program.parameters, &mut self.program.parameter_numbers);
        // The inputs of an OpenQASM program join the table at its first use.
        numbers.extend(names.iter().enumerate().skip(numbers.len()).map(|(number, name)| (name.clone(), number)));
        Parameter(*numbers.entry(name.into()).or_insert_with(|| {
            names.push(name.into());
            names.len() - 1
        }))
    }

    /// Adds a register of bits, all 0. In a count key it stands to the left of the earlier ones.
    pub fn register(&mut self, bits: usize) -> Register {
        let slot = self.program.globals.len();
        self.build(|program| {
            program.globals.push(Value::from(false).repeat(bits)?);
            program.registers.push(slot);
            Ok(())
        });
        Register { slot }
    }

    named_gates! {
        /// Hadamard.
        h(; qubit)
        /// Pauli X.
        x(; qubit)
        /// Pauli Y.
        y(; qubit)
        /// Pauli Z.
        z(; qubit)
        /// The square root of Z.
        s(; qubit)
        /// The inverse of S.
        sdg(; qubit)
        /// The square root of S.
        t(; qubit)
        /// The inverse of T.
        tdg(; qubit)
        /// The square root of X.
        sx(; qubit)
        /// `exp(−iθX/2)`.
        rx(theta; qubit)
        /// `exp(−iθY/2)`.
        ry(theta; qubit)
        /// `exp(−iθZ/2)`.
        rz(theta; qubit)
        /// `diag(1, exp(iλ))`.
        p(lambda; qubit)
        /// The general one-qubit gate `p(φ) ry(θ) p(λ)`.
        u(theta, phi, lambda; qubit)
        /// A global phase of `exp(iγ)`.
        gphase(gamma;)
        /// Controlled X.
        cx(; control, target)
        /// Controlled Y.
        cy(; control, target)
        /// Controlled Z.
        cz(; control, target)
        /// Controlled [`p`](Self::p).
        cp(lambda; control, target)
        /// Controlled [`rx`](Self::rx).
        crx(theta; control, target)
        /// Controlled [`ry`](Self::ry).
        cry(theta; control, target)
        /// Controlled [`rz`](Self::rz).
        crz(theta; control, target)
        /// Exchanges two qubits.
        swap(; first, second)
        /// `exp(−iθXX/2)`.
        rxx(theta; first, second)
        /// `exp(−iθYY/2)`.
        ryy(theta; first, second)
        /// `exp(−iθZZ/2)`.
        rzz(theta; first, second)
        /// Toffoli.
        ccx(; first_control, second_control, target)
        /// Fredkin.
        cswap(; control, first, second)
    }

    /// Any library gate, by its OpenQASM name.
    pub fn gate(&mut self, name: &str, angles: &[Angle], qubits: &[usize]) -> &mut Self {
        self.controlled(&[], name, angles, qubits)
    }

    /// A library gate that acts only where each control qubit has the value paired with it.
    pub fn controlled(
        &mut self,
        controls: &[(usize, bool)],
        name: &str,
        angles: &[Angle],
        qubits: &[usize],
    ) -> &mut Self {
        self.build(|program| {
            let gate = program.library_gate(name).ok_or_else(|| invalid!("there is no gate `{name}`"))?;
            call(program, gate, controls, angles, qubits)
        })
    }

    /// A one-qubit gate given by its matrix, which must be unitary. Noise models know it as `unitary`.
    pub fn unitary(&mut self, matrix: Matrix2, qubit: usize) -> &mut Self {
        self.controlled_unitary(&[], matrix, qubit)
    }

    /// [`unitary`](Self::unitary), with controls as in [`controlled`](Self::controlled).
    pub fn controlled_unitary(&mut self, controls: &[(usize, bool)], matrix: Matrix2, target: usize) -> &mut Self {
        self.build(|program| {
            if !matrix.as_flattened().iter().all(|entry| entry.is_finite()) {
                return Err(invalid!("the matrix has an entry that is not a finite number"));
            }
            let error = distance(&product(&adjoint(&matrix), &matrix), &IDENTITY);
            if error > UNITARY_TOLERANCE {
                return Err(invalid!("the matrix is not unitary: M†M differs from the identity by {error:.1e}"));
            }
            let body = Body::Matrix(Box::new(nearest_unitary(&matrix)));
            let gate = program.define_gate(Definition::new("unitary", 0, 1, body));
            call(program, gate, controls, &[], &[target])
        })
    }

    /// Measures a qubit into a bit.
    pub fn measure(&mut self, qubit: usize, bit: RegisterBit) -> &mut Self {
        self.build(|program| {
            let slot = checked_slot(program, bit)?;
            let (index, qubit) = (Instruction::Push(Value::int(bit.index as i128)), push_qubit(program, qubit)?);
            emit(program, [index, qubit, Instruction::Measure, Instruction::Store { slot, selectors: 1 }])
        })
    }

    /// Measures every qubit into a new register.
    pub fn measure_all(&mut self) -> &mut Self {
        let register = self.register(self.qubits());
        (0..self.qubits()).fold(self, |circuit, qubit| circuit.measure(qubit, register.bit(qubit)))
    }

    /// Puts a qubit into |0⟩.
    pub fn reset(&mut self, qubit: usize) -> &mut Self {
        self.build(|program| emit(program, [push_qubit(program, qubit)?, Instruction::Reset]))
    }

    /// Runs what `body` adds only if the register holds this number.
    pub fn if_equals(&mut self, register: Register, value: u64, body: impl FnOnce(&mut Self)) -> &mut Self {
        self.build(|program| {
            let highest = register.bit(value.max(1).ilog2() as usize);
            let slot = checked_slot(program, highest).map_err(|_| invalid!("the register can never hold {value}"))?;
            emit(program, [Instruction::Load(slot)])
        });
        self.if_top_equals(Value::int(value.into()), body)
    }

    /// Runs what `body` adds only if the bit has this value.
    pub fn if_bit(&mut self, bit: RegisterBit, value: bool, body: impl FnOnce(&mut Self)) -> &mut Self {
        self.build(|program| {
            let (register, index) =
                (Instruction::Load(checked_slot(program, bit)?), Instruction::Push(Value::int(bit.index as i128)));
            emit(program, [register, index, Instruction::Compute(Compute::Index)])
        });
        self.if_top_equals(value.into(), body)
    }

    /// Runs what `body` adds only if the top of the stack equals `value`.
    fn if_top_equals(&mut self, value: Value, body: impl FnOnce(&mut Self)) -> &mut Self {
        self.build(|program| {
            emit(program, [Instruction::Push(value), Instruction::Compute(Compute::Binary(Binary::Equal))])
        });
        let skip = self.program.emit(Instruction::JumpUnless(0), Span::NOWHERE);
        body(self);
        self.build(|program| {
            if !matches!(program.code.get(skip), Some(Instruction::JumpUnless(0))) {
                return Err(invalid!("the body of a condition must add to the circuit, not replace it"));
            }
            program.patch_jump(skip);
            Ok(())
        })
    }

    /// Makes a change unless an earlier one failed, and keeps the first failure.
    fn build(&mut self, change: impl FnOnce(&mut Program) -> Fallible) -> &mut Self {
        if self.program.mistake.is_none() {
            self.program.mistake = change(&mut self.program).err().map(|fault| CircuitError::new(fault.into_message()));
        }
        self
    }
}

/// Appends a call of the gate with this index in [`Program::gates`].
fn call(
    program: &mut Program,
    gate: usize,
    controls: &[(usize, bool)],
    angles: &[Angle],
    qubits: &[usize],
) -> Fallible {
    emit(program, angles.iter().flat_map(|angle| &angle.code).cloned())?;
    for &qubit in controls.iter().map(|(qubit, _)| qubit).chain(qubits) {
        program.emit(push_qubit(program, qubit)?, Span::NOWHERE);
    }
    let modifiers = controls.iter().map(|&(_, value)| Modifier::Control { count: 1, value }).collect();
    program.emit_gate(gate, modifiers, angles.len(), controls.len() + qubits.len(), Span::NOWHERE)
}

/// Appends instructions, and folds their constants.
fn emit(program: &mut Program, instructions: impl IntoIterator<Item = Instruction>) -> Fallible {
    instructions.into_iter().try_for_each(|instruction| match instruction {
        Instruction::Compute(compute) => program.compute(compute, Span::NOWHERE),
        Instruction::Parameter(index) if index >= program.parameters.len() => {
            Err(invalid!("a parameter of another circuit is used"))
        }
        _ => Ok(_ = program.emit(instruction, Span::NOWHERE)),
    })
}

fn push_qubit(program: &Program, qubit: usize) -> Fallible<Instruction> {
    if qubit >= program.qubits {
        return Err(invalid!("qubit {qubit} is out of range for a circuit of {}", plural(program.qubits, "qubit")));
    }
    Ok(Instruction::Push(Value::Qubit(qubit as u32)))
}

fn checked_slot(program: &Program, bit: RegisterBit) -> Fallible<Slot> {
    let bits = program.globals.get(bit.register.slot).and_then(Value::register);
    let bits = bits.ok_or_else(|| invalid!("a register of another circuit is used"))?;
    if bit.index >= bits.len() {
        return Err(invalid!("bit {} is out of range for a register of {}", bit.index, plural(bits.len(), "bit")));
    }
    Ok(Slot::Global(bit.register.slot))
}
