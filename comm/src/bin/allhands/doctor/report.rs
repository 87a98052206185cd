//! What the doctor has found, as text and as JSON.

use std::fmt;

use allhands::inspect::{PathRange, group_ranks, list_ranks};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::facts;

/// The text lists so many hosts, variants of one topic, or runs of ranks. The JSON has them all.
const LISTED: usize = 8;
const WIDTH: usize = 116;
const INDENT: usize = 26;

/// How a check went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    /// Something is not there or not used, and nothing suffers.
    Absent,
    Warning,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Finding {
    pub topic: String,
    pub status: Status,
    pub detail: String,
    /// What to do about it.
    pub advice: String,
    /// The ranks that found it, or none if it is about the whole job.
    pub ranks: Vec<usize>,
}

impl Finding {
    pub fn new(topic: &str, status: Status, detail: impl Into<String>) -> Self {
        Self { topic: topic.into(), status, detail: detail.into(), advice: String::new(), ranks: Vec::new() }
    }

    pub fn ok(topic: &str, detail: impl Into<String>) -> Self {
        Self::new(topic, Status::Ok, detail)
    }

    pub fn failed(topic: &str, detail: impl Into<String>) -> Self {
        Self::new(topic, Status::Failed, detail)
    }

    pub fn advising(self, advice: impl Into<String>) -> Self {
        Self { advice: advice.into(), ..self }
    }

