//! Reads the terms of a Hamiltonian from text.
//!
//! The forms that tools print differ in their punctuation, but are all a sequence of Pauli strings and numbers: either
//! in pairs, or all the strings and then all the numbers. So the text is parsed as that sequence, and then paired.
//!
//! ```text
//! text = { item } { filler }
//! item = { "+" | "-" | filler } ( number | string )
//! filler = bracket | a word that tools print around the terms
//! ```

use std::ops::Range;

use logos::{Filter, Lexer, Logos};
use num_complex::Complex64;

use super::{ObservableError, Pauli, PauliString};
use crate::table::is_failed_formula;

/// An imaginary part this small, relative to the largest coefficient, is rounding left by the tool that wrote it.
const IMAGINARY_NOISE: f64 = 1e-12;

#[derive(Logos, Clone, Copy, Debug, PartialEq)]
#[logos(skip r#"[ \t\n\u{A0}\u{FEFF},;:=*|'"]"#)]
#[logos(subpattern number = r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")]
#[logos(subpattern factor = r"[IXYZixyz]([0-9]+|\([0-9]+\)|\[[0-9]+\])")]
pub(super) enum Token {
    /// Real, imaginary, or both as Python and NumPy print them.
    #[regex(r"[+-]?(?&number)[jJ]?|[+-]?(?&number) *[+-](?&number)[jJ]")]
    Number,
    /// A string with qubit numbers, such as `X0 Z2`, or OpenFermion's or PennyLane's identity.
    #[regex(r"(?&factor)([ \t*@]*(?&factor))*|\[[ \t]*\]|I\((\[[0-9, ]*\])?\)", priority = 6)]
    Sparse,
    /// A string with one letter for each qubit, such as `ZIX`.
    #[regex(r"[IXYZixyz]+", priority = 6)]
    Label,
    /// A word that has no place among terms.
    #[regex(r"[A-Za-z_][A-Za-z0-9_.]*", skip_filler, priority = 1)]
    Word,
    #[regex(r"[+-]")]
    Sign,
    #[regex(r"[(\[{]")]
    Open,
    #[regex(r"[)\]}]")]
    Close,
}

/// Words that tools print around the terms.
const WRAPPERS: &str =
    "qubitoperator sparsepauliop sparsepauliop.from_list paulilist array np.array np.complex128 np.float64 np.str_";
/// What people and tools call the two parts of a term.
pub(super) const STRING_NAMES: &[&str] =
    &["pauli", "paulis", "label", "labels", "term", "terms", "string", "operator", "hamiltonian"];
pub(super) const COEFFICIENT_NAMES: &[&str] = &["coeff", "coeffs", "coefficient", "coefficients", "weight", "weights"];

fn skip_filler(lexer: &Lexer<Token>) -> Filter<()> {
    let mut known = WRAPPERS.split(' ').chain([STRING_NAMES, COEFFICIENT_NAMES].into_iter().flatten().copied());
    if known.any(|known| known.eq_ignore_ascii_case(lexer.slice())) { Filter::Skip } else { Filter::Emit(()) }
}

/// An error is an offset into the text and a message.
type Parsed<T> = Result<T, (usize, String)>;

/// A number or a Pauli string.
struct Item {
    at: usize,
    token: Token,
    /// The number, or 1 for a string, negated by any minus before it.
    factor: Complex64,
    string: Option<PauliString>,
    /// Whether a `+` or `-` stands before it as an operator, and whether one does so or starts the number.
    after_operator: bool,
    is_signed: bool,
}

struct Bracket {
    at: usize,
    is_negated: bool,
    items: Range<usize>,
}

struct Parser<'a> {
    lexer: Lexer<'a, Token>,
    items: Vec<Item>,
    open: Vec<Bracket>,
    closed: Vec<Bracket>,
    /// The length of the first label, which all others must have.
    label_length: Option<usize>,
}

/// Each coefficient with its string.
pub(super) fn terms(text: &str) -> Parsed<Vec<(f64, PauliString)>> {
    pair(text, parse(text)?)
}

/// How many numbers and how many strings `text` has, or what else is in it.
pub(super) fn count_items(text: &str) -> Result<[usize; 2], String> {
    let items = parse(text).map_err(|(_, message)| message)?;
    Ok([count_numbers(&items), items.len() - count_numbers(&items)])
}

fn count_numbers(items: &[Item]) -> usize {
    items.iter().filter(|item| item.string.is_none()).count()
}

