//! Built-in functions.

use super::{Binary, Slip, Value};
use crate::circuit::{Fault, invalid};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Function {
    Sin,
    Cos,
    Tan,
    Arcsin,
    Arccos,
    Arctan,
    Exp,
    Log,
    Sqrt,
    Abs,
    Sign,
    Conjugate,
    Floor,
    Ceiling,
    RealPart,
    ImaginaryPart,
    Mod,
    Pow,
    Popcount,
    RotateLeft,
    RotateRight,
    /// Array, dimension.
    SizeOf,
}

impl Function {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "sin" => Self::Sin,
            "cos" => Self::Cos,
            "tan" => Self::Tan,
            "arcsin" | "asin" => Self::Arcsin,
            "arccos" | "acos" => Self::Arccos,
            "arctan" | "atan" => Self::Arctan,
            "exp" => Self::Exp,
            "log" | "ln" => Self::Log,
            "sqrt" => Self::Sqrt,
            // Not in the specification, but Qiskit exports them.
            "abs" => Self::Abs,
            "sign" => Self::Sign,
            "conj" => Self::Conjugate,
            "floor" => Self::Floor,
            "ceiling" => Self::Ceiling,
            "real" => Self::RealPart,
            "imag" => Self::ImaginaryPart,
            "mod" => Self::Mod,
            "pow" => Self::Pow,
            "popcount" => Self::Popcount,
            "rotl" => Self::RotateLeft,
            "rotr" => Self::RotateRight,
            "sizeof" => Self::SizeOf,
            _ => return None,
        })
    }

    pub fn arguments(self) -> usize {
        match self {
            Self::Mod | Self::Pow | Self::RotateLeft | Self::RotateRight | Self::SizeOf => 2,
            _ => 1,
        }
    }

    pub fn apply(self, arguments: &[Value]) -> Result<Value, Fault> {
        let first = &arguments[0];
        let real = |function: fn(f64) -> f64, derivative: fn(f64) -> f64| {
            let x = first.real()?;
            Ok(Value::Real(x.chain(function(x.value), derivative(x.value))))
        };
        match (self, first) {
            (Self::Exp, Value::Complex(z)) => Ok(Value::Complex(z.exp())),
            (Self::Sqrt, Value::Complex(z)) => Ok(Value::Complex(z.sqrt())),
            (Self::Conjugate, Value::Complex(z)) => Ok(Value::Complex(z.conj())),
            // `floor(n / 2)` asks for the rounding, so it is no slip.
            (Self::Floor, Value::Int(int)) if int.value >= 0 && int.slip != Some(Slip::Xor) => {
                Ok((int.value as f64).into())
            }
            (Self::Sin, _) => real(f64::sin, f64::cos),
            (Self::Cos, _) => real(f64::cos, |x| -x.sin()),
            (Self::Tan, _) => real(f64::tan, |x| x.cos().powi(-2)),
            (Self::Arcsin, _) => real(f64::asin, |x| (1.0 - x * x).sqrt().recip()),
            (Self::Arccos, _) => real(f64::acos, |x| -(1.0 - x * x).sqrt().recip()),
            (Self::Arctan, _) => real(f64::atan, |x| (1.0 + x * x).recip()),
            (Self::Exp, _) => real(f64::exp, f64::exp),
            (Self::Log, _) => real(f64::ln, f64::recip),
            (Self::Sqrt, _) => real(f64::sqrt, |x| 0.5 / x.sqrt()),
            (Self::Abs, _) => real(f64::abs, f64::signum),
            (Self::Sign, _) => real(|x| if x == 0.0 { 0.0 } else { x.signum() }, |_| 0.0),
            (Self::Conjugate, _) => first.real().map(Value::Real),
            (Self::Floor, _) => real(f64::floor, |_| 0.0),
            (Self::Ceiling, _) => real(f64::ceil, |_| 0.0),
            (Self::RealPart, _) => Ok(first.complex()?.re.into()),
            (Self::ImaginaryPart, _) => Ok(first.complex()?.im.into()),
            (Self::Mod, _) => Binary::Remainder.apply(first, &arguments[1]),
            (Self::Pow, _) => Binary::Power.apply(first, &arguments[1]),
            (Self::Popcount, _) => {
                first.to_register()?.as_slice().iter().map(Value::integer).sum::<Result<_, _>>().map(Value::int)
            }
            (Self::RotateLeft | Self::RotateRight, _) => {
                let mut bits = first.to_register()?.as_slice().to_vec();
                let by = arguments[1].integer()?.rem_euclid(bits.len().max(1) as i128) as usize;
                // Bit 0 is written on the right, but stored first.
                if self == Self::RotateLeft {
                    bits.rotate_right(by)
                } else {
                    bits.rotate_left(by)
                }
                let rotated = Value::from_iter(bits);
                if let Value::Int(int) = first
                    && int.signed
                    && int.width == 0
                {
                    return Err(invalid!("rotating needs an integer with a width, such as `uint[8](…)`"));
                }
                rotated.convert(first)
            }
            (Self::SizeOf, _) => {
                let dimension = arguments[1].integer()?;
                let mut dimensions = std::iter::successors(first.items(), |items| items.first()?.items());
                let items = usize::try_from(dimension).ok().and_then(|dimension| dimensions.nth(dimension));
                let items = items.ok_or_else(|| invalid!("{} has no dimension {dimension}", first.describe()))?;
                Ok(Value::int(items.len() as i128))
            }
        }
    }
}
