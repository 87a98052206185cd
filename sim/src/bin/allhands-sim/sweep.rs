//! Tables of parameter values: a header that names inputs of the circuit, then one run per row.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, bail, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};

pub type Assignment = (String, f64);

/// The rows of a CSV file, as assignments to some of `inputs`. Lines above the header are a title, and `skipping` hears
/// of columns that name no input.
pub fn rows(text: &str, inputs: &[String], skipping: impl Fn(&str)) -> Result<Vec<Vec<Assignment>>> {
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
    // The separator is the one under which a line first names an input.
    let tables = b",;\t".map(|separator| {
        let mut reader = ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .trim(Trim::All)
            .delimiter(separator)
            .from_reader(text.as_bytes());
        let records = reader.records().flatten().filter(|record| record.iter().any(|cell| !cell.is_empty()));
        records.skip_while(|record| record.iter().all(|cell| input(cell).is_none())).collect::<Vec<_>>()
    });
    let Some((header, records)) = tables.iter().find_map(|table| table.split_first()) else {
        ensure!(!inputs.is_empty(), "the circuit has no inputs to sweep");
        bail!("no line is a header that names the circuit's inputs ({})", inputs.join(", "));
    };
    let mut columns = BTreeMap::new();
    for (column, cell) in header.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
        match input(cell) {
            Some(number) => ensure!(
                columns.insert(number, column).is_none(),
                "line {}: there are two columns for `{cell}`",
                line(header)
            ),
            None => skipping(cell),
        }
    }
    ensure!(!records.is_empty(), "there are no rows below the header");
    let row = |record: &StringRecord| {
        // Under a comma, the digits after a decimal comma would be such a cell.
        if let Some(extra) = record.iter().skip(header.len()).find(|cell| !cell.is_empty()) {
            bail!("`{extra}` is in no column of the header; write numbers with a decimal point");
        }
        let value = |(&number, &column): (&usize, &usize)| {
            let name = &inputs[number];
            Ok((
                name.clone(),
                cell_number(record.get(column).unwrap_or_default()).with_context(|| format!("`{name}`"))?,
            ))
        };
        columns.iter().map(value).collect::<Result<_>>()
    };
    records.iter().map(|record| row(record).with_context(|| format!("line {}", line(record)))).collect()
}

fn line(record: &StringRecord) -> u64 {
    record.position().map_or(0, csv::Position::line)
}

/// A comma that survived the separator is a decimal comma, unless it could be marking thousands.
fn cell_number(cell: &str) -> Result<f64> {
    let thousands =
        |(whole, rest): (&str, &str)| rest.len() == 3 && !whole.trim_start_matches(['-', '+', '0']).is_empty();
    ensure!(
        !cell.split_once(',').is_some_and(thousands),
        "the comma in \"{cell}\" may mark decimals or thousands; write a point or nothing"
    );
    check_not_bits(cell)?;
    let value = cell.replacen(',', ".", 1).replace('−', "-").parse().ok().filter(|value: &f64| value.is_finite());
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
