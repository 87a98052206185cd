//! The results of a run, for people and as JSON.

use std::io::{self, Write};

use allhands_sim::{Circuit, Counts, Outcome};
use indexmap::IndexMap;
use serde::{Serialize, Serializer};

use crate::options::Job;

/// A chart shows at most this many outcomes, the most frequent.
const CHART_ROWS: usize = 16;
const CHART_COLUMNS: u128 = 40;

type Named<T> = IndexMap<String, T>;

#[derive(Serialize)]
pub struct Report {
    pub qubits: usize,
    pub ranks: usize,
    /// The results without a sweep, which stand at the top level, and those with one.
    #[serde(flatten)]
    pub only: Option<Run>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub runs: Vec<Run>,
    pub seconds: f64,
}

#[derive(Serialize)]
pub struct Run {
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    parameters: Named<f64>,
    seed: u64,
    #[serde(serialize_with = "counts", skip_serializing_if = "Counts::is_empty")]
    counts: Counts,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    expectations: Named<f64>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    expectation_errors: Named<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    energy: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    energy_error: Option<f64>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    gradient: Named<f64>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    marginal: Named<f64>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    marginal_errors: Named<f64>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    amplitudes: Named<[f64; 2]>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    most_likely: Named<f64>,
    bytes_exchanged: u64,
}

fn counts<S: Serializer>(counts: &Counts, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(counts.iter())
}

/// "1 qubit", "2 qubits".
pub fn plural(count: impl ToString, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

impl Report {
    /// On a terminal the counts are a short chart; elsewhere they are all listed, for other programs to read.
    pub fn write_text(&self, out: &mut dyn Write, terminal: bool) -> io::Result<()> {
        writeln!(out, "{} on {}, {:.3} s", plural(self.qubits, "qubit"), plural(self.ranks, "rank"), self.seconds)?;
        self.only.iter().try_for_each(|run| run.write_text(out, terminal))?;
        self.runs.iter().try_for_each(|run| writeln!(out).and_then(|()| run.write_text(out, terminal)))
    }
}

impl Run {
    /// `swept` has the values that tell this run from the others of a sweep.
    pub fn new(job: &Job, circuit: &Circuit, swept: &[(String, f64)], outcome: Outcome) -> Self {
        let observed = |values: Vec<f64>| job.observe.iter().map(|(text, _)| text.clone()).zip(values).collect();
        let amplitudes =
            job.amplitude.iter().zip(outcome.amplitudes).map(|((text, _), value)| (text.clone(), [value.re, value.im]));
        let by_value =
            |values: Vec<f64>| (0..).map(|value| format!("{value:00$b}", job.marginal.len())).zip(values).collect();
        let errors = outcome.standard_errors.unwrap_or_default();
        Self {
            parameters: swept.iter().cloned().collect(),
            seed: outcome.seed,
            counts: outcome.counts,
            expectations: observed(outcome.expectations),
            energy: outcome.energy,
            energy_error: errors.energy,
            expectation_errors: observed(errors.expectations),
            gradient: circuit.parameters().iter().cloned().zip(outcome.gradient).collect(),
            marginal: by_value(outcome.marginal),
            marginal_errors: by_value(errors.marginal),
            amplitudes: amplitudes.collect(),
            most_likely: outcome.most_likely.into_iter().collect(),
            bytes_exchanged: outcome.bytes_exchanged,
        }
    }

    fn write_text(&self, out: &mut dyn Write, terminal: bool) -> io::Result<()> {
        self.parameters.iter().try_for_each(|(name, value)| writeln!(out, "{name} = {value}"))?;
        let shots: u64 = self.counts.iter().map(|(_, shots)| shots).sum();
        if shots > 0 {
            writeln!(out, "{}, seed {}", plural(shots, "shot"), self.seed)?;
        }
        if terminal {
            self.write_chart(out, shots)?;
        } else {
            self.counts.iter().try_for_each(|(key, shots)| writeln!(out, "{key}\t{shots}"))?;
        }
        let estimate = |value: f64, error: Option<f64>| {
            error.map_or(format!("{value:.12}"), |error| format!("{value:.6} ± {error:.6}"))
        };
        for (string, &value) in &self.expectations {
            writeln!(out, "<{string}> = {}", estimate(value, self.expectation_errors.get(string).copied()))?;
        }
        self.energy.iter().try_for_each(|&energy| writeln!(out, "energy = {}", estimate(energy, self.energy_error)))?;
        self.gradient.iter().try_for_each(|(name, value)| writeln!(out, "d/d {name} = {value:.12}"))?;
        for (key, &value) in &self.marginal {
            writeln!(out, "marginal {key} = {}", estimate(value, self.marginal_errors.get(key).copied()))?;
        }
        self.amplitudes.iter().try_for_each(|(key, [re, im])| writeln!(out, "amplitude {key} = {re:e} {im:+e}i"))?;
        self.most_likely.iter().try_for_each(|(key, value)| writeln!(out, "probability {key} = {value:.6e}"))
    }

    fn write_chart(&self, out: &mut dyn Write, total: u64) -> io::Result<()> {
        let mut rows: Vec<_> = self.counts.iter().collect();
        rows.sort_by_key(|&(_, shots)| std::cmp::Reverse(shots));
        let hidden = rows.split_off(rows.len().min(CHART_ROWS));
        let Some(&(_, most)) = rows.first() else { return Ok(()) };
        rows.sort_unstable();
        for (key, shots) in rows {
            let bar = "█".repeat((u128::from(shots) * CHART_COLUMNS).div_ceil(most.into()) as usize);
            let (digits, percent) = (most.ilog10() as usize + 1, 100.0 * shots as f64 / total as f64);
            writeln!(out, "{key}  {shots:>digits$}  {percent:5.1}%  {bar}")?;
        }
        if !hidden.is_empty() {
            let shots = plural(hidden.iter().map(|row| row.1).sum::<u64>(), "shot");
            writeln!(out, "and {} with {shots}; --json lists all", plural(hidden.len(), "more outcome"))?;
        }
        Ok(())
    }
}

/// Prints `value` as JSON, or else as `text` writes it.
pub fn print(
    value: &impl Serialize,
    json: bool,
    text: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut out = io::BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let written = if json {
        serde_json::to_writer(&mut out, value).map_err(io::Error::from).and_then(|()| writeln!(out))
    } else {
        text(&mut out)
    };
    match written.and_then(|()| out.flush()) {
        // A reader such as `head` has seen enough.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}
