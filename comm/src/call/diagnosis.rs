//! Explaining a mismatch. Ranks exchange their signatures in full only after their headers have differed.

use super::{Counts, PerRank, Signature};
use crate::base::{Key, memory_kind};
use crate::group::Group;
use crate::links::{group_ranks, list_ranks};
use crate::{Call, Disagreement, Error};

/// The fields of a rank's statement.
#[derive(Clone, Copy)]
enum Field {
    Operation,
    /// The operation, with its form or the name of its value.
    Form,
    Site,
    Key,
    DataType,
    Memory,
    Reduction,
    Root,
    ValueName,
    Value,
    Count,
    Sends,
    Expects,
    Problem,
}

const SEPARATOR: char = '\0';
/// The most bytes of a value that a message shows.
const EXCERPT: usize = 200;

impl Signature<'_> {
    /// This rank's *statement*: the signature as text, as [`Field`]s, with any `problem` in its own arguments.
    pub fn statement(&self, call: Call, key: Option<&Key>, size: usize, problem: Option<&str>) -> String {
        let list = |counts: PerRank<'_>| match counts {
            PerRank::Each(list) if list.len() != size => String::new(),
            _ => (0..size).filter_map(|rank| counts.get(rank)).map(|count| format!("{count} ")).collect(),
        };
        let (count, sends, expects) = match self.counts {
            Counts::Same(count) => (format!("{count} × {}", self.data_type.name), String::new(), String::new()),
            Counts::Pairs { sends, expects } => (String::new(), list(sends), list(expects)),
        };
        let (name, value) = self.value.unwrap_or_default();
        let fields = [
            call.operation.to_string(),
            if self.value.is_some() { format!("{} ({name})", call.operation) } else { call.operation.to_string() },
            call.place().to_string(),
            key.map_or_else(|| "no key".into(), |key| format!("the key {}", key.text)),
            self.data_type.name.into(),
            memory_kind(self.on_device).into(),
            self.reduction.unwrap_or_default().into(),
            self.root.map(|root| format!("root {root}")).unwrap_or_default(),
            name.into(),
            value.into(),
            count,
            sends,
            expects,
            problem.unwrap_or_default().into(),
        ];
        fields.map(|field| field.replace(SEPARATOR, "\\0")).join(&SEPARATOR.to_string())
    }
}

struct Statements<'a> {
    group: &'a Group,
    fields: Vec<Vec<&'a str>>,
}

/// What differs, the ranks that differ from the majority, and the sentence that says so.
type Finding = (Disagreement, Vec<usize>, String);

/// The form of `verb` for so many ranks.
fn conjugate(verb: &str, ranks: &[usize]) -> String {
    match (ranks.len(), verb.ends_with('s')) {
        (1, true) => format!("{verb}es"),
        (1, false) => format!("{verb}s"),
        _ => verb.into(),
    }
}

/// `value` or, if it is long, the part around where it first differs from `other`.
fn excerpt(value: &str, other: &str) -> String {
    if value.len() <= EXCERPT {
        return value.into();
    }
    let common = value.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
    let start = value.floor_char_boundary(common.saturating_sub(EXCERPT / 2));
    let end = value.floor_char_boundary(start + EXCERPT);
    let gap = |is_cut| if is_cut { "…" } else { "" };
    format!("{}{}{}", gap(start > 0), &value[start..end], gap(end < value.len()))
}

