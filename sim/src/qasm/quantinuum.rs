//! The words and types of the dialect that pytket writes with `hqslib1.inc`, for Quantinuum's machines.

use crate::circuit::classical::{Int, Value};

/// The type that registers have on the right side of an assignment, where their widths need not agree.
pub(super) const NUMBER: Value = Value::Int(Int::zero(Int::MAX_WIDTH as u8, true));

/// Whether a variable of this type is read as a [`NUMBER`] there.
pub(super) fn is_number(prototype: &Value) -> bool {
    prototype.register().is_some_and(|bits| bits.len() < Int::MAX_WIDTH)
}

/// Whether this is one of the scheduling hints of `hqslib1_dev.inc`, such as `order2`, which are barriers.
pub(super) fn is_barrier(word: &str) -> bool {
    let qubits = word.strip_prefix("order").or(word.strip_prefix("group"));
    qubits.is_some_and(|qubits| matches!(qubits.parse(), Ok(2..=20)))
}