    /// Joins the findings of each rank, so that equal ones stand once. Topics keep their order.
    pub fn merge(by_rank: Vec<Vec<Self>>) -> Vec<Self> {
        let size = by_rank.len();
        let all = by_rank.into_iter().enumerate().flat_map(|(rank, own)| own.into_iter().map(move |one| (rank, one)));
        let with_ranks =
            |(one, ranks): (Self, Vec<_>)| Self { ranks: if ranks.len() < size { ranks } else { Vec::new() }, ..one };
        let mut merged: Vec<Self> = group_ranks(all).into_iter().map(with_ranks).collect();
        let topics: Vec<String> = merged.iter().map(|finding| finding.topic.clone()).collect();
        merged.sort_by_cached_key(|finding| topics.iter().position(|topic| *topic == finding.topic));
        merged
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Report {
    pub launcher: String,
    /// Unknown if start-up failed and the launcher does not tell.
    pub size: Option<usize>,
    pub hosts: Vec<(String, Vec<usize>)>,
    pub findings: Vec<Finding>,
    /// By operation.
    pub paths: Vec<(String, Vec<PathRange>)>,
    /// All ranks have this report.
    pub is_shared: bool,
    pub wants_mpi_trial: bool,
    /// The topic and the description of a step that has yet to return.
    pub pending: Option<(String, String)>,
}

impl Report {
    /// What this rank can tell without the others.
    pub fn alone() -> Self {
        let start = facts::Start::detect();
        let own = |finding| Finding { ranks: vec![start.rank], ..finding };
        let findings = facts::of_this_rank(&start).into_iter().chain(facts::cma_alone()).map(own).collect();
        Self { launcher: start.launcher.into(), size: start.size, findings, ..Self::default() }
    }

    pub fn with(mut self, finding: Finding) -> Self {
        self.findings.push(finding);
        self
    }

    pub fn awaiting(&self, topic: &str, step: &str) -> Self {
        Self { pending: Some((topic.into(), step.into())), is_shared: false, wants_mpi_trial: false, ..self.clone() }
    }

    /// The report after the pending step has not returned, for the reason `ending`.
    pub fn interrupted(mut self, ending: &str) -> Self {
        let (topic, step) = self.pending.take().unwrap_or_default();
        self.with(Finding::failed(&topic, format!("while {step}, {ending}")).advising(facts::after_a_failure()))
    }

    fn count(&self, status: Status) -> usize {
        self.findings.iter().filter(|finding| finding.status == status).count()
    }

    pub fn to_json(&self) -> Value {
        let step = |(from, path, reason): &(_, _, _)| json!({"from_bytes": from, "path": path, "reason": reason});
        json!({
            "ok": self.count(Status::Failed) == 0,
            "version": env!("CARGO_PKG_VERSION"),
            "launcher": self.launcher,
            "ranks": self.size,
            "hosts": self.hosts.iter().map(|(name, ranks)| json!({"name": name, "ranks": ranks})).collect::<Value>(),
            "findings": self.findings,
            "paths": self.paths.iter().map(|(name, steps)| (name.clone(), steps.iter().map(step).collect::<Value>())).collect::<Value>(),
        })
    }
}

pub(super) fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(super) fn in_short(ranks: &[usize]) -> String {
    let listed = ranks.chunk_by(|a, b| a + 1 == *b).take(LISTED).map(<[_]>::len).sum();
    list_ranks(&ranks[..listed])
        + &if listed < ranks.len() { format!(" and {} more", ranks.len() - listed) } else { String::new() }
}

/// Writes `text` after `label`, in lines that are indented alike.
fn row(f: &mut fmt::Formatter<'_>, label: &str, text: &str) -> fmt::Result {
    write!(f, "{label:<0$}", INDENT - 1)?;
    let mut column = INDENT;
    for word in text.split_whitespace() {
        if column > INDENT && column + word.len() > WIDTH {
            write!(f, "\n{:1$}", "", INDENT - 1)?;
            column = INDENT;
        }
        write!(f, " {word}")?;
        column += word.len() + 1;
    }
    writeln!(f)
}

fn size_name(bytes: usize) -> String {
    let unit = [(30, "G"), (20, "M"), (10, "K")].into_iter().find(|(bits, _)| bytes.trailing_zeros() >= *bits);
    unit.map_or(bytes.to_string(), |(bits, name)| format!("{}{name}", bytes >> bits))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks = self.size.map_or("an unknown number of ranks".into(), |size| plural(size, "rank"));
        let hosts =
            if self.hosts.is_empty() { String::new() } else { format!(" on {}", plural(self.hosts.len(), "host")) };
        writeln!(f, "allhands {}: {ranks}{hosts}, started by {}\n", env!("CARGO_PKG_VERSION"), self.launcher)?;
        for (name, ranks) in self.hosts.iter().take(LISTED) {
            row(f, &format!("  {name}"), &in_short(ranks))?;
        }
        if self.hosts.len() > LISTED {
            writeln!(f, "  and {} more, which --json lists", self.hosts.len() - LISTED)?;
        }
        if !self.hosts.is_empty() {
            writeln!(f)?;
        }
        for topic in self.findings.chunk_by(|a, b| (&a.topic, a.status) == (&b.topic, b.status)) {
            for Finding { topic, status, detail, advice, ranks } in topic.iter().take(LISTED) {
                let who = if ranks.is_empty() { String::new() } else { in_short(ranks) + ": " };
                let status = ["ok", "absent", "warning", "FAILED"][*status as usize];
                row(f, &format!("  {status:<9}{topic}"), &format!("{who}{detail}"))?;
                if !advice.is_empty() {
                    row(f, "", &format!("To do: {advice}"))?;
                }
            }
            if topic.len() > LISTED {
                row(f, "", &format!("and {} more, which --json lists", topic.len() - LISTED))?;
            }
        }
        let describe = |(from, path, reason): &PathRange| {
            let from = if *from == 0 { String::new() } else { format!("from {} ", size_name(*from)) };
            format!("{from}{path}{}", if reason == "built in" { String::new() } else { format!(" ({reason})") })
        };
        let lines = self.paths.iter().map(|(_, steps)| steps.iter().map(describe).collect::<Vec<_>>().join(", "));
        for (index, (line, operations)) in group_ranks(lines.enumerate()).into_iter().enumerate() {
            let names: Vec<&str> = operations.into_iter().map(|operation| &*self.paths[operation].0).collect();
            write!(f, "{}", if index == 0 { "\n" } else { "" })?;
            row(f, if index == 0 { "  paths, by bytes" } else { "" }, &format!("{}: {line}", names.join(", ")))?;
        }
        match (self.count(Status::Failed), self.count(Status::Warning)) {
            (0, 0) => writeln!(f, "\nAll is well."),
            (0, warnings) => writeln!(f, "\nThe job works, with {}.", plural(warnings, "warning")),
            (failures, _) => writeln!(f, "\n{} failed.", plural(failures, "check")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn five_hundred_ranks_fit_one_screen_and_the_odd_one_stands_out() {
        let of_rank = |rank| {
            let library = Finding::ok("mpi", if rank == 317 { "another" } else { "the usual" });
            vec![library, Finding::ok("cores", format!("{}", rank % 4)), Finding::ok("own", format!("{rank}"))]
        };
        let report = Report {
            size: Some(500),
            hosts: (0..125).map(|host| (format!("node{host}"), (4 * host..4 * host + 4).collect())).collect(),
            findings: Finding::merge((0..500).map(of_rank).collect()),
            ..Report::default()
        };
        let text = report.to_string();
        assert!(text.lines().count() < 35 && text.lines().all(|line| line.len() <= WIDTH), "{text}");
        assert!(text.contains("ranks 0-316, 318-499: the usual\n") && text.contains("rank 317: another\n"), "{text}");
    }
}
