//! What a rank says about its call, and the header that stands for it.

mod diagnosis;

use allhands_transports::{Header, mix};

pub(crate) use diagnosis::{diagnose, memory_kind};

use crate::Operation;

/// A 64-bit digest of `bytes` (FNV-1a). It folds to a constant for a constant.
#[inline]
pub(crate) fn digest(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}

/// An element type, known by its name so that separately built programs agree on it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Element {
    pub name: &'static str,
    pub id: u64,
    pub size: usize,
}

impl Element {
    #[inline]
    pub fn of<T>() -> Self {
        let name = std::any::type_name::<T>();
        // Eight bytes at a time, since this runs in every call where the compiler does not fold it.
        let (words, rest) = name.as_bytes().as_chunks::<8>();
        let id = words.iter().fold(digest(rest), |hash, word| mix(hash ^ u64::from_le_bytes(*word)));
        Self { name, id: id.wrapping_add(size_of::<T>() as u64), size: size_of::<T>() }
    }
}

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
    fn get(self, rank: usize) -> Option<usize> {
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
pub(crate) struct Terms<'a> {
    pub element: Element,
    pub on_device: bool,
    pub reduction: Option<&'static str>,
    pub root: Option<usize>,
    pub counts: Counts<'a>,
    /// The name and the text of one more value that must be equal.
    pub value: Option<(&'a str, &'a str)>,
}

impl<'a> Terms<'a> {
    pub const NONE: Self = Self {
        element: Element { name: "", id: 0, size: 0 },
        on_device: false,
        reduction: None,
        root: None,
        counts: Counts::Same(0),
        value: None,
    };

    #[inline]
    pub fn same<T>(count: usize) -> Self {
        Self { element: Element::of::<T>(), counts: Counts::Same(count), ..Self::NONE }
    }

    #[inline]
    pub fn pairs<T>(sends: PerRank<'a>, expects: PerRank<'a>) -> Self {
        Self { element: Element::of::<T>(), counts: Counts::Pairs { sends, expects }, ..Self::NONE }
    }

    /// For a call that finds out the counts itself, and so cannot meet one that was given them.
    pub fn inferred<T>() -> Self {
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
    #[inline]
    pub fn header(&self, operation: Operation, sequence: u64, rank: usize, size: usize, mut valid: bool) -> Header {
        let chain = |hash: u64, word: u64| mix(hash) ^ word;
        let mut same = chain(sequence << 9 | u64::from(self.on_device) << 8 | operation as u64, self.element.id);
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
            // Where every rank has the whole list, a host's ranks can be checked without the other hosts'.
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
