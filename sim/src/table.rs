//! Tables as people type them and spreadsheets save them: CSV with any usual separator, titles and decimal commas.
//!
//! Hamiltonians and the command's sweeps are read through it, and a program can read its own tables by the same rules.
//! What the columns mean is left to the caller.
//!
//! ```
//! use allhands_sim::table::Table;
//!
//! let table = Table::find("My sweep\nrun;theta\n1;0,25", |row| usize::from(row.cell(1) == "theta")).unwrap();
//! assert_eq!(table.into_rows(&[1])?[0].cell(1), "0.25");
//! # Ok::<(), allhands_sim::table::RowError>(())
//! ```

use std::cmp::Reverse;
use std::collections::HashSet;

const SEPARATORS: [u8; 3] = *b",;\t";

/// What is wrong with a row.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct RowError {
    pub(crate) line: usize,
    pub(crate) message: String,
}

/// A row that is not empty.
#[derive(Default)]
pub struct Row {
    /// Where it starts, counted from 1.
    pub line: usize,
    /// Without their quotes and the spaces around them.
    pub cells: Vec<String>,
    /// The row as it was written.
    pub(crate) text: String,
}

impl Row {
    /// The cell in this column, counted from 0. Cells that the row lacks are empty.
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", String::as_str)
    }

    /// Whether it starts with `#`, `//` or `%`.
    pub fn is_comment(&self) -> bool {
        self.filled().next().is_some_and(|cell| starts_comment(cell) || cell.starts_with('%'))
    }

    /// Puts the row's line before `message`.
    pub fn error(&self, message: impl Into<String>) -> RowError {
        RowError { line: self.line, message: message.into() }
    }

    /// The cells that are not empty.
    pub(crate) fn filled(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().map(String::as_str).filter(|cell| !cell.is_empty())
    }

    pub(crate) fn has_number(&self) -> bool {
        let mut with_digits = self.filled().filter(|cell| cell.contains(|c: char| c.is_ascii_digit()));
        with_digits
            .any(|cell| cell.trim_matches(['(', ')']).replace(',', ".").parse::<num_complex::Complex64>().is_ok())
    }
}

/// A text, divided at its header.
pub struct Table {
    separator: char,
    /// Titles and comments.
    pub above: Vec<Row>,
    /// The names of the columns.
    pub header: Row,
    /// The rows below the header, with those that are comments.
    pub body: Vec<Row>,
}

impl Table {
    /// Finds the header, and the separator under which it is one. `known` counts the columns that a row names.
    pub fn find(text: &str, known: impl Fn(&Row) -> usize) -> Option<Self> {
        let text = normalised(text);
        // A title or a comment may name a column too. NumPy writes its header as the last comment above the numbers.
        let score = |row: &Row| match row.is_comment() {
            true => (false, known(row), row.line as isize),
            false => (true, known(row), -(row.line as isize)),
        };
        let is_data = |row: &Row| !row.is_comment() && row.has_number();
        let table = |separator: u8| {
            let mut above = read_rows(&text, separator);
            let first = above.iter().position(|row| known(row) > 0)?;
            let end = first + above[first..].iter().take_while(|row| !is_data(row)).count().max(1);
            let best = (first..end).filter(|&row| known(&above[row]) > 0).max_by_key(|&row| score(&above[row]))?;
            let body = above.split_off(best + 1);
            Some(Self { separator: separator.into(), header: above.pop()?, above, body })
        };
        // Excel's line `sep=;` settles a tie.
        let declared = text.trim_start_matches('"').strip_prefix("sep=").and_then(|rest| rest.bytes().next());
        let separators = declared.filter(u8::is_ascii).into_iter().chain(SEPARATORS);
        separators.filter_map(table).min_by_key(|table| Reverse(score(&table.header)))
    }

    /// The rows that hold data, with decimal points in the columns of `numbers`. Whatever could be read as other
    /// numbers, or as other rows, is refused.
    pub fn into_rows(mut self, numbers: &[usize]) -> Result<Vec<Row>, RowError> {
        self.above.iter().chain([&self.header]).chain(&self.body).try_for_each(|row| self.check_quotes(row))?;
        // Files that were joined repeat their header.
        self.body.retain(|row| !row.is_comment() && row.cells != self.header.cells);
        if self.separator == ',' {
            self.check_commas(numbers)?;
        }
        use_points(&mut self.body, numbers)?;
        Ok(self.body)
    }

    /// A cell in quotes may span lines, so a stray quote would hide the rows after it.
    fn check_quotes(&self, row: &Row) -> Result<(), RowError> {
        // A row whose last cells are left out may be a lone number.
        let is_row = |line: &str| {
            line.contains(self.separator) && line.contains(|c: char| c.is_ascii_digit())
                || is_number(&line.trim().replace(',', "."))
        };
        if row.text.lines().skip(1).any(is_row) {
            return Err(row.error("a quote that opens here takes in the rows below; close it on this line"));
        }
        Ok(())
    }

