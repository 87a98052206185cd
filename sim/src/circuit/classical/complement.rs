//! `~` on an integer that has no width, such as the literal in `c < ~5`.
//!
//! Qiskit's literals have widths, which its exporter leaves out. Operands have equal widths there, so the expression
//! is kept unevaluated until it meets a register or a `uint`, and takes the width of that. If it meets none, `~n` is
//! `-n - 1`.

use std::sync::Arc;

use super::value::low_bits;
use super::{Binary, Int, Value, operator};
use crate::circuit::{Fallible, invalid, limits};

/// An expression that holds such a `~`. Its operands are complements, and integers without a width.
#[derive(Debug)]
pub(crate) struct Complement {
    /// With two operands; or else it is the `~` of one.
    operator: Option<Binary>,
    operands: Vec<Value>,
    /// The operations in it, which bound the time and the stack that evaluating it takes.
    size: usize,
}

fn has_no_width(value: &Value) -> bool {
    matches!(value, Value::Complement(_) | Value::Int(Int { width: 0, operand_width: 0, .. }))
}

fn defer(operator: Option<Binary>, operands: Vec<Value>) -> Fallible<Value> {
    let size = |value: &Value| if let Value::Complement(inner) = value { inner.size } else { 0 };
    let size = 1 + operands.iter().map(size).sum::<usize>();
    if size > limits::NESTING {
        return Err(invalid!("a `~` without a width is in more operations than the limit of {}", limits::NESTING));
    }
    Ok(Value::Complement(Arc::new(Complement { operator, operands, size })))
}

pub(super) fn invert(value: &Value) -> Fallible<Value> {
    if has_no_width(value) { defer(None, vec![value.clone()]) } else { invert_at(value, value.unsigned_width()) }
}

fn invert_at(value: &Value, width: Option<usize>) -> Fallible<Value> {
    match (value, width) {
        (Value::Int(_), Some(width @ 1..Int::MAX_WIDTH)) => {
            operator::invert(&value.convert(&Value::Int(Int::zero(width as u8, false)))?)
        }
        (Value::Int(int), Some(width)) => Ok(low_bits(!int.value, width)),
        _ => operator::invert(value),
    }
}

/// An operator with a complement among its operands.
pub(super) fn apply(operator: Binary, left: &Value, right: &Value) -> Fallible<Value> {
    // The width of a shift's distance has nothing to do with that of the other operand.
    let right = &if operator.shifts() { Value::int(right.integer()?) } else { right.clone() };
    let at = |width| operator.apply(&evaluate(left, width)?, &evaluate(right, width)?);
    if !(has_no_width(left) && has_no_width(right)) {
        return at(width_beside(left).or(width_beside(right)));
    }
    if !operator.compares() {
        return defer(Some(operator), vec![left.clone(), right.clone()]);
    }
    unambiguous(least_width([left, right]), None, at)
}

/// The width that a complement takes beside this value, or when it is converted to its type.
pub(super) fn width_beside(value: &Value) -> Option<usize> {
    if let Value::Bit(_) = value { Some(1) } else { value.unsigned_width() }
}

/// The value with each `~` taken at this width. Anything but a complement stays as it is.
pub(super) fn evaluate(value: &Value, width: Option<usize>) -> Fallible<Value> {
    let Value::Complement(complement) = value else { return Ok(value.clone()) };
    let operand = |index: usize| evaluate(&complement.operands[index], width);
    match complement.operator {
        None => invert_at(&operand(0)?, width),
        Some(operator) => operator.apply(&operand(0)?, &operand(1)?),
    }
}

pub(super) fn truth(value: &Value) -> Fallible<bool> {
    unambiguous(least_width([value]), None, |width| Ok(evaluate(value, width)?.truth()?.into()))?.truth()
}

/// Qiskit writes `uint[3](~1)` to widen a complement of one bit, which is 0. Anyone else means 6.
pub(super) fn cast_to_unsigned(value: &Value, prototype: &Value) -> Fallible<Value> {
    unambiguous(least_width([value]), prototype.unsigned_width(), |width| evaluate(value, width)?.convert(prototype))
}

/// The result at `width`, unless it is another one at a width that Qiskit may have meant, from the `least` on.
fn unambiguous(
    least: Option<usize>,
    width: Option<usize>,
    at: impl Fn(Option<usize>) -> Fallible<Value>,
) -> Fallible<Value> {
    let result = at(width)?;
    for other in least.into_iter().flat_map(|least| [least, least + 1, least.max(64)]) {
        if at(Some(other))?.integer()? != result.integer()? {
            return Err(invalid!(
                "this result depends on the width of a `~` whose operand has none; give it one, as in `~uint[3](5)`"
            ));
        }
    }
    Ok(result)
}

/// The fewest bits that hold every integer in the operands, if none is negative.
fn least_width<'a>(operands: impl IntoIterator<Item = &'a Value>) -> Option<usize> {
    let width = |value: &Value| match value {
        Value::Complement(inner) if inner.operator.is_some_and(Binary::shifts) => least_width(&inner.operands[..1]),
        Value::Complement(inner) => least_width(&inner.operands[..]),
        Value::Int(int) if int.value >= 0 => Some(int.value.max(1).ilog2() as usize + 1),
        _ => None,
    };
    operands.into_iter().try_fold(1, |most, operand| Some(width(operand)?.max(most)))
}
