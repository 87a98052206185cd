//! The values of the machine, and conversions between them.

use std::sync::Arc;

use num_complex::Complex64;

use super::complement::{self, Complement};
use super::select::Range;
use super::{FixedAngle, Int, LikelyMistake, Real};
use crate::circuit::{Bit, Fallible, Fault, invalid, limits, plural};

/// A value, which carries its type. A type by itself is represented by its zero, called a prototype.
#[derive(Clone, Debug)]
pub(crate) enum Value {
    /// No value. As a prototype, any type.
    Void,
    /// A `bit` or a `bool`.
    Bit(Bit),
    Int(Int),
    /// An integer that waits for a width, such as `~5`.
    Complement(Arc<Complement>),
    /// A `float`, or a `duration` in seconds.
    Real(Real),
    Angle(FixedAngle),
    Complex(Complex64),
    Qubit(u32),
    /// A register, array or set. An empty one fits any type. Copies share it until one is written to.
    List(Arc<Vec<Value>>),
    Range(Arc<Range>),
    /// One selector for each dimension, as in `a[i, j]`.
    Axes(Arc<[Value]>),
    /// A reference: the position of a variable, then the indices that lead to a scalar in it.
    Cell(Arc<[usize]>),
}

impl From<bool> for Value {
    fn from(value: bool) -> Self {
        Self::Bit(Bit::Known(value))
    }
}

impl From<f64> for Value {
    fn from(value: f64) -> Self {
        Self::Real(value.into())
    }
}

impl FromIterator<Value> for Value {
    fn from_iter<I: IntoIterator<Item = Value>>(items: I) -> Self {
        Self::List(Arc::new(items.into_iter().collect()))
    }
}

impl Value {
    pub fn int(value: i128) -> Self {
        Self::Int(Int { value, ..Int::zero(0, true) })
    }

    /// `count` copies of `self`.
    pub fn repeat(&self, count: usize) -> Fallible<Self> {
        check_size(count.saturating_mul(self.elements().max(1)))?;
        Ok(std::iter::repeat_n(self.clone(), count).collect())
    }

    pub fn checked_list(items: Vec<Self>) -> Fallible<Self> {
        check_size(items.iter().map(|item| item.elements().max(1)).sum())?;
        if items.iter().any(|item| item.elements() != items[0].elements()) {
            return Err(invalid!("the elements of this list differ in size"));
        }
        let list = Self::List(Arc::new(items));
        if std::iter::successors(Some(&list), |value| value.items()?.first()).count() > limits::NESTING {
            return Err(invalid!("lists nest deeper than the limit of {}", limits::NESTING));
        }
        Ok(list)
    }

    pub fn items(&self) -> Option<&[Self]> {
        if let Self::List(items) = self { Some(items) } else { None }
    }

    /// The elements of a list, or else the value itself.
    pub fn as_slice(&self) -> &[Self] {
        self.items().unwrap_or(std::slice::from_ref(self))
    }

    /// The number of scalars in a list, and 0 for anything else.
    pub fn elements(&self) -> usize {
        self.items().and_then(|items| Some(items.len() * items.first()?.elements().max(1))).unwrap_or(0)
    }

    /// The bits of a bit register.
    pub fn register(&self) -> Option<&[Self]> {
        self.items().filter(|items| matches!(items, [] | [Self::Bit(_), ..]))
    }

    /// The width of a register, of a `uint`, or of the operands that an integer was computed from.
    pub(super) fn unsigned_width(&self) -> Option<usize> {
        match self {
            Self::Int(Int { signed: false, width, .. } | Int { operand_width: width @ 1.., .. }) => {
                Some(usize::from(*width))
            }
            _ => self.register().map(<[Self]>::len),
        }
    }

    pub(super) fn mistake(&self) -> Option<LikelyMistake> {
        if let Self::Int(int) = self { int.mistake } else { None }
    }

    /// The type, for messages.
    pub fn describe(&self) -> String {
        match self {
            Self::Void => "nothing".into(),
            Self::Bit(_) => "a single bit".into(),
            Self::Int(_) => "an integer".into(),
            Self::Complement(_) => "a `~` without a width".into(),
            Self::Real(_) => "a float".into(),
            Self::Angle(_) => "an angle".into(),
            Self::Complex(_) => "a complex number".into(),
            Self::Qubit(_) => "a single qubit".into(),
            Self::List(items) => match items[..] {
                [] => "an empty register or array".into(),
                [Self::Bit(_), ..] => format!("a register of {}", plural(items.len(), "bit")),
                [Self::Qubit(_), ..] => format!("a register of {}", plural(items.len(), "qubit")),
                _ => format!("an array of {}", plural(items.len(), "element")),
            },
            Self::Range(_) => "a range".into(),
            Self::Axes(_) => "several indices".into(),
            Self::Cell(_) => "a classical variable".into(),
        }
    }

