//! Tokens. Keywords are left as names, because those of version 3 are ordinary names in version 2.

use logos::{FilterResult, Lexer, Logos};

use crate::circuit::classical::Binary;

#[derive(Logos, Clone, Copy, Debug, PartialEq, Eq)]
#[logos(skip r"[ \t\r\n\f\u{A0}\u{FEFF}]+")]
#[logos(skip(r"//[^\r\n]*", allow_greedy = true))]
// Exact Unicode categories would make the automaton huge. Leaving out punctuation and operators serves as well.
#[logos(subpattern letter = r"[A-Za-z_\u{AA}-\u{D6}\u{D8}-\u{1FFF}\u{2070}-\u{218F}\u{2C00}-\u{FDFF}\u{10000}-\u{3FFFF}]")]
#[logos(subpattern digits = r"[0-9]+(_[0-9]+)*")]
#[logos(subpattern exponent = r"[eE][+-]?(?&digits)")]
pub(super) enum Token {
    #[regex(r"(?&letter)((?&letter)|[0-9])*")]
    Name,
    #[regex(r"(?&digits)|0[xX][0-9a-fA-F][0-9a-fA-F_]*|0o[0-7][0-7_]*|0[bB][01][01_]*")]
    Integer,
    #[regex(r"((?&digits)\.(?&digits)?|\.(?&digits))(?&exponent)?|(?&digits)(?&exponent)")]
    Float,
    #[regex(r#""[^"\r\n]*"|'[^'\r\n]*'"#)]
    String,
    #[regex(r"\$[0-9]+")]
    PhysicalQubit,
    #[regex(r"[()\[\]{},:;@#!~=]", |lexer| char::from(lexer.slice().as_bytes()[0]))]
    Punct(char),
    #[token("->")]
    Arrow,
    #[token("&&")]
    AndAlso,
    #[token("||")]
    OrElse,
    #[token("+", |_| Binary::Add)]
    #[token("-", |_| Binary::Subtract)]
    #[token("*", |_| Binary::Multiply)]
    #[token("/", |_| Binary::Divide)]
    #[token("%", |_| Binary::Remainder)]
    #[token("**", |_| Binary::Power)]
    #[token("&", |_| Binary::And)]
    #[token("|", |_| Binary::Or)]
    #[token("^", |_| Binary::Xor)]
    #[token("<<", |_| Binary::ShiftLeft)]
    #[token(">>", |_| Binary::ShiftRight)]
    #[token("==", |_| Binary::Equal)]
    #[token("!=", |_| Binary::NotEqual)]
    #[token("<", |_| Binary::Less)]
    #[token("<=", |_| Binary::LessOrEqual)]
    #[token(">", |_| Binary::Greater)]
    #[token(">=", |_| Binary::GreaterOrEqual)]
    #[token("++", |_| Binary::Concatenate)]
    Operator(Binary),
    /// An operator and `=`, as in `+=`.
    #[regex(r"([-+*/%&|^]|\*\*|<<|>>)=", updating_operator)]
    Update(Binary),
    #[token("/*", block_comment)]
    UnclosedComment,
    Invalid,
    End,
}

fn updating_operator(lexer: &Lexer<'_, Token>) -> Option<Binary> {
    let operator = Token::lexer(lexer.slice().trim_end_matches('=')).next();
    if let Some(Ok(Token::Operator(operator))) = operator { Some(operator) } else { None }
}

fn block_comment(lexer: &mut Lexer<'_, Token>) -> FilterResult<(), ()> {
    let Some(length) = lexer.remainder().find("*/") else { return FilterResult::Emit(()) };
    lexer.bump(length + 2);
    FilterResult::Skip
}
