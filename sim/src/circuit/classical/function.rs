//! OpenQASM's built-in functions.

use num_complex::Complex64;

use super::{Binary, Int, LikelyMistake, Value};
use crate::circuit::{Fallible, invalid};

#[derive(derive_more::Debug)]
// Ranks compare programs as they print, so this leaves out the address, which differs between processes.
#[debug("{names}")]
pub(crate) struct Function {
    /// Separated by spaces.
    pub names: &'static str,
    pub arguments: usize,
    pub apply: fn(&[Value]) -> Fallible<Value>,
}

const fn row(names: &'static str, arguments: usize, apply: fn(&[Value]) -> Fallible<Value>) -> Function {
    Function { names, arguments, apply }
}

static FUNCTIONS: &[Function] = &[
    row("sin", 1, |x| real(x, f64::sin, f64::cos)),
    row("cos", 1, |x| real(x, f64::cos, |x| -x.sin())),
    row("tan", 1, |x| real(x, f64::tan, |x| x.cos().powi(-2))),
    row("arcsin asin", 1, |x| real(x, f64::asin, |x| (1.0 - x * x).sqrt().recip())),
    row("arccos acos", 1, |x| real(x, f64::acos, |x| -(1.0 - x * x).sqrt().recip())),
    row("arctan atan", 1, |x| real(x, f64::atan, |x| (1.0 + x * x).recip())),
    row("exp", 1, |x| complex_or_real(x, Complex64::exp, f64::exp, f64::exp)),
    row("log ln", 1, |x| real(x, f64::ln, f64::recip)),
    row("sqrt", 1, |x| complex_or_real(x, Complex64::sqrt, f64::sqrt, |x| 0.5 / x.sqrt())),
    row("floor", 1, |x| match x {
        // `floor(n / 2)` asks for the rounding, so its integer division is no mistake.
        [Value::Int(int)] if int.value >= 0 && int.mistake != Some(LikelyMistake::Xor) => Ok((int.value as f64).into()),
        _ => real(x, f64::floor, |_| 0.0),
    }),
    row("ceiling", 1, |x| real(x, f64::ceil, |_| 0.0)),
    row("real", 1, |x| Ok(x[0].complex()?.re.into())),
    row("imag", 1, |x| Ok(x[0].complex()?.im.into())),
    row("mod", 2, |x| Binary::Remainder.apply(&x[0], &x[1])),
    row("pow", 2, |x| Binary::Power.apply(&x[0], &x[1])),
    row("popcount", 1, |x| {
        x[0].to_register()?.as_slice().iter().map(Value::integer).sum::<Result<_, _>>().map(Value::int)
    }),
    // Bit 0 is written on the right, but stored first.
    row("rotl", 2, |x| rotate(x, <[_]>::rotate_right)),
    row("rotr", 2, |x| rotate(x, <[_]>::rotate_left)),
    row("sizeof", 2, |x| length(&x[0], x[1].integer()?)),
    // These are not in the specification, but Qiskit exports them.
    row("abs", 1, |x| real(x, f64::abs, f64::signum)),
    row("sign", 1, |x| real(x, |x| if x == 0.0 { 0.0 } else { x.signum() }, |_| 0.0)),
    row("conj", 1, |x| complex_or_real(x, |z| z.conj(), |x| x, |_| 1.0)),
];

impl Function {
    pub fn named(name: &str) -> Option<&'static Self> {
        FUNCTIONS.iter().find(|function| function.names.split(' ').any(|own| own == name))
    }
}

type OfReal = fn(f64) -> f64;

fn real(arguments: &[Value], function: OfReal, derivative: OfReal) -> Fallible<Value> {
    let x = arguments[0].real()?;
    Ok(Value::Real(x.chain(function(x.value), derivative(x.value))))
}

fn complex_or_real(x: &[Value], complex: fn(Complex64) -> Complex64, f: OfReal, derivative: OfReal) -> Fallible<Value> {
    if let [Value::Complex(z)] = x { Ok(Value::Complex(complex(*z))) } else { real(x, f, derivative) }
}

fn rotate(arguments: &[Value], direction: fn(&mut [Value], usize)) -> Fallible<Value> {
    let mut bits = arguments[0].to_register()?.as_slice().to_vec();
    let distance = arguments[1].integer()?.rem_euclid(bits.len().max(1) as i128);
    if let Value::Int(Int { signed: true, width: 0, .. }) = arguments[0] {
        return Err(invalid!("rotating needs an integer with a width, such as `uint[8](…)`"));
    }
    direction(&mut bits, distance as usize);
    Value::from_iter(bits).convert(&arguments[0])
}

fn length(array: &Value, dimension: i128) -> Fallible<Value> {
    let mut dimensions = std::iter::successors(array.items(), |items| items.first()?.items());
    let items = usize::try_from(dimension).ok().and_then(|dimension| dimensions.nth(dimension));
    let items = items.ok_or_else(|| invalid!("{} has no dimension {dimension}", array.describe()))?;
    Ok(Value::int(items.len() as i128))
}