fn parse(text: &str) -> Parsed<Vec<Item>> {
    let mut parser =
        Parser { lexer: Token::lexer(text), items: vec![], open: vec![], closed: vec![], label_length: None };
    while let Some(item) = parser.item()? {
        parser.items.push(item);
    }
    // Brackets are otherwise ignored, which would be wrong around a sum with a minus or a factor outside them.
    let numbers = count_numbers(&parser.items);
    let is_scaled_sum = |bracket: &&Bracket| {
        let inside = &parser.items[bracket.items.clone()];
        let mut strings = (0..inside.len()).rev().filter(|&index| inside[index].string.is_some());
        let (Some(last), Some(previous)) = (strings.next(), strings.next()) else { return false };
        let is_sum = inside[previous + 1..=last].iter().any(|item| item.is_signed);
        bracket.is_negated || is_sum && count_numbers(inside) < numbers
    };
    match parser.closed.iter().find(is_scaled_sum) {
        Some(bracket) => Err((bracket.at, "this bracket holds a sum; multiply it out".into())),
        None => Ok(parser.items),
    }
}

impl Parser<'_> {
    /// The next item, with the signs and brackets before it, or nothing at the end of the text.
    fn item(&mut self) -> Parsed<Option<Item>> {
        let (mut operator, mut is_negated, mut is_signed) = (None, false, false);
        while let Some(token) = self.lexer.next() {
            let (text, at, word) = (self.lexer.source(), self.lexer.span().start, self.lexer.slice());
            let fail = |message: &str| Err((at, message.into()));
            // A sign in quotes belongs to a label in a list, and makes no sum.
            is_signed |= word.starts_with(['+', '-']) && !text[..at].ends_with(['\'', '"']);
            match token {
                Ok(Token::Sign) if word == "-" && !is_sign(text, at) => {
                    return fail("this `-` may not be a sign; write a minus just before its coefficient");
                }
                Ok(Token::Sign) => (operator, is_negated) = (Some(at), is_negated != (word == "-")),
                Ok(Token::Open) if is_accounting_cell(text, at) => {
                    return fail("a number in brackets may mean a negative one; write it with its sign");
                }
                Ok(Token::Open) => self.open.push(Bracket { at, is_negated, items: self.items.len()..0 }),
                Ok(Token::Close) => {
                    let Some(bracket) = self.open.pop() else { return fail(&format!("`{word}` closes nothing")) };
                    self.closed.push(Bracket { items: bracket.items.start..self.items.len(), ..bracket });
                }
                _ => {
                    let token = token.unwrap_or(Token::Word);
                    let (factor, string) = self.value(token, &text[at..]).map_err(|message| (at, message))?;
                    let factor = if is_negated { -factor } else { factor };
                    return Ok(Some(Item { at, token, factor, string, after_operator: operator.is_some(), is_signed }));
                }
            }
        }
        match (self.open.last(), operator) {
            (Some(bracket), _) => Err((bracket.at, "this bracket is never closed; the text may be cut short".into())),
            (_, Some(at)) => Err((at, "no term follows this sign; the text may be cut short".into())),
            _ => Ok(None),
        }
    }

    /// The number or the string that the current token is. `rest` is the text from its start on.
    fn value(&mut self, token: Token, rest: &str) -> Result<(Complex64, Option<PauliString>), String> {
        let word = self.lexer.slice();
        let shown = &word[..word.floor_char_boundary(40)];
        let string = match token {
            Token::Number => {
                let number =
                    word.replace(' ', "").replace('J', "j").parse::<Complex64>().ok().filter(|z| z.is_finite());
                return Ok((number.ok_or_else(|| format!("`{shown}` is not a finite number"))?, None));
            }
            // A lone `I` is also how the identity is written among sparse strings.
            _ if word.eq_ignore_ascii_case("I") => Ok(PauliString::default()),
            Token::Sparse if word.starts_with("I()") || word.starts_with("I([") => Ok(PauliString::default()),
            Token::Sparse => word.parse(),
            Token::Label if *self.label_length.get_or_insert(word.len()) != word.len() => {
                return Err(format!("the label `{shown}` differs in length from those before it"));
            }
            Token::Label => {
                PauliString::with_identities((0..).zip(word.chars().rev().map(Pauli::from_letter)).collect())
            }
            _ if word.starts_with(['\0', char::REPLACEMENT_CHARACTER]) => return Err("this is not UTF-8 text".into()),
            _ if is_failed_formula(rest) => {
                return Err("a spreadsheet's formula failed here, and left no number".into());
            }
            _ if rest.starts_with("...") => {
                return Err("`...` shows that the operator was shortened for printing; print `to_list()`".into());
            }
            _ => return Err(format!("`{shown}` is neither a coefficient nor a Pauli string; comments start with `#`")),
        };
        Ok((Complex64::ONE, Some(string.map_err(|error: ObservableError| error.to_string())?)))
    }
}

