//! Classical values and the pure operations on them, shared by constant folding and the running machine.

mod complement;
mod function;
mod number;
mod operator;
pub(crate) mod select;
mod value;

use std::sync::Arc;

pub(crate) use function::Function;
pub(crate) use number::{FixedAngle, Int, LikelyMistake, Real};
pub(crate) use operator::Binary;
pub(crate) use value::Value;

use super::limits::Budget;
use super::{Fallible, invalid};

/// An operation that replaces its operands on the stack by one result, and has no other effect.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Compute {
    Binary(Binary),
    Function(&'static Function),
    Negate,
    Not,
    Invert,
    Truth,
    /// Takes a value and a prototype, and gives the value in the prototype's type.
    Convert,
    /// A `Convert` that the source spells out, which shows that a [`LikelyMistake`] in its operand was meant.
    Cast,
    /// Like `Convert`, but refuses a number that the type cannot hold.
    ConvertExactly,
    /// Takes a value and a bit or register, and gives as many of the value's low bits as that has.
    Wrap,
    /// Takes a value and a selector.
    Index,
    /// Start and stop, or start, step and stop, each of which may be void.
    Range(usize),
    List(usize),
    Axes(usize),
}

impl Compute {
    pub fn operands(self) -> usize {
        match self {
            Self::Negate | Self::Not | Self::Invert | Self::Truth => 1,
            Self::Binary(_) | Self::Convert | Self::Cast | Self::ConvertExactly | Self::Wrap | Self::Index => 2,
            Self::Function(function) => function.arguments,
            Self::Range(count) | Self::List(count) | Self::Axes(count) => count,
        }
    }

    pub fn evaluate(self, operands: &[Value], budget: &mut Budget) -> Fallible<Value> {
        // Work is charged by the size of the operands, except for picking one element and for `sizeof`.
        let picks = matches!((self, operands), (Self::Index, [_, selector]) if select::is_single(selector));
        if !picks && !matches!(self, Self::Function(Function { names: "sizeof", .. })) {
            let size =
                |value: &Value| if let Value::Real(real) = value { real.slopes().len() } else { value.elements() };
            budget.elements(operands.iter().map(size).sum())?;
        }
        let first = &operands[0];
        match self {
            Self::Binary(operator) => operator.apply(first, &operands[1]),
            Self::Function(function) => (function.apply)(operands),
            Self::Negate => operator::negate(first),
            Self::Not => Ok((!first.truth()?).into()),
            Self::Invert => complement::invert(first),
            // This does not need the outcome of a measured bit.
            Self::Truth if matches!(first, Value::Bit(_)) => Ok(first.clone()),
            Self::Truth => Ok(first.truth()?.into()),
            Self::Convert => first.convert(&operands[1]),
            Self::Cast => match (first, &operands[1]) {
                (Value::Complement(_), to @ Value::Int(Int { signed: false, .. })) => {
                    complement::cast_to_unsigned(first, to)
                }
                (_, to) => first.convert(to),
            }
            .map(|cast| if let Value::Int(int) = cast { Value::Int(Int { mistake: None, ..int }) } else { cast }),
            Self::ConvertExactly => {
                let whole = first.integer()?;
                if whole.unsigned_abs() >> f64::MANTISSA_DIGITS > 0 {
                    return Err(invalid!("an input is passed as a double, which is exact only below 2^53"));
                }
                let converted = Value::int(whole).convert(&operands[1])?;
                if converted.integer()? != whole {
                    return Err(invalid!("{whole} does not fit in this type"));
                }
                Ok(converted)
            }
            Self::Wrap => first.wrap(&operands[1]),
            Self::Index => select::read(first, &operands[1]),
            Self::Range(count) => {
                let bound = |value: &Value| (!matches!(value, Value::Void)).then(|| value.integer()).transpose();
                let step = if count == 3 { bound(&operands[1])?.unwrap_or(1) } else { 1 };
                if step == 0 {
                    return Err(invalid!("the step of a range cannot be 0"));
                }
                Ok(Value::Range(Arc::new(select::Range {
                    start: bound(first)?,
                    step,
                    stop: bound(&operands[count - 1])?,
                    from_xor: operands[..count - 1].iter().any(|operand| operand.mistake() == Some(LikelyMistake::Xor)),
                })))
            }
            Self::List(_) => Value::checked_list(operands.to_vec()),
            Self::Axes(_) => Ok(Value::Axes(operands.into())),
        }
    }
}
