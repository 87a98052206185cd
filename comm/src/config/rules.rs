//! The text of path rules and tuning tables.

use std::fmt;
use std::ops::Range;

use super::{Algorithm, Transport};
use crate::Operation;

/// `operation[:from..to]=transport[/algorithm]`
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rule {
    /// None for `*`.
    pub operation: Option<Operation>,
    pub bytes: Range<usize>,
    /// None for `auto`.
    pub transport: Option<Transport>,
    pub algorithm: Option<Algorithm>,
}

impl Rule {
    pub fn everything(transport: Transport) -> Self {
        Self { operation: None, bytes: 0..usize::MAX, transport: Some(transport), algorithm: None }
    }

    fn parse(text: &str) -> Result<Self, String> {
        let (calls, path) = text.rsplit_once('=').ok_or("a rule looks like all_reduce:..64K=shm")?;
        let (operation, sizes) = calls.split_once(':').unwrap_or((calls, ".."));
        let (from, to) = sizes.split_once("..").ok_or("sizes look like 4K..1M, ..64K or 1M..")?;
        let end = match to.trim().strip_prefix('=') {
            Some(last) => parse_size(last, usize::MAX)?.saturating_add(1),
            None => parse_size(to, usize::MAX)?,
        };
        let bytes = parse_size(from, 0)?..end;
        if bytes.is_empty() {
            return Err("no size is in that range".into());
        }
        let (transport, algorithm) = path.split_once('/').map_or((path, None), |(first, second)| (first, Some(second)));
        Ok(Self {
            operation: if operation.trim() == "*" { None } else { Some(parse_operation(operation)?) },
            bytes,
            transport: Transport::parse_or_auto(transport)?,
            algorithm: algorithm.map(str::parse).transpose()?,
        })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let end = if self.bytes.end == usize::MAX { String::new() } else { self.bytes.end.to_string() };
        let (operation, transport) = (self.operation.map(Operation::name), self.transport.map(Transport::name));
        write!(f, "{}:{}..{end}={}", operation.unwrap_or("*"), self.bytes.start, transport.unwrap_or("auto"))?;
        self.algorithm.map_or(Ok(()), |algorithm| write!(f, "/{algorithm}"))
    }
}

impl Transport {
    /// Reads a transport's name, or `auto` as none.
    pub(crate) fn parse_or_auto(text: &str) -> Result<Option<Self>, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(None),
            _ => text.parse().map(Some).map_err(|error| format!("{error}, auto")),
        }
    }
}

/// Reads the name of an operation that has a path of its own.
fn parse_operation(text: &str) -> Result<Operation, String> {
    let routed = Operation::WITH_PATHS;
    text.parse().ok().filter(|operation| routed.contains(operation)).ok_or_else(|| {
        let names: Vec<&str> = routed.iter().map(|operation| operation.name()).collect();
        format!("`{}` is no operation with a path; use one of {}, *", text.trim(), names.join(", "))
    })
}

/// Reads a number of bytes such as `4096`, `64K` or `2 MiB`. The units are powers of 1024.
pub(crate) fn parse_size(text: &str, if_empty: usize) -> Result<usize, String> {
    let text = text.trim();
    if text.is_empty() {
        return Ok(if_empty);
    }
    let size = parse_size::Config::new().with_binary().parse_size(text).ok().and_then(|size| size.try_into().ok());
    size.ok_or_else(|| format!("`{text}` is no size; write 4096, 64K, 2M or 1G"))
}

/// Reads rules that commas, semicolons or line ends separate.
pub(crate) fn parse_rules(text: &str) -> Result<Vec<Rule>, String> {
    let rules = text.split([',', ';', '\n', '\r']).map(str::trim).filter(|rule| !rule.is_empty());
    rules.map(|rule| Rule::parse(rule).map_err(|error| format!("in `{rule}`: {error}"))).collect()
}

/// Rules for communicators of given numbers of ranks and hosts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tuning(Vec<((usize, usize), Vec<Rule>)>);