    #[cold]
    pub fn expected(&self, wanted: &str) -> Fault {
        invalid!("expected {wanted}, found {}", self.describe())
    }

    pub fn qubit(&self) -> Fallible<u32> {
        if let Self::Qubit(qubit) = self { Ok(*qubit) } else { Err(self.expected("a qubit")) }
    }

    /// Whether the value is other than zero. A register with a known 1 needs none of its other bits.
    pub fn truth(&self) -> Fallible<bool> {
        match self {
            Self::Bit(Bit::Known(value)) => Ok(*value),
            Self::Bit(Bit::Measured(id)) => Err(Fault::Needs(*id)),
            Self::Int(int) => Ok(int.value != 0),
            Self::Complement(_) => complement::truth(self),
            Self::Real(real) => Ok(real.value != 0.0),
            Self::Angle(angle) => Ok(angle.bits != 0),
            _ => {
                let bits = self.register().ok_or_else(|| self.expected("a condition"))?;
                if bits.iter().any(|bit| matches!(bit, Self::Bit(Bit::Known(true)))) {
                    return Ok(true);
                }
                bits.iter().try_fold(false, |_, bit| bit.truth())
            }
        }
    }

    /// The value of an integer, a bit, a register or a whole float.
    pub fn integer(&self) -> Fallible<i128> {
        match self {
            Self::Int(int) => Ok(int.value),
            Self::Complement(_) => complement::evaluate(self, None)?.integer(),
            Self::Bit(_) => Ok(self.truth()?.into()),
            Self::Real(real) if real.value.fract() == 0.0 => Ok(real.value as i128),
            Self::Real(real) => Err(invalid!("expected an integer, found {}", real.value)),
            _ => {
                let bits = self.register().ok_or_else(|| self.expected("an integer"))?;
                bits.iter().rev().try_fold(0i128, |high, bit| {
                    let doubled =
                        high.checked_mul(2).ok_or_else(|| invalid!("this number needs more than 127 bits"))?;
                    Ok(doubled | i128::from(bit.truth()?))
                })
            }
        }
    }

    pub fn real(&self) -> Fallible<Real> {
        match self {
            Self::Real(real) => Ok(real.clone()),
            Self::Angle(angle) => Ok(angle.radians()),
            Self::Int(Int { mistake: Some(LikelyMistake::Division), value, .. }) => Err(invalid!(
                "integer division drops a remainder here and leaves {value} where a real number is wanted; \
                 write `1.0/2` for a fraction, or `int(1/2)` if rounding is meant"
            )),
            Self::Int(Int { mistake: Some(LikelyMistake::Xor), value, .. }) => Err(invalid!(
                "`^` is exclusive or, and leaves {value} where a real number is wanted; \
                 write `a ** b` for a power, or `int(a ^ b)` if exclusive or is meant"
            )),
            Self::Int(int) => Ok((int.value as f64).into()),
            Self::Complement(_) => complement::evaluate(self, None)?.real(),
            _ if matches!(self.as_slice(), [Self::Bit(_), ..]) => {
                let append = |high: f64, bit: &Self| Ok(2.0 * high + f64::from(bit.truth()?));
                self.as_slice().iter().rev().try_fold(0.0, append).map(Real::from)
            }
            _ => Err(self.expected("a real number")),
        }
    }

    /// A real number that is fit to be an argument of a gate.
    pub fn finite(&self) -> Fallible<Real> {
        let real = self.real()?;
        if !real.value.is_finite() {
            return Err(invalid!("expected a finite number, found {}", real.value));
        }
        if real.slopes().iter().any(|(_, slope)| !slope.is_finite()) {
            return Err(invalid!("this number has no derivative at these parameter values"));
        }
        Ok(real)
    }

    pub fn complex(&self) -> Fallible<Complex64> {
        if let Self::Complex(value) = self {
            return Ok(*value);
        }
        let real = self.real()?;
        if !real.slopes().is_empty() {
            return Err(invalid!("derivatives cannot be taken through complex numbers"));
        }
        Ok(real.value.into())
    }

    /// The bits of a register, integer or angle, as a register.
    pub fn to_register(&self) -> Fallible<Self> {
        match self {
            Self::Int(int) => Ok(low_bits(int.value, if int.width == 0 { 64 } else { int.width.into() })),
            Self::Complement(_) => complement::evaluate(self, None)?.to_register(),
            Self::Angle(angle) => Ok(low_bits(angle.bits.into(), angle.width.into())),
            _ if self.register().is_some() => Ok(self.clone()),
            _ => Err(self.expected("a register, an integer or an angle")),
        }
    }

