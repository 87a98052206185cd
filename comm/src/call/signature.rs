//! The *signature* of a call, which is all that must fit the other ranks' calls, and its hash, the *header*.

use allhands_transports::{Header, mix};

use crate::Operation;
use crate::base::{DataType, digest};

/// A number of elements for each rank.
#[derive(Clone, Copy)]
pub(crate) enum PerRank<'a> {
    All(usize),
    /// A count for one rank, and none for the others.
    Only(usize, usize),
    Each(&'a [usize]),
}

impl PerRank<'_> {
    pub const NONE: Self = Self::All(0);

    /// The count for `rank`, unless the list is too short.
    #[inline]
    pub(super) fn get(self, rank: usize) -> Option<usize> {
        match self {
            Self::All(count) => Some(count),
            Self::Only(only, count) => Some(if only == rank { count } else { 0 }),
            Self::Each(counts) => counts.get(rank).copied(),
        }
    }
}

/// The counts that ranks must agree on.
#[derive(Clone, Copy)]
pub(crate) enum Counts<'a> {
    /// One number, equal on all ranks.
    Same(usize),
    /// What each rank sends to another must be what that one expects from it.
    Pairs { sends: PerRank<'a>, expects: PerRank<'a> },
}

/// Everything about a call that must fit the other ranks' calls.
#[derive(Clone, Copy)]
pub(crate) struct Signature<'a> {
    pub data_type: DataType,
    pub on_device: bool,
    /// The name of the reduction.
    pub reduction: Option<&'static str>,
    pub root: Option<usize>,
    pub counts: Counts<'a>,
    /// The name and the text of one more value that must be equal.
    pub value: Option<(&'a str, &'a str)>,
}

impl<'a> Signature<'a> {
    pub const NONE: Self = Self {
        data_type: DataType::NONE,
        on_device: false,
        reduction: None,
        root: None,
        counts: Counts::Same(0),
        value: None,
    };

    /// For a call in which all ranks pass `count` elements of type `T`.
    #[inline]
    pub fn same<T: 'static>(count: usize) -> Self {
        Self::new(DataType::of::<T>(), Counts::Same(count))
    }

    #[inline]
    pub fn new(data_type: DataType, counts: Counts<'a>) -> Self {
        Self { data_type, counts, ..Self::NONE }
    }

    /// For a call that finds out the counts itself, and so cannot meet one that was given them.
    pub fn inferred<T: 'static>() -> Self {
        Self::same::<T>(0).with_form("inferring the counts")
    }

    /// Tells this call from others of its operation. Messages give `form` in brackets after that.
    #[inline]
    pub fn with_form(self, form: &'a str) -> Self {
        self.with_value(form, "")
    }

    #[inline]
    pub fn with_root(self, root: usize) -> Self {
        Self { root: Some(root), ..self }
    }

    #[inline]
    pub fn with_value(self, name: &'a str, value: &'a str) -> Self {
        Self { value: Some((name, value)), ..self }
    }

    /// The header of `rank`. Unless it is `valid`, it agrees with nobody.
    ///
    /// `same` is a hash of all that must be equal on all ranks. `sum` checks counts that differ by pair: a sender adds a
    /// hash of (from, to, count) and its receiver subtracts one, so the total over all ranks is zero if all pairs fit.
    #[inline]
    pub fn header(&self, operation: Operation, sequence: u64, rank: usize, size: usize, mut valid: bool) -> Header {
        let chain = |hash: u64, word: u64| mix(hash) ^ word;
        let mut same = chain(sequence << 9 | u64::from(self.on_device) << 8 | operation as u64, self.data_type.id);
        if let Some(reduction) = self.reduction {
            same = chain(same, digest(reduction.as_bytes()));
        }
        if let Some(root) = self.root {
            same = chain(same, root as u64);
        }
        if let Some((name, value)) = self.value {
            same = chain(chain(same, digest(name.as_bytes())), digest(value.as_bytes()));
        }
        let mut sum = 0u64;
        match self.counts {
            Counts::Same(count) => same = chain(same, count as u64),
            // Where every rank has all the counts, they go into `same`, which a host can check without the other hosts.
            Counts::Pairs { sends: PerRank::All(own), expects: PerRank::Each(list) }
            | Counts::Pairs { sends: PerRank::Each(list), expects: PerRank::All(own) } => {
                same = list.iter().fold(same, |hash, &count| chain(hash, count as u64));
                valid &= list.get(rank) == Some(&own);
            }
            Counts::Pairs { sends, expects } => {
                let term = |from: usize, to: usize, count: Option<usize>| {
                    mix(chain((from * size + to + 1) as u64, count.unwrap_or(0) as u64))
                };
                for peer in 0..size {
                    let (sent, expected) = (term(rank, peer, sends.get(peer)), term(peer, rank, expects.get(peer)));
                    sum = sum.wrapping_add(sent).wrapping_sub(expected);
                }
            }
        }
        Header { same, sum: if valid { sum } else { sum.wrapping_add(mix(!(rank as u64))) } }
    }
}
