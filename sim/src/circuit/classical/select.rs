//! Reading and writing parts of registers, arrays and integers.
//!
//! A selector is what stands in one pair of brackets: an index, a range, a set, or one of those per dimension.

use std::sync::Arc;

use super::{Int, LikelyMistake, Value};
use crate::circuit::{Fallible, invalid};

/// `start:step:stop`, with both ends included. The step is not 0.
#[derive(Debug)]
pub(crate) struct Range {
    pub start: Option<i128>,
    pub step: i128,
    pub stop: Option<i128>,
    /// Whether a `^` went into the start or the step, and so goes into the elements.
    pub from_xor: bool,
}

/// The element that a `for` loop over `values` takes in this iteration, if there is one.
pub(crate) fn nth(values: &Value, iteration: usize) -> Fallible<Option<Value>> {
    match values {
        Value::List(items) => Ok(items.get(iteration).cloned()),
        Value::Range(range) => {
            let (start, stop) =
                range.start.zip(range.stop).ok_or_else(|| invalid!("a loop's range needs both ends"))?;
            let value = range.step.checked_mul(iteration as i128).and_then(|offset| start.checked_add(offset));
            let value = value.filter(|&value| if range.step > 0 { value <= stop } else { value >= stop });
            let mistake = range.from_xor.then_some(LikelyMistake::Xor);
            Ok(value.map(|value| Value::Int(Int { value, mistake, ..Int::zero(0, true) })))
        }
        _ => Err(values.expected("a range, set, register or array to loop over")),
    }
}

/// Negative indices count from the end.
fn position(index: i128, of: &Value) -> Fallible<usize> {
    let length = of.as_slice().len() as i128;
    let position = if index < 0 { index + length } else { index };
    if (0..length).contains(&position) {
        Ok(position as usize)
    } else {
        Err(invalid!("index {index} is out of range for {}", of.describe()))
    }
}

/// The positions that a range or set selects, or `None` for a single index.
fn positions(selector: &Value, of: &Value) -> Fallible<Option<Vec<usize>>> {
    match selector {
        Value::Range(range) => {
            let (first, last) = if range.step > 0 { (0, -1) } else { (-1, 0) };
            let start = position(range.start.unwrap_or(first), of)?;
            let stop = range.stop.unwrap_or(last);
            // The end may lie past the register if the steps do not reach it.
            let overshoot =
                if range.step > 0 && stop > start as i128 { (stop - start as i128) % range.step } else { 0 };
            let stop = position(stop - overshoot, of)?;
            let stride = usize::try_from(range.step.unsigned_abs()).unwrap_or(usize::MAX);
            let positions: Vec<_> = if range.step > 0 {
                (start..=stop).step_by(stride).collect()
            } else {
                (stop..=start).rev().step_by(stride).collect()
            };
            if positions.is_empty() {
                return Err(invalid!("this range selects nothing"));
            }
            Ok(Some(positions))
        }
        Value::List(set) if selector.register().is_none() => {
            set.iter().map(|index| position(index.integer()?, of)).collect::<Result<_, _>>().map(Some)
        }
        _ => Ok(None),
    }
}

fn axes(selector: &Value) -> &[Value] {
    if let Value::Axes(axes) = selector { axes } else { std::slice::from_ref(selector) }
}

/// Whether a selector has a single index for each of its dimensions.
pub(crate) fn is_single(selector: &Value) -> bool {
    axes(selector).iter().all(|axis| matches!(axis, Value::Int(_)))
}

pub(crate) fn read(value: &Value, selector: &Value) -> Fallible<Value> {
    read_axes(value, axes(selector))
}

fn read_axes(value: &Value, axes: &[Value]) -> Fallible<Value> {
    let Some((selector, inner)) = axes.split_first() else { return Ok(value.clone()) };
    match value {
        Value::List(items) => match positions(selector, value)? {
            None => read_axes(&items[position(selector.integer()?, value)?], inner),
            Some(positions) => {
                // A set may repeat an index, so the result can be larger than its source.
                items[0].repeat(positions.len())?;
                positions.into_iter().map(|position| read_axes(&items[position], inner)).collect()
            }
        },
        Value::Int(_) | Value::Complement(_) | Value::Angle(_) => read_axes(&value.to_register()?, axes),
        _ => Err(invalid!("{} cannot be indexed", value.describe())),
    }
}

/// Carries out `target[selectors[0]][selectors[1]]… = value`, keeping the target's type.
///
/// It may be repeated after a `Fault::Needs`: whatever it has written by then is written again.
pub(crate) fn write(target: &mut Value, selectors: &[Value], value: &Value) -> Fallible {
    match selectors {
        [] => write_axes(target, &[], value),
        [selector] => write_axes(target, axes(selector), value),
        [selector, rest @ ..] => {
            let mut part = read(target, selector)?;
            write(&mut part, rest, value)?;
            write_axes(target, axes(selector), &part)
        }
    }
}

fn write_axes(target: &mut Value, axes: &[Value], value: &Value) -> Fallible {
    let Some((selector, inner)) = axes.split_first() else {
        *target = value.convert(target)?;
        return Ok(());
    };
    if target.items().is_none() {
        let mut bits = target.to_register()?;
        write_axes(&mut bits, axes, value)?;
        *target = bits.convert(target)?;
        return Ok(());
    }
    match positions(selector, target)? {
        None => {
            let position = position(selector.integer()?, target)?;
            write_axes(element_mut(target, position)?, inner, value)
        }
        Some(positions) => {
            let parts = value.convert(&read_axes(target, axes)?)?;
            let mut pairs = positions.into_iter().zip(parts.as_slice());
            pairs.try_for_each(|(position, part)| write_axes(element_mut(target, position)?, inner, part))
        }
    }
}

pub(crate) fn element_mut(list: &mut Value, position: usize) -> Fallible<&mut Value> {
    match list {
        Value::List(items) => Arc::make_mut(items).get_mut(position).ok_or_else(|| invalid!("no element {position}")),
        _ => Err(list.expected("a register or array")),
    }
}
