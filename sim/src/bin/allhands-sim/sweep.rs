//! Tables of parameter values: a header that names inputs of the circuit, then one run per row.

use std::collections::{BTreeMap, HashMap};

use allhands_sim::table::{Row, Table};
use anyhow::{Context, Result, bail, ensure};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

pub type Assignment = (String, f64);

/// The rows of a CSV file, as assignments to some of `inputs`. `warn` hears of columns and rows that are skipped.
pub fn rows(text: &str, inputs: &[String], warn: impl Fn(&str)) -> Result<Vec<Vec<Assignment>>> {
    ensure!(!inputs.is_empty(), "the circuit has no inputs to sweep");
    ensure!(!text.contains('\0'), "this is not UTF-8 text; it may be UTF-16 or a workbook, so save it as CSV in UTF-8");
    // Letter case matters only between inputs that differ in nothing else.
    let exact: HashMap<&str, usize> = inputs.iter().map(String::as_str).zip(0..).collect();
    let mut loose = HashMap::new();
    for (number, name) in inputs.iter().enumerate() {
        loose.entry(name.to_lowercase()).and_modify(|only| *only = None).or_insert(Some(number));
    }
    let input = |cell: &str| {
        // NumPy's `savetxt` starts its header with `#`.
        let name = cell.trim_start_matches(['#', ' ']);
        exact.get(name).copied().or_else(|| *loose.get(&name.to_lowercase())?)
    };
    let table = Table::find(text, |row| row.cells.iter().filter_map(|cell| input(cell)).count())
        .with_context(|| format!("no line is a header that names the circuit's inputs ({})", inputs.join(", ")))?;

    let (mut columns, width) = (BTreeMap::new(), table.header.cells.len());
    for (column, cell) in table.header.cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
        match input(cell) {
            Some(number) => ensure!(
                columns.insert(number, column).is_none(),
                table.header.error(format!("there are two columns for `{cell}`"))
            ),
            None => warn(&format!("the column `{cell}` is skipped, as the circuit has no such input")),
        }
    }
    // A comment that has a number for every input might instead be a row with a label such as `#2`.
    let is_whole = |row: &Row| columns.values().all(|&column| value(&row.cell(column).replace(',', ".")).is_ok());
    for row in table.body.iter().filter(|row| row.is_comment() && is_whole(row)) {
        warn(&format!("line {} of the sweep is skipped, as `{}` starts a comment", row.line, row.cell(0)));
    }

    if let Some(row) = table.above.iter().find(|row| !row.is_comment() && is_whole(row)) {
        bail!(row.error("this may be a row or a title; move it below the header, or start it with `#`"));
    }
    // Files from NumPy that were joined have their later headers as comments.
    let named = |row: &Row| (0..).zip(&row.cells).filter_map(|(column, cell)| Some((input(cell)?, column))).collect();
    let reorders = |other: BTreeMap<usize, usize>| other.keys().eq(columns.keys()) && other != columns;
    if let Some(row) = table.body.iter().find(|row| row.is_comment() && reorders(named(row))) {
        bail!(row.error("this header has its columns in another order than the first; split the file here"));
    }

    let rows = table.into_rows(&Vec::from_iter(columns.values().copied()))?;
    ensure!(!rows.is_empty(), "there are no rows below the header");
    let assignments = |row: &Row| {
        // Under a comma, the digits after a decimal comma would be such a cell.
        if let Some(extra) = row.cells.iter().skip(width).find(|cell| !cell.is_empty()) {
            bail!("`{extra}` is in no column of the header; write numbers with a decimal point");
        }
        let assignment = |(&number, &column): (&usize, &usize)| {
            let name = &inputs[number];
            Ok((name.clone(), value(row.cell(column)).with_context(|| format!("`{name}`"))?))
        };
        columns.iter().map(assignment).collect::<Result<_>>()
    };
    rows.iter().map(|row| assignments(row).with_context(|| format!("line {}", row.line))).collect()
}

/// The seed of one row, which is unrelated to that of any other row or sweep. It is below 2^53, so that any JSON reader
/// returns it whole.
pub fn row_seed(seed: u64, row: usize) -> u64 {
    let mut generator = ChaCha8Rng::seed_from_u64(seed);
    generator.set_stream(row as u64);
    generator.next_u64() >> 11
}

fn value(cell: &str) -> Result<f64> {
    check_not_bits(cell)?;
    let value = cell.parse().ok().filter(|value: &f64| value.is_finite());
    value.with_context(|| format!("\"{cell}\" is not a plain number such as -1200.25"))
}

/// Bits such as `0011` would be read as eleven. Those that start with 1 overflow their register, and are refused there.
pub fn check_not_bits(text: &str) -> Result<()> {
    let text = text.trim();
    match u64::from_str_radix(text, 2) {
        Ok(value @ 2..) if text.starts_with('0') => {
            bail!("{text} may be binary or decimal; write {value} or {}", text.trim_start_matches('0'))
        }
        _ => Ok(()),
    }
}
