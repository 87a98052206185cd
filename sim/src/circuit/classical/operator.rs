//! Unary and binary operators.

use std::cmp::Ordering;

use num_complex::Complex64;

use super::value::low_bits;
use super::{FixedAngle, Int, LikelyMistake, Real, Value, complement};
use crate::circuit::{Bit, Fallible, Fault, invalid};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Binary {
    Add,
    Subtract,
    Multiply,
    Divide,
    /// The division of OpenQASM 2, which has no integers.
    DivideReals,
    Remainder,
    Power,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    In,
    Concatenate,
}

impl Binary {
    pub(super) fn shifts(self) -> bool {
        matches!(self, Self::ShiftLeft | Self::ShiftRight)
    }

    pub(super) fn compares(self) -> bool {
        use Binary::*;
        matches!(self, Equal | NotEqual | Less | LessOrEqual | Greater | GreaterOrEqual)
    }

    pub fn apply(self, left: &Value, right: &Value) -> Fallible<Value> {
        let operands = [left, right];
        let takes_lists = matches!(self, Self::In | Self::Concatenate);
        if !takes_lists && operands.iter().any(|operand| matches!(operand, Value::Complement(_))) {
            return complement::apply(self, left, right);
        }
        let mut result = self.evaluate(left, right)?;
        if let Value::Int(int) = &mut result {
            if self == Self::Xor || operands.iter().any(|operand| operand.mistake() == Some(LikelyMistake::Xor)) {
                int.mistake = Some(LikelyMistake::Xor);
            }
            if int.width == 0 {
                int.operand_width = operand_width(&operands[..if self.shifts() { 1 } else { 2 }]);
            }
        }
        Ok(result)
    }

    fn evaluate(self, left: &Value, right: &Value) -> Fallible<Value> {
        let ordered = |test: fn(Ordering) -> bool| Ok(compare(left, right)?.is_some_and(test).into());
        match self {
            Self::Equal => Ok(equal(left, right)?.into()),
            Self::NotEqual => Ok((!equal(left, right)?).into()),
            Self::Less => ordered(Ordering::is_lt),
            Self::LessOrEqual => ordered(Ordering::is_le),
            Self::Greater => ordered(Ordering::is_gt),
            Self::GreaterOrEqual => ordered(Ordering::is_ge),
            Self::In => {
                let test = |found, member| Ok::<_, Fault>(found || Self::Equal.apply(left, member)?.truth()?);
                Ok(right.as_slice().iter().try_fold(false, test)?.into())
            }
            Self::Concatenate => Value::checked_list([left.as_slice(), right.as_slice()].concat()),
            Self::And | Self::Or | Self::Xor => self.bitwise(left, right),
            Self::ShiftLeft | Self::ShiftRight => self.shift(left, right.integer()?),
            _ => self.arithmetic(left, right),
        }
    }

    fn arithmetic(self, left: &Value, right: &Value) -> Fallible<Value> {
        use Value::{Angle, Complex};
        match (self, left, right) {
            (_, Complex(_), _) | (_, _, Complex(_)) => self.on_complex(left.complex()?, right.complex()?),
            (Self::Divide, Angle(a), Angle(b)) => {
                let (a, b) = widened(a, b);
                self.on_integers(&Value::int(a.bits.into()), &Value::int(b.bits.into()))
            }
            (Self::Add | Self::Subtract, Angle(a), Angle(b)) => {
                let (a, b) = widened(a, b);
                self.on_angle(&a, b.bits.into(), &right.real()?)
            }
            (Self::Multiply | Self::Divide, Angle(angle), Value::Int(int)) => {
                self.on_angle(angle, int.value, &right.real()?)
            }
            (Self::Multiply, Value::Int(_), Angle(_)) => self.arithmetic(right, left),
            (Self::DivideReals, ..) | (_, Value::Real(_) | Angle(_), _) | (_, _, Value::Real(_) | Angle(_)) => {
                self.on_reals(&left.real()?, &right.real()?).map(Value::Real)
            }
            _ => self.on_integers(left, right),
        }
    }

    fn on_integers(self, left: &Value, right: &Value) -> Fallible<Value> {
        let (a, b) = (left.integer()?, right.integer()?);
        let value = match self {
            Self::Add => a.checked_add(b),
            Self::Subtract => a.checked_sub(b),
            Self::Multiply => a.checked_mul(b),
            Self::Power => match u32::try_from(b).ok().and_then(|exponent| a.checked_pow(exponent)) {
                None => return self.on_reals(&left.real()?, &right.real()?).map(Value::Real),
                power => power,
            },
            _ if b == 0 => return Err(invalid!("division by zero")),
            Self::Remainder => a.checked_rem(b),
            _ => a.checked_div(b),
        };
        let value = value.ok_or_else(overflow)?;
        // A remainder of a quotient, as in `n / 4 % 2`, is integer arithmetic on purpose.
        let inherited = [left, right].iter().any(|operand| operand.mistake() == Some(LikelyMistake::Division));
        let truncated = self != Self::Remainder && (inherited || (self == Self::Divide && a % b != 0));
        Ok(Value::Int(Int { value, mistake: truncated.then_some(LikelyMistake::Division), ..Int::zero(0, true) }))
    }

