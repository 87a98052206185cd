//! The typed collectives. Each validates its own arguments, states its terms, and names its work.

mod agree;
mod all_to_all;
mod broadcast;
mod gather;
mod non_blocking;
mod reduce;
mod scatter;
mod split;
#[cfg(feature = "serde")]
mod values;

use crate::algorithms::Parts;

/// Checks that the buffer called `name` has `parts` times `each` elements.
#[inline]
pub(crate) fn expect_len(name: &str, len: usize, each: usize, parts: usize) -> Result<(), String> {
    match each.checked_mul(parts) {
        Some(needed) if needed == len => Ok(()),
        _ if parts == 1 => Err(format!("`{name}` has {len} elements, but {each} are needed")),
        _ => Err(format!("`{name}` has {len} elements, but {parts} ranks × {each} are needed")),
    }
}

/// Divides the buffer called `name` into `each` elements per rank.
#[inline]
fn even<T>(name: &str, len: usize, each: usize, ranks: usize) -> Result<Parts<'static>, String> {
    expect_len(name, len, each, ranks).map(|()| Parts::Even(each * size_of::<T>()))
}

/// Divides the buffer called `name` evenly among the ranks.
#[inline]
fn divided<T>(name: &str, len: usize, ranks: usize) -> Result<Parts<'static>, String> {
    match len.is_multiple_of(ranks) {
        true => Ok(Parts::Even(len / ranks * size_of::<T>())),
        false => Err(format!("`{name}` has {len} elements, which {ranks} ranks cannot share evenly")),
    }
}

/// Divides the buffer called `name` by `counts`.
#[inline]
fn counted<'a, T>(name: &str, len: usize, counts: &'a [usize], ranks: usize) -> Result<Parts<'a>, String> {
    let total: u128 = counts.iter().map(|&count| count as u128).sum();
    if counts.len() != ranks {
        Err(format!("there are {} counts for `{name}`, but {ranks} ranks", counts.len()))
    } else if total != len as u128 {
        Err(format!("`{name}` has {len} elements, but its counts add up to {total}"))
    } else {
        Ok(Parts::Counts(counts, size_of::<T>()))
    }
}

/// Cuts `joined` into one `Vec` per count.
fn unjoin<T: Clone>(joined: &[T], counts: &[usize]) -> Vec<Vec<T>> {
    (0..counts.len()).map(Parts::Counts(counts, 1).spans()).map(|span| joined[span].to_vec()).collect()
}

/// Joins one part per rank, and gives their lengths.
fn join<T: Clone>(parts: &[impl AsRef<[T]>]) -> (Vec<T>, Vec<usize>) {
    let parts: Vec<&[T]> = parts.iter().map(AsRef::as_ref).collect();
    (parts.concat(), parts.iter().map(|part| part.len()).collect())
}
