//! Angles for the builder: numbers, free parameters, and arithmetic on them.

use std::ops::{Add, Div, Mul, Neg, Sub};

use smallvec::SmallVec;

use super::classical::{Binary, Compute};
use super::program::Instruction;

/// A free parameter, made by [`Circuit::parameter`](super::Circuit::parameter).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parameter(pub(super) usize);

/// An angle in radians: an `f64`, a [`Parameter`], or an expression such as `2.0 * theta - phi`.
#[derive(Clone, Debug)]
pub struct Angle {
    /// The instructions that compute it.
    pub(super) code: SmallVec<Instruction, 1>,
}

impl From<f64> for Angle {
    fn from(radians: f64) -> Self {
        Self { code: SmallVec::from([Instruction::Push(radians.into())]) }
    }
}

impl From<Parameter> for Angle {
    fn from(parameter: Parameter) -> Self {
        Self { code: SmallVec::from([Instruction::Parameter(parameter.0)]) }
    }
}

impl Angle {
    fn combine(mut self, operator: Binary, right: Self) -> Self {
        self.code.extend(right.code);
        self.code.push(Instruction::Compute(Compute::Binary(operator)));
        self
    }
}

macro_rules! operators {
    ($($operation:ident $method:ident $operator:ident),*) => {$(
        operators!(@one $operation $method $operator, Angle, Angle Parameter f64);
        operators!(@one $operation $method $operator, Parameter, Angle Parameter f64);
        operators!(@one $operation $method $operator, f64, Angle Parameter);
    )*};
    (@one $operation:ident $method:ident $operator:ident, $left:ty, $($right:ident)*) => {$(
        impl $operation<$right> for $left {
            type Output = Angle;
            fn $method(self, right: $right) -> Angle {
                Angle::from(self).combine(Binary::$operator, right.into())
            }
        }
    )*};
}
operators!(Add add Add, Sub sub Subtract, Mul mul Multiply, Div div Divide);

impl Neg for Angle {
    type Output = Angle;
    fn neg(self) -> Angle {
        self * -1.0
    }
}

impl Neg for Parameter {
    type Output = Angle;
    fn neg(self) -> Angle {
        -Angle::from(self)
    }
}