    fn on_reals(self, left: &Real, right: &Real) -> Fallible<Real> {
        let (a, b) = (left.value, right.value);
        let (value, by_left, by_right) = match self {
            Self::Add => (a + b, 1.0, 1.0),
            Self::Subtract => (a - b, 1.0, -1.0),
            Self::Multiply => (a * b, b, a),
            Self::Power => (a.powf(b), if b == 0.0 { 0.0 } else { b * a.powf(b - 1.0) }, a.powf(b) * a.ln()),
            _ if b == 0.0 => return Err(invalid!("division by zero")),
            Self::Remainder => (a % b, 1.0, -(a / b).trunc()),
            _ => (a / b, 1.0 / b, -a / b / b),
        };
        Ok(Real::chain_many(value, &[(left, by_left), (right, by_right)]))
    }

    /// Angles compute on their bits, like unsigned integers. `real` is the right operand again, for the derivatives.
    fn on_angle(self, angle: &FixedAngle, right: i128, real: &Real) -> Fallible<Value> {
        let bits = self.on_integers(&Value::int(angle.bits.into()), &Value::int(right))?.integer()?;
        Ok(Value::Angle(angle.with(bits).with_slopes_of(&self.on_reals(&angle.radians(), real)?)))
    }

    fn on_complex(self, a: Complex64, b: Complex64) -> Fallible<Value> {
        Ok(Value::Complex(match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Power => a.powc(b),
            Self::Remainder => return Err(invalid!("complex numbers have no remainder")),
            _ => a / b,
        }))
    }

    fn bitwise(self, left: &Value, right: &Value) -> Fallible<Value> {
        let combine = |a: i128, b: i128| match self {
            Self::And => a & b,
            Self::Or => a | b,
            _ => a ^ b,
        };
        match (left, right) {
            (Value::Real(_), _) | (_, Value::Real(_)) => {
                Err(invalid!("bitwise operators do not apply to floats; in OpenQASM 3 a power is written `**`"))
            }
            (Value::Bit(_), Value::Bit(_)) => Ok((combine(left.integer()?, right.integer()?) != 0).into()),
            (Value::Angle(_), Value::Int(_)) if self == Self::Xor => {
                Err(invalid!("`^` is exclusive or, which needs two angles; a power is written `**`"))
            }
            // `c ^ 2` may be meant as a power, and only an integer can remember that.
            (Value::List(bits), Value::Int(_)) if self == Self::Xor && (1..Int::MAX_WIDTH).contains(&bits.len()) => {
                self.bitwise(left, &right.convert(left)?)?.convert(&Value::Int(Int::zero(bits.len() as u8, false)))
            }
            // A mask may be wider than the register.
            (Value::List(bits), Value::Int(mask)) if self == Self::And => {
                self.bitwise(left, &low_bits(mask.value, bits.len()))
            }
            (Value::List(bits), _) => {
                let right = right.convert(left)?;
                bits.iter().zip(right.as_slice()).map(|(a, b)| self.bitwise(a, b)).collect()
            }
            (_, Value::List(_)) => self.bitwise(right, left),
            (Value::Angle(_), _) => self.bitwise(&left.to_register()?, right)?.convert(left),
            (Value::Int(a), Value::Int(b)) => {
                Ok(Value::Int(if a.width >= b.width { a } else { b }.with(combine(a.value, b.value))))
            }
            _ => Ok(Value::int(combine(left.integer()?, right.integer()?))),
        }
    }

    fn shift(self, value: &Value, by: i128) -> Fallible<Value> {
        if by < 0 {
            return Err(invalid!("cannot shift by {by}, which is negative"));
        }
        let by = by.min(u32::MAX.into()) as usize;
        match value {
            Value::Bit(_) => self.shift(&Value::int(value.integer()?), by as i128),
            Value::Int(int) if self == Self::ShiftRight => Ok(Value::Int(int.with(int.value >> by.min(127)))),
            Value::Int(int) => {
                let shifted = int.value.unbounded_shl(by as u32);
                if int.width == 0 && shifted >> by.min(127) != int.value {
                    return Err(overflow());
                }
                Ok(Value::Int(int.with(shifted)))
            }
            _ => {
                let register = value.to_register()?;
                let bits = register.as_slice();
                let source = |bit: usize| if self == Self::ShiftLeft { bit.wrapping_sub(by) } else { bit + by };
                let shifted = (0..bits.len()).map(|bit| bits.get(source(bit)).cloned().unwrap_or(false.into()));
                shifted.collect::<Value>().convert(value)
            }
        }
    }
}

