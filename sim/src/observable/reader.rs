//! Reads the terms of a Hamiltonian from text.
//!
//! The forms that tools print differ in their punctuation, but are all a sequence of Pauli strings and numbers: either
//! in pairs, or all the strings and then all the numbers. So the text is reduced to that sequence, and then paired.

use logos::Logos;
use num_complex::Complex64;

use super::{ObservableError, Pauli, PauliString, columns};
use crate::table::{RowError, is_failed_formula, normalised, starts_comment};

/// An imaginary part this small, relative to the largest coefficient, is rounding left by the tool that wrote it.
const IMAGINARY_NOISE: f64 = 1e-12;

#[derive(Logos, Clone, Copy, Debug, PartialEq)]
#[logos(skip r#"[ \t\n\u{A0}\u{FEFF},;:=*|'"]"#)]
#[logos(subpattern number = r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")]
#[logos(subpattern factor = r"[IXYZixyz]([0-9]+|\([0-9]+\)|\[[0-9]+\])")]
enum Token {
    /// Real, imaginary, or both as Python and NumPy print them.
    #[regex(r"[+-]?(?&number)[jJ]?|[+-]?(?&number) *[+-](?&number)[jJ]")]
    Number,
    #[regex(r"(?&factor)([ \t*@]*(?&factor))*|\[[ \t]*\]", priority = 6)]
    Sparse,
    /// PennyLane's, on no qubits or on a list of them.
    #[regex(r"I\((\[[0-9, ]*\])?\)")]
    Identity,
    #[regex(r"[IXYZixyz]+", priority = 6)]
    Label,
    #[regex(r"[A-Za-z_][A-Za-z0-9_.]*", priority = 1)]
    Word,
    #[token("+")]
    Plus,
    #[token("-")]
    Minus,
    #[regex(r"[(\[{]")]
    Open,
    #[regex(r"[)\]}]")]
    Close,
}

/// Words that tools print around the terms.
const WRAPPERS: &[&str] = &[
    "qubitoperator",
    "sparsepauliop",
    "sparsepauliop.from_list",
    "paulilist",
    "array",
    "np.array",
    "np.complex128",
    "np.float64",
    "np.str_",
];
/// What people and tools call the two parts of a term.
pub(super) const STRING_NAMES: &[&str] =
    &["pauli", "paulis", "label", "labels", "term", "terms", "string", "operator", "hamiltonian"];
pub(super) const COEFFICIENT_NAMES: &[&str] = &["coeff", "coeffs", "coefficient", "coefficients", "weight", "weights"];

/// A thing and the offset where it starts.
type Placed<T> = (usize, T);

#[derive(Default)]
struct Sequence {
    numbers: Vec<Placed<Complex64>>,
    /// With whether a minus sign stood before it.
    strings: Vec<Placed<(bool, PauliString)>>,
    /// The strings that are a whole term of a written sum, as in `X0 - Z1`.
    bare: Vec<Placed<(bool, PauliString)>>,
}

impl Sequence {
    /// The numbers and the strings so far.
    fn tally(&self) -> [usize; 2] {
        [self.numbers.len(), self.strings.len() + self.bare.len()]
    }
}

/// An open bracket, with the state of the scan there.
struct Bracket {
    at: usize,
    negated: bool,
    tally: [usize; 2],
}

pub(super) fn read(text: &str) -> Result<Vec<(f64, PauliString)>, ObservableError> {
    let text: String = normalised(text).lines().flat_map(|line| [without_comment(line), "\n"]).collect();
    let table = columns::terms(&text).map_err(|RowError { line, message }| ObservableError::Line { line, message })?;
    let text = table.as_ref().unwrap_or(&text);
    let terms = scan(text).and_then(|sequence| pair(text, sequence));
    terms.map_err(|(offset, message)| ObservableError::Line { line: text[..offset].matches('\n').count() + 1, message })
}

/// A `#` inside a table's quoted cell starts no comment.
fn without_comment(line: &str) -> &str {
    let mut quoted = false;
    let start = line.char_indices().find(|&(at, character)| {
        quoted ^= character == '"';
        !quoted && starts_comment(&line[at..])
    });
    start.map_or(line, |(at, _)| &line[..at])
}

/// How many numbers and how many strings `text` has, or what else is in it.
pub(super) fn tally(text: &str) -> Result<[usize; 2], String> {
    scan(text).map(|sequence| sequence.tally()).map_err(|(_, message)| message)
}