    /// The value in the type of `prototype`. Unresolved bits stay so where they are only copied.
    pub fn convert(&self, prototype: &Self) -> Fallible<Self> {
        Ok(match (self, prototype) {
            (Self::Void, _) => return Err(self.expected("a value")),
            (_, Self::Void) | (Self::Bit(_), Self::Bit(_)) | (Self::Qubit(_), Self::Qubit(_)) => self.clone(),
            (Self::Complement(_), _) => {
                complement::evaluate(self, complement::width_beside(prototype))?.convert(prototype)?
            }
            (Self::List(items), Self::Bit(_) | Self::Qubit(_)) if items.len() == 1 => items[0].convert(prototype)?,
            (Self::Int(_) | Self::Real(_) | Self::Angle(_), Self::Bit(_)) => self.truth()?.into(),
            (Self::Real(_), Self::Int(int)) => Self::Int(int.with(self.finite()?.value as i128)),
            (Self::Angle(angle), Self::Int(int)) => Self::Int(int.with(angle.bits.into())),
            (_, Self::Int(int)) => Self::Int(Int {
                mistake: self.mistake().filter(|&mistake| mistake == LikelyMistake::Xor),
                ..int.with(self.integer()?)
            }),
            (_, Self::Real(_)) => Self::Real(self.real()?),
            (_, Self::Complex(_)) => Self::Complex(self.complex()?),
            (Self::Angle(from), Self::Angle(to)) if from.width == to.width => self.clone(),
            (Self::List(bits), Self::Angle(angle)) if bits.len() == usize::from(angle.width) => {
                Self::Angle(angle.with(self.integer()?))
            }
            (Self::Int(_) | Self::Real(_) | Self::Angle(_), Self::Angle(to)) => {
                Self::Angle(to.nearest(&self.finite()?))
            }
            (Self::Int(int), Self::List(bits)) if prototype.register().is_some() => {
                // Arithmetic on registers of this width wraps. Any other number that is too large is a mistake.
                let wraps = int.operand_width > 0 && usize::from(int.operand_width) == bits.len();
                if !wraps && bits.len() < 127 && !(-(1 << bits.len() >> 1)..1 << bits.len()).contains(&int.value) {
                    return Err(invalid!("{} does not fit in {}", int.value, prototype.describe()));
                }
                low_bits(int.value, bits.len())
            }
            (Self::Angle(_), Self::List(_)) => self.to_register()?.convert(prototype)?,
            (_, Self::List(types)) if self.as_slice().len() == types.len() => {
                self.as_slice().iter().zip(&**types).map(|(item, like)| item.convert(like)).collect::<Result<_, _>>()?
            }
            _ => return Err(self.expected(&prototype.describe())),
        })
    }

    /// Like [`Self::convert`], but a bit or register keeps the low bits of a number that does not fit in it.
    pub fn wrap(&self, prototype: &Self) -> Fallible<Self> {
        let (target, source) = (prototype.as_slice(), self.as_slice());
        match (target, source) {
            ([Self::Bit(_), ..], [Self::Bit(_), ..]) => {
                source.iter().cloned().chain(std::iter::repeat(false.into())).take(target.len()).collect()
            }
            ([Self::Bit(_), ..], [Self::Int(_) | Self::Complement(_)]) => low_bits(self.integer()?, target.len()),
            _ => self.clone(),
        }
        .convert(prototype)
    }

    /// Replaces the bits whose measurements have an outcome by that outcome.
    pub fn settle(&mut self, outcomes: &[Option<bool>]) {
        match self {
            Self::Bit(Bit::Measured(id)) => {
                if let Some(outcome) = outcomes[*id] {
                    *self = outcome.into();
                }
            }
            Self::List(items) => Arc::make_mut(items).iter_mut().for_each(|item| item.settle(outcomes)),
            Self::Axes(items) => Arc::make_mut(items).iter_mut().for_each(|item| item.settle(outcomes)),
            _ => {}
        }
    }
}

pub(super) fn low_bits(value: i128, count: usize) -> Value {
    (0..count).map(|bit| (value >> bit.min(127) & 1 == 1).into()).collect()
}

fn check_size(elements: usize) -> Fallible {
    if elements > limits::ELEMENTS {
        return Err(invalid!("{elements} elements are more than the limit of {}", limits::ELEMENTS));
    }
    Ok(())
}