pub(super) fn negate(value: &Value) -> Fallible<Value> {
    match value {
        Value::Real(real) => Ok(Value::Real(real.scaled(-1.0))),
        _ => Binary::Multiply.apply(value, &Value::int(-1)),
    }
}

pub(super) fn invert(value: &Value) -> Fallible<Value> {
    match value {
        Value::Bit(_) => Ok((!value.truth()?).into()),
        Value::Int(int) => Ok(Value::Int(int.with(!int.value))),
        _ => value.to_register()?.as_slice().iter().map(invert).collect::<Result<Value, _>>()?.convert(value),
    }
}

/// The width of the widest register or `uint` among the operands. It is 0 if one of them is an `int`.
fn operand_width(operands: &[&Value]) -> u8 {
    let signed = operands.iter().any(|operand| matches!(operand, Value::Int(Int { signed: true, width: 1.., .. })));
    let widest = operands.iter().filter_map(|operand| operand.unsigned_width()).max();
    widest.filter(|_| !signed).and_then(|width| width.try_into().ok()).unwrap_or(0)
}

fn overflow() -> Fault {
    invalid!("this integer needs more than 127 bits")
}

/// Both angles in the greater of their widths.
fn widened(a: &FixedAngle, b: &FixedAngle) -> (FixedAngle, FixedAngle) {
    let wide = FixedAngle::zero(a.width.max(b.width));
    let widen = |angle: &FixedAngle| {
        wide.with(i128::from(angle.bits) << (wide.width - angle.width)).with_slopes_of(&angle.radians())
    };
    (widen(a), widen(b))
}

/// The bits of two unsigned operands side by side, highest first, if one is a register. Registers can be wider than
/// any integer, and comparing them bit by bit asks only for the measurements that matter.
fn bit_pairs<'a>(left: &'a Value, right: &'a Value) -> Option<impl Iterator<Item = [Bit; 2]> + Clone + 'a> {
    let width = |value: &Value| match value {
        Value::Int(int) => int.value.checked_ilog2().map(|top| top as usize + 1).or((int.value == 0).then_some(0)),
        _ => value.register().map(<[Value]>::len),
    };
    let bit = |value: &Value, index: usize| match (value, value.as_slice().get(index)) {
        (Value::Int(int), _) => Bit::Known(int.value >> index.min(127) & 1 == 1),
        (_, Some(Value::Bit(bit))) => *bit,
        _ => Bit::Known(false),
    };
    left.register().or(right.register())?;
    Some((0..width(left)?.max(width(right)?)).rev().map(move |index| [bit(left, index), bit(right, index)]))
}

fn equal(left: &Value, right: &Value) -> Fallible<bool> {
    let known_to_differ = |pair: [Bit; 2]| matches!(pair, [Bit::Known(a), Bit::Known(b)] if a != b);
    if bit_pairs(left, right).is_some_and(|mut pairs| pairs.any(known_to_differ)) {
        return Ok(false);
    }
    if matches!(left, Value::Complex(_)) || matches!(right, Value::Complex(_)) {
        return Ok(left.complex()? == right.complex()?);
    }
    Ok(compare(left, right)? == Some(Ordering::Equal))
}

fn compare(left: &Value, right: &Value) -> Fallible<Option<Ordering>> {
    if let Some(mut pairs) = bit_pairs(left, right) {
        let Some([a, b]) = pairs.find(|[a, b]| a != b) else { return Ok(Some(Ordering::Equal)) };
        return Ok(Some(Value::Bit(a).truth()?.cmp(&Value::Bit(b).truth()?)));
    }
    match (left, right) {
        (Value::Angle(a), Value::Angle(b)) => {
            let (a, b) = widened(a, b);
            Ok(Some(a.bits.cmp(&b.bits)))
        }
        (Value::Angle(_), _) => compare(left, &right.convert(left)?),
        (_, Value::Angle(_)) => compare(&left.convert(right)?, right),
        (Value::Real(_), _) | (_, Value::Real(_)) => Ok(left.real()?.value.partial_cmp(&right.real()?.value)),
        _ => Ok(Some(left.integer()?.cmp(&right.integer()?))),
    }
}