    /// Under the header `theta,label`, the row `0,5` may be two cells, or one half with the label left out.
    fn check_commas(&self, numbers: &[usize]) -> Result<(), RowError> {
        // With no column to spare, a decimal comma makes the row too long, which the callers refuse.
        let Some(last) = numbers.iter().max().filter(|&last| last + 1 < self.header.cells.len()) else { return Ok(()) };
        // A decimal comma pushes digits past the last column that is read.
        let spills = |row: &&Row| is_number(row.cell(last + 1));
        // A row with a decimal point shows that a number belongs there, in rows of its length.
        let has_point = |row: &&Row| row.filled().any(|cell| cell.contains('.') && is_number(cell));
        let proven_lengths: HashSet<_> =
            self.body.iter().filter(spills).filter(has_point).map(|row| row.cells.len()).collect();
        // pandas, known by its nameless column of row numbers, leaves no cell out.
        let from_pandas = |row: &Row| self.header.cells.first().is_some_and(String::is_empty) && is_digits(row.cell(0));
        for row in self
            .body
            .iter()
            .filter(spills)
            .filter(|row| !proven_lengths.contains(&row.cells.len()) && !from_pandas(row))
        {
            // A space or a quote beside a comma shows that it is a separator, so the cells must touch in the text.
            let written = row.text.split(',');
            let touching: HashSet<_> =
                written.clone().map(str::trim_start).zip(written.skip(1).map(str::trim_end)).collect();
            let mut pairs = numbers.iter().map(|&column| (row.cell(column), row.cell(column + 1)));
            if let Some((whole, fraction)) =
                pairs.find(|pair| touching.contains(pair) && may_be_one_number(pair.0, pair.1))
            {
                return Err(row.error(format!(
                    "`{whole},{fraction}` may be one number or two cells; write {whole}.{fraction} for one, or \
                     {whole}.0,{fraction} for two"
                )));
            }
        }
        Ok(())
    }
}

/// Without a byte-order mark, and with one kind of line end and of minus sign.
pub(crate) fn normalised(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n").replace('−', "-")
}

/// Whether `text` starts with `#` or `//`, other than as a failed formula.
pub(crate) fn starts_comment(text: &str) -> bool {
    text.starts_with("//") || text.starts_with('#') && !is_failed_formula(text)
}

/// Whether `text` starts with what a spreadsheet writes in place of a value that it could not compute.
pub(crate) fn is_failed_formula(text: &str) -> bool {
    const FAILURES: [&str; 9] =
        ["#N/A", "#CALC!", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#SPILL!", "#VALUE!"];
    FAILURES.iter().any(|failure| text.starts_with(failure))
}

fn read_rows(text: &str, separator: u8) -> Vec<Row> {
    let mut reader =
        csv::ReaderBuilder::new().has_headers(false).flexible(true).delimiter(separator).from_reader(text.as_bytes());
    let (mut rows, mut record, mut start, mut line) = (Vec::new(), csv::StringRecord::new(), 0, 1);
    // Rows may have any length and the text is UTF-8, so reading cannot fail.
    while let Ok(true) = reader.read_record(&mut record) {
        let end = reader.position().byte() as usize;
        // The reader takes empty lines together with the record after them.
        let written = text[start..end].trim_start_matches('\n');
        let cells = record.iter().map(|cell| cell.trim().to_owned()).collect();
        let row = Row { line: line + (end - start - written.len()), cells, text: written.trim_end().into() };
        (start, line) = (end, reader.position().line() as usize);
        if row.filled().next().is_some() {
            rows.push(row);
        }
    }
    rows
}

/// Turns decimal commas into points. In `1,500` or `1.500` the mark may group thousands, so the other numbers decide.
fn use_points(rows: &mut [Row], columns: &[usize]) -> Result<(), RowError> {
    let marks_decimals = |mark: char| {
        let mut cells = rows.iter().flat_map(|row| columns.iter().filter_map(|&column| row.cells.get(column)));
        cells.any(|cell| cell.contains(mark) && is_number(&cell.replace(mark, ".")) && !may_group_thousands(cell, mark))
    };
    let (commas, points) = (marks_decimals(','), marks_decimals('.'));
    for row in rows {
        for &column in columns {
            let cell = row.cell(column);
            let with_point = cell.replace(',', ".");
            for (mark, name, in_doubt) in [(',', "comma", points || !commas), ('.', "point", commas)] {
                if in_doubt && may_group_thousands(cell, mark) {
                    let whole = cell.replace(mark, "");
                    return Err(row.error(format!(
                        "the {name} in `{cell}` may mark decimals or thousands; write {with_point}0 or {whole}"
                    )));
                }
            }
            if is_number(&with_point) {
                row.cells[column] = with_point;
            }
        }
    }
    Ok(())
}

fn may_be_one_number(whole: &str, fraction: &str) -> bool {
    !whole.is_empty() && !fraction.is_empty() && is_number(&format!("{whole}.{fraction}"))
}

fn may_group_thousands(cell: &str, mark: char) -> bool {
    cell.trim_start_matches(['-', '+']).split_once(mark).is_some_and(|(first, rest)| {
        is_digits(first) && is_digits(rest) && first.len() <= 3 && rest.len() == 3 && !first.starts_with('0')
    })
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_number(cell: &str) -> bool {
    cell.parse().is_ok_and(f64::is_finite)
}