/// Whether the `-` at this offset negates what follows. It might instead be a list's bullet, the placeholder in an
/// empty cell, or a spreadsheet's trailing minus.
fn is_sign(text: &str, at: usize) -> bool {
    let (before, after) = (&text[..at], &text[at + 1..]);
    let previous = before.trim_end_matches([' ', '\t', '\u{feff}']).chars().next_back();
    let opens_line = matches!(previous, None | Some('\n'));
    match after.trim_start_matches(' ').chars().next() {
        Some('0'..='9' | '.' | '(') => true,
        Some('\n') => before.ends_with(' ') && !opens_line,
        Some(',' | ';' | '\t' | '"') | None => false,
        Some(_) => !(opens_line && after.starts_with(' ')),
    }
}

/// Whether a cell such as `(0.25)` starts here. Spreadsheets write negative numbers so.
fn is_accounting_cell(text: &str, at: usize) -> bool {
    let Some(inside) = text[at..].strip_prefix('(') else { return false };
    let after = inside.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.').strip_prefix(')');
    let ends_cell = after.is_some_and(|after| after.is_empty() || after.starts_with(['\n', ',', ';', '\t', '"']));
    ends_cell && !text[..at].ends_with(char::is_alphanumeric)
}

/// Gives each string its number.
fn pair(text: &str, items: Vec<Item>) -> Parsed<Vec<(f64, PauliString)>> {
    if count_numbers(&items) == items.len() {
        return Err((items.first().map_or(0, |number| number.at), "there is no Pauli string".into()));
    }
    // A sparse string that is a whole term of a written sum, as both are in `X0 - Z1`, needs no number.
    let starts_term = |index: usize| index == 0 || items.get(index).is_none_or(|item| item.after_operator);
    let is_whole_term =
        |index: usize| items[index].token == Token::Sparse && starts_term(index) && starts_term(index + 1);
    let paired: Vec<_> = (0..items.len()).filter(|&index| !is_whole_term(index)).map(|index| &items[index]).collect();
    check_pairs(text, &paired)?;

    let numbers = items.iter().filter(|item| item.string.is_none());
    let largest = numbers.clone().map(|number| number.factor.norm()).fold(0.0, f64::max);
    let (mut numbers, mut terms) = (numbers, Vec::new());
    for (index, item) in items.iter().enumerate() {
        let Some(string) = &item.string else { continue };
        let number = if is_whole_term(index) { None } else { numbers.next() };
        if let Some(Item { at, factor, .. }) =
            number.filter(|number| number.factor.im.abs() > IMAGINARY_NOISE * largest)
        {
            return Err((*at, format!("the coefficient {factor} of {string} is not real")));
        }
        terms.push((number.map_or(1.0, |number| number.factor.re) * item.factor.re, string.clone()));
    }
    Ok(terms)
}

/// Fails unless the items are two lists of equal length, or else alternate between numbers and strings.
fn check_pairs(text: &str, items: &[&Item]) -> Parsed<()> {
    let is_number = |item: &Item| item.string.is_none();
    let runs: Vec<_> = items.chunk_by(|a, b| is_number(a) == is_number(b)).collect();
    // Punctuation tells two lists from a product such as `2 * 3 * X0 + Z1`.
    if let [first @ [.., end], second @ [start, ..]] = runs[..]
        && first.len() == second.len()
        && text[end.at..start.at].contains([']', ',', '\n'])
    {
        return Ok(());
    }
    let numbers_first = runs.len() > 1 && is_number(items[0]);
    let is_pair =
        |term: &[&Item]| matches!(term, [a, b] if is_number(a) == numbers_first && is_number(b) != numbers_first);
    if let Some(term) = items.chunks(2).find(|term| !is_pair(term)) {
        let after_digit_and_comma = |item: &&Item| {
            text[..item.at].strip_suffix(',').is_some_and(|before| before.ends_with(|c: char| c.is_ascii_digit()))
        };
        let has_decimal_comma = term.iter().take(1 + usize::from(numbers_first)).any(after_digit_and_comma);
        let message = match (is_number(term[0]), has_decimal_comma) {
            (true, true) => "a number here has no Pauli string; write decimals with a point, not a comma",
            (true, false) => "a number here has no Pauli string; each term is one string and one coefficient",
            (false, _) => "a Pauli string here has no coefficient",
        };
        return Err((term[0].at, message.into()));
    }
    let is_sum = |term: &&[&Item]| [" + ", " - "].iter().any(|sign| text[term[0].at..term[1].at].contains(sign));
    let message = "a sign parts this string from its number; write a constant term as `1.5 * I`";
    items.chunks(2).find(is_sum).map_or(Ok(()), |term| Err((term[0].at, message.into())))
}
