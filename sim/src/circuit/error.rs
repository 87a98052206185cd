//! Errors, and how they are shown with their source line.

use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

/// A mistake in a circuit, found while reading, building or running it. It displays with its source line, if any.
#[derive(derive_more::Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.rendered)]
#[debug("{self}")]
pub struct CircuitError(Box<Report>);

#[derive(Clone, PartialEq, Eq)]
struct Report {
    message: String,
    location: Option<Location>,
    rendered: String,
}

/// A place in an OpenQASM file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The file's path or display name.
    pub file: String,
    /// Counted from 1.
    pub line: usize,
    /// Counted from 1, in characters.
    pub column: usize,
}

impl CircuitError {
    pub(crate) fn new(message: String) -> Self {
        Self(Box::new(Report { rendered: message.clone(), message, location: None }))
    }

    /// An error that points at `span`, if one of the sources holds it.
    #[cold]
    pub(crate) fn at(sources: &[Source], span: Span, message: String) -> Self {
        let Some(source) = sources.iter().rfind(|source| source.start <= span.start) else {
            return Self::new(message);
        };
        let text = &*source.text;
        let start = (span.start - source.start) as usize;
        let line_start = text[..start].rfind('\n').map_or(0, |newline| newline + 1);
        let line = text[line_start..].lines().next().unwrap_or("");
        let from = (start - line_start).min(line.len());
        let to = line.floor_char_boundary(from + span.end.saturating_sub(span.start) as usize);
        let location = Location {
            file: source.name.clone(),
            line: text[..line_start].matches('\n').count() + 1,
            column: line[..from].chars().count() + 1,
        };
        let snippet = Snippet::source(line)
            .line_start(location.line)
            .path(&source.name)
            .annotation(AnnotationKind::Primary.span(from..to));
        let rendered = Renderer::plain().render(&[Level::ERROR.no_name().primary_title(&message).element(snippet)]);
        Self(Box::new(Report { message, location: Some(location), rendered }))
    }

    /// What is wrong, without the place.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Where it is wrong, for a circuit that was read from OpenQASM.
    pub fn location(&self) -> Option<&Location> {
        self.0.location.as_ref()
    }
}

// `unwrap` and `main` print errors through `Debug`, and the source line should survive that.
/// One file of a program. The offsets of a [`Span`] count through all files, with a gap of one byte before each.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    pub name: String,
    pub text: Arc<str>,
    pub start: u32,
}

/// A range of source bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub start: u32,
    pub end: u32,
}

impl Span {
    /// Lies before the first source, for operations that the builder adds.
    pub const NOWHERE: Self = Self { start: 0, end: 0 };
}

/// Why an operation could not be carried out. Whoever knows its place turns this into a [`CircuitError`].
#[derive(Debug)]
pub(crate) enum Fault {
    /// An operand holds the unresolved outcome of this measurement.
    Needs(usize),
    Invalid(Box<str>),
}

pub(crate) type Fallible<T = ()> = Result<T, Fault>;

impl Fault {
    pub fn into_message(self) -> String {
        match self {
            Self::Needs(_) => "this value depends on a measurement".into(),
            Self::Invalid(message) => message.into(),
        }
    }
}

/// Formats a [`Fault::Invalid`].
macro_rules! invalid {
    ($($format:tt)*) => { $crate::circuit::Fault::Invalid(format!($($format)*).into()) };
}
pub(crate) use invalid;

/// "1 qubit", "2 qubits".
pub(crate) fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
