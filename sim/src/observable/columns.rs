//! A Hamiltonian that is a table, with a column of Pauli strings and one of coefficients.

use logos::Logos;

use super::reader::{COEFFICIENT_NAMES, STRING_NAMES, Token, count_items};
use crate::table::{Row, RowError, Table};

/// The names of *margins*, the columns that are no part of the terms. Any other, such as `imag`, might change their
/// meaning.
const MARGIN_NAMES: &[&str] = &["index", "remark", "remarks", "note", "notes", "comment", "comments"];

/// If `text` is a table, its terms alone, with decimal points and each on the line where it was.
pub(super) fn terms(text: &str) -> Result<Option<String>, RowError> {
    // The header may be left out, and the table then starts at its first term.
    let starts = |row: &Row| !row.is_comment() && (is_header(row) || is_term(row));
    let Some(mut table) = Table::find(text, |row| starts(row).into()) else { return Ok(None) };
    let mut titles = table.above.iter().filter(|row| !row.is_comment());
    let (coefficients, margins) = if is_header(&table.header) {
        if let Some(row) = titles.find(|row| may_be_term(row)) {
            return Err(row.error("this may be a term or a title; move it below the header, or start it with `#`"));
        }
        columns(&table.header)?
    } else if titles.all(is_plainly_title) {
        let first = std::mem::take(&mut table.header);
        let coefficients = first.cells.iter().position(|cell| is_coefficient(cell)).unwrap_or_default();
        if let Some(row) = table.above.iter().find(|row| names_margin(row, coefficients)) {
            return Err(row.error("this header has no column of coefficients; add one, named `coeff`"));
        }
        table.body.insert(0, first);
        (coefficients, Vec::new())
    } else {
        return Ok(None);
    };

    // In a margin, a comment's mark may be part of a label, such as `#1`.
    let is_labelled = |row: &&Row| {
        let has_term = is_coefficient(row.cell(coefficients)) && row.filled().any(is_string);
        row.is_comment() && margins.first() == Some(&true) && !row.cell(0).is_empty() && has_term
    };
    if let Some(row) = table.body.iter().find(is_labelled) {
        return Err(row.error("this may be a term or a comment; delete the row, or change how it starts"));
    }

    let (mut terms, mut line) = (String::new(), 1);
    for row in table.into_rows(&[coefficients])? {
        // A last column of remarks takes the rest of its line.
        let is_skipped = |column| margins.get(column).or(margins.last()) == Some(&true);
        let cells = row.cells.iter().zip(0..).filter(|&(_, column)| !is_skipped(column));
        let term = Vec::from_iter(cells.map(|(cell, _)| cell.as_str())).join(",").replace('\n', " ");
        check_term(&row, &term)?;
        terms.extend(std::iter::repeat_n('\n', row.line - line).chain(term.chars()));
        line = row.line;
    }
    Ok(Some(terms))
}

/// The column of coefficients, and for each column whether it is a margin: row numbers or remarks.
fn columns(header: &Row) -> Result<(usize, Vec<bool>), RowError> {
    let (mut coefficients, mut margins) = (0, Vec::new());
    for (column, name) in header.cells.iter().enumerate() {
        margins.push(is_margin(header, column));
        if is_name(name, COEFFICIENT_NAMES) {
            coefficients = column;
        } else if !(margins[column] || name.is_empty() || is_name(name, STRING_NAMES)) {
            let advice = "might change what the terms mean; remove it, or name it `notes`";
            return Err(header.error(format!("the column `{name}` {advice}")));
        }
    }
    Ok((coefficients, margins))
}

fn is_margin(header: &Row, column: usize) -> bool {
    let is_named = |column| MARGIN_NAMES.contains(&&*header.cell(column).to_lowercase());
    // pandas gives its row numbers no name, and puts them first.
    is_named(column) || (0..=column).all(|column| header.cell(column).is_empty() || is_named(column))
}

/// Whether `row` is a header such as `index,pauli`, under which the numbers in `column` are no coefficients.
fn names_margin(row: &Row, column: usize) -> bool {
    is_margin(row, column) && is_name(row.cell(column + 1), STRING_NAMES)
}

/// Each row is checked alone, so that it cannot make up for what its neighbour lacks.
fn check_term(row: &Row, term: &str) -> Result<(), RowError> {
    Err(row.error(match count_items(term).map_err(|message| row.error(message))? {
        [1, 1] => return Ok(()),
        [0, 0] if is_header(row) => "this header is below a term; if that is a title, start it with `#`",
        [0, 0] => "this row has neither a Pauli string nor a coefficient; comments start with `#`",
        [numbers, strings] if numbers < strings => "a Pauli string here has no coefficient",
        _ => "a number here has no Pauli string; write decimals with a point, and one term in each row",
    }))
}

fn is_header(row: &Row) -> bool {
    [STRING_NAMES, COEFFICIENT_NAMES].iter().all(|names| row.filled().any(|cell| is_name(cell, names)))
}

/// Whether a cell ends in one of `names`, after words such as those of `Pauli string` or `term weight`.
fn is_name(cell: &str, names: &[&str]) -> bool {
    let cell = cell.to_lowercase();
    let mut words = cell.split([' ', '_']).rev();
    words.next().is_some_and(|last| names.contains(&last)) && words.all(|word| STRING_NAMES.contains(&word))
}

fn is_term(row: &Row) -> bool {
    row.filled().count() == 2 && row.filled().any(is_string) && row.filled().any(is_coefficient)
}

fn is_string(cell: &str) -> bool {
    count_items(cell) == Ok([0, 1])
}

fn is_coefficient(cell: &str) -> bool {
    count_items(&cell.replace(',', ".")) == Ok([1, 0])
}

/// Above a header, words make a title of `XXZ chain, 12 sites`, but not of `XX,0.5,coupling`.
fn may_be_term(row: &Row) -> bool {
    let has_term = mentions(row, Token::Sparse) || mentions(row, Token::Label) && mentions(row, Token::Number);
    // It may have another separator than the header.
    let cells = || row.text.split([',', ';', '\t']).map(|cell| cell.trim_matches([' ', '"']));
    has_term && !mentions(row, Token::Word) || cells().any(is_coefficient) && cells().any(is_string)
}

/// With no header to mark the start, a line might be a mistyped term, or open a list of them.
fn is_plainly_title(row: &Row) -> bool {
    let has_string = mentions(row, Token::Sparse) || mentions(row, Token::Label);
    // As in `ZIX0.25`, which lacks its separator.
    let starts_with_label = row.text.split(|c: char| !c.is_alphabetic()).next().is_some_and(is_string);
    !(has_string || starts_with_label || row.has_number() || row.text.ends_with(['(', '[', '{']))
}

fn mentions(row: &Row, token: Token) -> bool {
    Token::lexer(&row.text).any(|found| found == Ok(token))
}