/// The kinds of things that a text mentions.
#[derive(Default)]
pub(super) struct Census {
    pub number: bool,
    /// A string with qubit numbers, such as `X0 Z2`, and one without, such as `ZIX`.
    pub sparse: bool,
    pub label: bool,
    /// A word that has no place among terms.
    pub word: bool,
}

pub(super) fn census(text: &str) -> Census {
    let mut found = Census::default();
    for (token, span) in Token::lexer(text).spanned() {
        match token {
            Ok(Token::Number) => found.number = true,
            Ok(Token::Sparse | Token::Identity) => found.sparse = true,
            Ok(Token::Label) => found.label = true,
            Ok(Token::Word) => found.word |= !is_decoration(&text[span]),
            _ => {}
        }
    }
    found
}

fn is_decoration(word: &str) -> bool {
    [WRAPPERS, STRING_NAMES, COEFFICIENT_NAMES].into_iter().flatten().any(|known| known.eq_ignore_ascii_case(word))
}

fn scan(text: &str) -> Result<Sequence, Placed<String>> {
    let mut sequence = Sequence::default();
    let (mut open, mut negated, mut label_length) = (Vec::<Bracket>::new(), false, None);
    // A `+` or `-` that no term has followed yet.
    let mut dangling = None;
    // Whether a sign has come since the last string, and whether one came between that and the string before.
    let (mut signed, mut summed) = (false, false);
    // Whether the last string may yet be bare, and the brackets around sums, with how many numbers each holds.
    let (mut alone, mut sums) = (false, Vec::new());
    for (token, span) in Token::lexer(text).spanned() {
        let (at, word) = (span.start, &text[span]);
        let shown = || word.chars().take(40).collect::<String>();
        match token {
            Ok(Token::Number) => {
                let number = word.replace(' ', "").replace('J', "j").parse::<Complex64>().ok();
                let number = number.filter(|number| number.is_finite());
                let number = number.ok_or_else(|| (at, format!("`{}` is not a finite number", shown())))?;
                sequence.numbers.push((at, if negated { -number } else { number }));
            }
            Ok(Token::Sparse) => {
                let string = word.parse();
                sequence
                    .strings
                    .push((at, (negated, string.map_err(|error: ObservableError| (at, error.to_string()))?)));
            }
            Ok(Token::Identity) => sequence.strings.push((at, (negated, PauliString::default()))),
            Ok(Token::Label) => {
                // A lone `I` is also how the identity is written among sparse strings.
                if !word.eq_ignore_ascii_case("I") && *label_length.get_or_insert(word.len()) != word.len() {
                    return Err((at, format!("the label `{}` differs in length from those before it", shown())));
                }
                let factors = (0..).zip(word.chars().rev().map(Pauli::from_letter)).collect();
                let string = PauliString::with_identities(factors).map_err(|error| (at, error.to_string()))?;
                sequence.strings.push((at, (negated, string)));
            }
            Ok(Token::Minus) if !is_sign(text, at) => {
                return Err((at, "this `-` may not be a sign; write a minus just before its coefficient".into()));
            }
            Ok(Token::Open) if is_accounting_cell(text, at) => {
                return Err((at, "a number in brackets may mean a negative one; write it with its sign".into()));
            }
            Ok(Token::Plus | Token::Minus) => {
                (negated, dangling) = (negated != (word == "-"), Some(at));
                sequence.bare.extend(sequence.strings.pop_if(|_| std::mem::take(&mut alone)));
            }
            Ok(Token::Open) => open.push(Bracket { at, negated, tally: sequence.tally() }),
            Ok(Token::Close) => {
                let bracket = open.pop().ok_or_else(|| (at, format!("`{word}` closes nothing")))?;
                let [numbers, strings] = [0, 1].map(|kind| sequence.tally()[kind] - bracket.tally[kind]);
                sums.extend((strings > 1 && (summed || bracket.negated)).then_some((bracket, numbers)));
            }
            Ok(Token::Word) if is_decoration(word) => {}
            _ if word.starts_with(['\0', char::REPLACEMENT_CHARACTER]) => {
                return Err((at, "this is not UTF-8 text".into()));
            }
            _ if is_failed_formula(&text[at..]) => {
                return Err((at, "a spreadsheet's formula failed here, and left no number".into()));
            }
            _ if text[at..].starts_with("...") => {
                return Err((at, "`...` shows that the operator was shortened for printing; print `to_list()`".into()));
            }
            _ => {
                let advice = "is neither a coefficient nor a Pauli string; comments start with `#`";
                return Err((at, format!("`{}` {advice}", shown())));
            }
        }
        // A sign in quotes belongs to a label in a list.
        signed |= word.starts_with(['+', '-']) && !text[..at].ends_with(['\'', '"']);
        if let Ok(item @ (Token::Number | Token::Sparse | Token::Identity | Token::Label)) = token {
            let starts_term = dangling.is_some() || sequence.tally() == [0, 1];
            alone = starts_term && matches!(item, Token::Sparse | Token::Identity);
            (negated, dangling) = (false, None);
            if item != Token::Number {
                summed = std::mem::take(&mut signed);
            }
        }
    }
    sequence.bare.extend(sequence.strings.pop_if(|_| alone));
    let scaled = sums.iter().find(|(bracket, numbers)| bracket.negated || *numbers < sequence.numbers.len());
    match (open.pop(), dangling, scaled) {
        (Some(bracket), ..) => Err((bracket.at, "this bracket is never closed; the text may be cut short".into())),
        (_, Some(at), _) => Err((at, "no term follows this sign; the text may be cut short".into())),
        (.., Some((bracket, _))) => Err((bracket.at, "this bracket holds a sum; multiply it out".into())),
        _ => Ok(sequence),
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

fn pair(text: &str, Sequence { numbers, strings, bare }: Sequence) -> Result<Vec<(f64, PauliString)>, Placed<String>> {
    if strings.is_empty() && bare.is_empty() {
        return Err((numbers.first().map_or(0, |number| number.0), "there is no Pauli string".into()));
    }
    let (number_span, string_span) = (extent(&numbers), extent(&strings));
    let numbers_first = number_span.zip(string_span).is_some_and(|(numbers, strings)| numbers[0] < strings[0]);
    // Two lists are parted as lists are, which tells them from a product such as `2 * 3 * X0 + Z1`.
    let parted = |(a, b): ([usize; 2], [usize; 2])| {
        text.get(a[1].min(b[1])..a[0].max(b[0])).is_some_and(|gap| gap.contains([']', ',', '\n']))
    };
    let in_blocks = numbers.len() == strings.len() && number_span.zip(string_span).is_some_and(parted);
    if !in_blocks {
        let number_starts = numbers.iter().map(|number| (number.0, true));
        let mut order: Vec<_> = number_starts.chain(strings.iter().map(|string| (string.0, false))).collect();
        order.sort_unstable();
        if let Some(index) =
            order.chunks(2).position(|term| !matches!(term, [(_, a), (_, b)] if *a == numbers_first && a != b))
        {
            return Err(unpaired(text, &order[2 * index..], numbers_first));
        }
        let is_sum =
            |term: &&[(usize, bool)]| [" + ", " - "].iter().any(|sign| text[term[0].0..term[1].0].contains(sign));
        if let Some(term) = order.chunks(2).find(is_sum) {
            return Err((
                term[0].0,
                "a sign parts this string from its number; write a constant term as `1.5 * I`".into(),
            ));
        }
    }
    let scale = numbers.iter().map(|(_, number)| number.norm()).fold(0.0, f64::max);
    let mut terms: Vec<_> = numbers.into_iter().zip(strings).collect();
    terms.extend(bare.into_iter().map(|string| ((string.0, Complex64::ONE), string)));
    terms.sort_by_key(|(_, string)| string.0);
    let term = |((at, number), (_, (negated, string))): (Placed<Complex64>, Placed<(bool, PauliString)>)| {
        if number.im.abs() > IMAGINARY_NOISE * scale {
            return Err((at, format!("the coefficient {number} of {string} is not real")));
        }
        Ok((if negated { -number.re } else { number.re }, string))
    };
    terms.into_iter().map(term).collect()
}

/// The offsets of the first and the last of `things`.
fn extent<T>(things: &[Placed<T>]) -> Option<[usize; 2]> {
    Some([things.first()?.0, things.last()?.0])
}

/// Explains why pairing fails at the start of `rest`, which holds offsets and whether each is a number.
fn unpaired(text: &str, rest: &[(usize, bool)], numbers_first: bool) -> Placed<String> {
    let (at, is_number) = rest[0];
    let after_comma = |offset: usize| {
        text[..offset].strip_suffix(',').is_some_and(|before| before.ends_with(|c: char| c.is_ascii_digit()))
    };
    let decimal_comma =
        is_number && (after_comma(at) || (numbers_first && rest.get(1).is_some_and(|next| after_comma(next.0))));
    let message = match (is_number, decimal_comma) {
        (true, true) => "a number here has no Pauli string; write decimals with a point, not a comma",
        (true, false) => "a number here has no Pauli string; each term is one string and one coefficient",
        (false, _) => "a Pauli string here has no coefficient",
    };
    (at, message.into())
}
