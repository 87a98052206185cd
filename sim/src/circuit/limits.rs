//! Bounds that turn a runaway program into an error before it exhausts time, memory or the stack.

use std::io::{self, Read};

use super::{Fallible, invalid};

/// Qubits in a circuit, and elements in one register or array.
pub const ELEMENTS: usize = 1 << 16;
/// Depth of expressions, blocks, includes, gate definitions and subroutine calls.
pub const NESTING: usize = 256;
/// Gates, measurements and resets along one path through a circuit, after expansion. Each takes about 120 bytes.
pub const STEPS: usize = 10_000_000;
/// Loop turns and subroutine calls along one path through a circuit.
pub const TURNS: usize = 2_000_000;
/// Classical operations along one path, where handling a register or matrix counts by its size. A few seconds' worth.
pub const WORK: usize = 400_000_000;
/// Qubits of a gate under a fractional power, which is taken through its dense matrix.
pub const POWER_QUBITS: usize = 6;
/// The product of the exponents around a gate. A power multiplies the rounding in the gate's angles, here to 10⁻⁶.
pub const EXPONENT: u64 = 1 << 32;
/// `input` values, counting each element of an array.
pub const PARAMETERS: usize = 1 << 20;
/// Files read through `include`.
pub const INCLUDES: usize = 1000;
/// Bytes of source text, with includes.
pub const SOURCE_BYTES: usize = 1 << 30;

/// Handling an element allocates, so it is charged enough for [`WORK`] to bound memory as well.
const WORK_PER_ELEMENT: usize = 16;

/// How much of the limits has been used.
#[derive(Clone, Debug, Default)]
pub(crate) struct Budget {
    steps: usize,
    iterations: usize,
    work: usize,
}

impl Budget {
    pub fn steps(&mut self, count: usize) -> Fallible {
        spend(&mut self.steps, count, STEPS, "the circuit expands to more than", "gates")
    }

    pub fn iteration(&mut self) -> Fallible {
        spend(&mut self.iterations, 1, TURNS, "the program exceeds", "loop turns and subroutine calls")
    }

    pub fn work(&mut self, amount: usize) -> Fallible {
        spend(&mut self.work, amount, WORK, "the program exceeds", "classical operations")
    }

    pub fn elements(&mut self, count: usize) -> Fallible {
        self.work(count.saturating_mul(WORK_PER_ELEMENT))
    }
}

#[inline]
fn spend(used: &mut usize, amount: usize, limit: usize, subject: &str, unit: &str) -> Fallible {
    *used = used.saturating_add(amount);
    if *used <= limit { Ok(()) } else { Err(invalid!("{subject} the limit of {limit} {unit}")) }
}

/// Reads a file or a pipe to its end, unless it has more than [`SOURCE_BYTES`]. Bytes that are not UTF-8, as in a
/// Latin-1 comment, become replacement characters.
pub fn read_text(source: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    if source.take(SOURCE_BYTES as u64 + 1).read_to_end(&mut bytes)? > SOURCE_BYTES {
        return Err(io::Error::other(format!("it is longer than the limit of {SOURCE_BYTES} bytes")));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