impl Statements<'_> {
    fn get(&self, rank: usize, field: Field) -> &str {
        self.fields[rank].get(field as usize).copied().unwrap_or_default()
    }

    /// Finds ranks that differ from the majority in `field`.
    fn compare(&self, what: Disagreement, field: Field, verb: &str) -> Option<Finding> {
        let mut groups = group_ranks((0..self.fields.len()).map(|rank| (rank, self.get(rank, field))));
        groups.sort_by_key(|(_, ranks)| std::cmp::Reverse(ranks.len()));
        let (majority, odd) = groups.split_first().filter(|(_, odd)| !odd.is_empty())?;
        let clause = |who: String, (value, ranks): &(&str, Vec<usize>)| {
            let suffix = match what {
                Disagreement::Operation => [" at ", self.get(ranks[0], Field::Site)],
                Disagreement::Value => [" as ", self.get(ranks[0], Field::ValueName)],
                _ => [""; 2],
            };
            let other = if *value == majority.0 { odd[0].0 } else { majority.0 };
            format!("{who} {} {}{}", conjugate(verb, ranks), excerpt(value, other), suffix.concat())
        };
        let clauses: Vec<String> = odd.iter().take(4).map(|group| clause(self.group.name(&group.1), group)).collect();
        let more = if odd.len() > clauses.len() { " and more ranks differ" } else { "" };
        let mut ranks: Vec<usize> = odd.iter().flat_map(|group| group.1.iter().copied()).collect();
        ranks.sort_unstable();
        Some((what, ranks, format!("{}{more}, but {}", clauses.join(", "), clause(list_ranks(&majority.1), majority))))
    }

    /// Finds senders whose counts are not those that their receivers expect.
    fn compare_pairs(&self) -> Option<Finding> {
        let lists = |field| -> Vec<Vec<&str>> {
            (0..self.fields.len()).map(|rank| self.get(rank, field).split_whitespace().collect()).collect()
        };
        let (sends, expects) = (lists(Field::Sends), lists(Field::Expects));
        let conflicts = |from: usize| {
            let counts = |to: usize| Some((to, (*sends[from].get(to)?, *expects[to].get(from)?)));
            group_ranks((0..sends.len()).filter_map(counts).filter(|(_, (sent, expected))| sent != expected))
        };
        let senders: Vec<usize> = (0..sends.len()).filter(|&from| !conflicts(from).is_empty()).collect();
        let from = *senders.first()?;
        let ((sent, expected), mut receivers) = conflicts(from).swap_remove(0);
        if receivers.len() > 1 {
            receivers.retain(|&to| to != from);
        }
        let mut detail = format!(
            "{} sends {sent} × {}, but {} {} {expected} from it",
            self.group.name(&[from]),
            self.get(from, Field::DataType),
            list_ranks(&receivers),
            conjugate("expect", &receivers),
        );
        if senders.len() > 1 {
            detail += &format!("; the counts from {} differ too", list_ranks(&senders[1..]));
        }
        Some((Disagreement::Count, senders, detail))
    }
}

/// Explains why the ranks that made `statements` do not agree. All ranks come to the same finding.
pub(crate) fn diagnose(group: &Group, call: Call, statements: &[String]) -> Error {
    let all = Statements { group, fields: statements.iter().map(|text| text.split(SEPARATOR).collect()).collect() };
    let comparisons = [
        (Disagreement::Operation, Field::Operation, "call"),
        (Disagreement::Operation, Field::Form, "call"),
        (Disagreement::Key, Field::Key, "give"),
        (Disagreement::ElementType, Field::DataType, "pass"),
        (Disagreement::Memory, Field::Memory, "pass"),
        (Disagreement::Reduction, Field::Reduction, "use"),
        (Disagreement::Root, Field::Root, "name"),
        (Disagreement::Value, Field::Value, "give"),
        (Disagreement::Count, Field::Count, "pass"),
    ];
    let finding = comparisons.into_iter().find_map(|(what, field, verb)| all.compare(what, field, verb));
    let at_fault = (0..statements.len()).find(|&rank| !all.get(rank, Field::Problem).is_empty());
    match (finding.or_else(|| all.compare_pairs()), at_fault) {
        (Some((what, ranks, detail)), _) => Error::Mismatch { call, what, ranks, detail },
        (None, Some(rank)) => {
            let problem = all.get(rank, Field::Problem);
            let alike: Vec<usize> = (0..statements.len()).filter(|&r| all.get(r, Field::Problem) == problem).collect();
            Error::InvalidArgument { call, rank, detail: format!("on {}, {problem}", group.name(&alike)) }
        }
        (None, None) => {
            let detail = format!("ranks give different sizes to the type {}", all.get(0, Field::DataType));
            Error::Mismatch { call, what: Disagreement::ElementType, ranks: Vec::new(), detail }
        }
    }
}