impl Tuning {
    /// Reads sections that start with `[ranks=R hosts=H]` and hold rules. `#` starts a comment.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut sections: Vec<((usize, usize), Vec<Rule>)> = Vec::new();
        let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
        for (index, line) in lines.enumerate() {
            let line = line.split('#').next().unwrap_or_default().trim();
            let locate = |error: &str| format!("line {}: {error}", index + 1);
            match (parse_heading(line), sections.last_mut()) {
                _ if line.is_empty() => {}
                (Some(size), _) => sections.push((size, Vec::new())),
                (None, Some(section)) if !line.starts_with('[') => {
                    section.1.extend(parse_rules(line).map_err(|error| locate(&error))?);
                }
                (None, _) => return Err(locate("expected a heading such as [ranks=4 hosts=1], or a # comment")),
            }
        }
        if sections.is_empty() {
            Err("it holds no table; `allhands tune` writes one".into())
        } else {
            Ok(Self(sections))
        }
    }

    /// What is amiss if there is a table, but no section for so many ranks and hosts.
    pub fn gap(&self, ranks: usize, hosts: usize) -> Option<String> {
        let is_missing = !self.0.is_empty() && self.0.iter().all(|section| section.0 != (ranks, hosts));
        is_missing.then(|| format!("the table of ALLHANDS_TUNING has no section [ranks={ranks} hosts={hosts}]"))
    }

    /// The rules of the last section for so many ranks and hosts.
    pub fn rules_for(&self, ranks: usize, hosts: usize) -> &[Rule] {
        self.0.iter().rfind(|section| section.0 == (ranks, hosts)).map_or(&[], |section| &section.1)
    }
}

fn parse_heading(line: &str) -> Option<(usize, usize)> {
    let inner = line.strip_prefix('[')?.strip_suffix(']')?.to_ascii_lowercase();
    match inner.split([' ', '\t', '=', ',']).filter(|word| !word.is_empty()).collect::<Vec<_>>()[..] {
        ["ranks", ranks, "hosts", hosts] => Some((ranks.parse().ok()?, hosts.parse().ok()?)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn normal(text: &str) -> Vec<String> {
        parse_rules(text).unwrap().iter().map(Rule::to_string).collect()
    }

    #[test]
    fn case_and_spaces_do_not_matter() {
        let rules = normal(" All_Reduce : ..64k = SHM ,, all_to_all=mpi; *:1 MiB..=2M=auto / Tree ");
        assert_eq!(rules, ["all_reduce:0..65536=shm", "all_to_all:0..=mpi", "*:1048576..2097153=auto/tree"]);
        assert_eq!(normal(&rules.join(",")), rules);
    }

    #[test]
    fn a_misspelling_gets_the_valid_names() {
        for (text, hint) in [
            ("allreduce=shm", "all_reduce, reduce_scatter"),
            ("barrier=smh", "shm, cma, threads, mpi, nccl, ipc, pinned, custom, auto"),
            ("reduce=shm/ring", "direct, split, tree"),
            ("reduce:1X..=shm", "64K"),
            ("reduce:2M..1M=shm", "no size is in that range"),
            ("reduce", "looks like"),
        ] {
            assert!(parse_rules(text).unwrap_err().contains(hint), "{text}");
        }
    }

    #[test]
    fn a_table_reads_the_same_however_it_was_saved() {
        let clean = Tuning::parse("[ranks=2 hosts=1]\nreduce=shm\n").unwrap();
        assert_eq!(clean.rules_for(2, 1).len(), 1);
        assert!(clean.rules_for(3, 1).is_empty());
        for text in
            ["\u{feff}# title\r\n[Ranks = 2, Hosts = 1]\r\n\r\n REDUCE=shm # fast", "[ranks=2 hosts=1]\rreduce=shm\r"]
        {
            assert_eq!(Tuning::parse(text).unwrap(), clean);
        }
        assert!(Tuning::parse("reduce=shm").unwrap_err().starts_with("line 1"));
    }
}
