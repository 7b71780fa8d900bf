//! GBNF, the notation of llama.cpp and vLLM, rewritten as Lark.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

use super::grammar::literal;

type Result<T> = std::result::Result<T, String>;

enum Piece {
    Name(String),
    Defines,
    /// Text that is already Lark.
    Lark(String),
}

/// Whether its first rule is defined with `::=`.
pub(super) fn is_gbnf(grammar: &str) -> bool {
    let is_code = |line: &&str| !line.is_empty() && !line.starts_with('#');
    let first = grammar.lines().map(str::trim).find(is_code).unwrap_or_default();
    first.trim_start_matches(is_in_name).trim_start().starts_with("::=")
}

pub(super) fn to_lark(grammar: &str) -> Result<String> {
    let mut rules: Vec<(String, Vec<Piece>)> = Vec::new();
    let mut pieces = pieces(grammar)?.into_iter().peekable();
    while let Some(piece) = pieces.next() {
        match (piece, rules.last_mut()) {
            (Piece::Name(name), _) if pieces.next_if(|next| matches!(next, Piece::Defines)).is_some() => {
                rules.push((name, Vec::new()));
            }
            (Piece::Defines, _) | (_, None) => return Err("::= must follow the name of a rule".into()),
            (piece, Some((_, body))) => body.push(piece),
        }
    }
    let numbers: HashMap<&str, usize> = rules.iter().map(|(name, _)| name.as_str()).zip(0..).collect();
    let number = |name: &str| numbers.get(name).copied().ok_or_else(|| format!("the rule {name:.100} is not defined"));
    let uses = |(_, body): &(String, Vec<Piece>)| {
        let names = body.iter().filter_map(|piece| if let Piece::Name(name) = piece { Some(name) } else { None });
        names.map(|name| number(name)).collect::<Result<Vec<_>>>()
    };
    let is_regular = regular_rules(&rules.iter().map(uses).collect::<Result<Vec<_>>>()?);
    // A name in capitals is a terminal, which llguidance matches far faster than a rule.
    let lark_name =
        |number: usize| if is_regular[number] { format!("RULE_{number}") } else { format!("rule_{number}") };

    let mut lark = format!("start: {}", lark_name(number("root")?));
    for (name, body) in &rules {
        lark += &format!("\n{}:", lark_name(number(name)?));
        for piece in body {
            lark += &match piece {
                Piece::Name(name) => format!(" {}", lark_name(number(name)?)),
                Piece::Lark(text) => format!(" {text}"),
                Piece::Defines => unreachable!("it starts a new rule"),
            };
        }
    }
    Ok(lark)
}

/// Which rules never lead to a recursion, given the rules that each one uses.
fn regular_rules(uses: &[Vec<usize>]) -> Vec<bool> {
    let mut users = vec![Vec::new(); uses.len()];
    (0..).zip(uses).for_each(|(user, used)| used.iter().for_each(|&rule| users[rule].push(user)));
    let mut unsettled: Vec<usize> = uses.iter().map(Vec::len).collect();
    let mut settled: Vec<usize> = (0..uses.len()).filter(|&rule| unsettled[rule] == 0).collect();
    while let Some(rule) = settled.pop() {
        for &user in &users[rule] {
            unsettled[user] -= 1;
            settled.extend((unsettled[user] == 0).then_some(user));
        }
    }
    unsettled.into_iter().map(|count| count == 0).collect()
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '-' | '_')
}

fn pieces(grammar: &str) -> Result<Vec<Piece>> {
    let (mut rest, mut pieces) = (grammar.chars().peekable(), Vec::new());
    while let Some(first) = rest.next() {
        pieces.push(match first {
            '#' => {
                rest.find(|&character| character == '\n');
                continue;
            }
            _ if first.is_whitespace() => continue,
            ':' if rest.next() == Some(':') && rest.next() == Some('=') => Piece::Defines,
            '"' => Piece::Lark(literal(&until(&mut rest, '"', |character, _| character.to_string())?)),
            '[' => Piece::Lark(class(&mut rest)?),
            '{' => Piece::Lark(format!("{{{}}}", until(&mut rest, '}', |character, _| character.to_string())?)),
            '.' => Piece::Lark("/./s".into()),
            '(' | ')' | '|' | '*' | '+' | '?' => Piece::Lark(first.into()),
            _ if is_in_name(first) => {
                let later = std::iter::from_fn(|| rest.next_if(|&character| is_in_name(character)));
                Piece::Name(std::iter::once(first).chain(later).collect())
            }
            _ => return Err(format!("{first:?} has no meaning in GBNF")),
        });
    }
    Ok(pieces)
}

/// A class of characters, after its `[`. Each is written by its number, since regular expressions reserve more.
fn class(rest: &mut Peekable<Chars>) -> Result<String> {
    let negation = rest.next_if_eq(&'^').map_or("", |_| "^");
    let members = until(rest, ']', |character, is_escaped| match character {
        '-' if !is_escaped => "-".into(),
        _ => format!(r"\x{{{:x}}}", u32::from(character)),
    })?;
    Ok(format!("/[{negation}{members}]/"))
}

/// The characters before `end`, each as `write` gives it. That is told whether the character was escaped.
fn until(rest: &mut Peekable<Chars>, end: char, write: impl Fn(char, bool) -> String) -> Result<String> {
    let mut text = String::new();
    loop {
        text += &match rest.next().ok_or_else(|| format!("a closing {end} is missing"))? {
            '\\' => write(escaped(rest)?, true),
            character if character == end => return Ok(text),
            character => write(character, false),
        };
    }
}

/// The character that follows a backslash.
fn escaped(rest: &mut Peekable<Chars>) -> Result<char> {
    let digits = match rest.next() {
        Some('n') => return Ok('\n'),
        Some('r') => return Ok('\r'),
        Some('t') => return Ok('\t'),
        Some(character) if character.is_ascii_punctuation() => return Ok(character),
        Some('x') => 2,
        Some('u') => 4,
        Some('U') => 8,
        other => return Err(format!("\\{} is no escape of GBNF", other.unwrap_or(' '))),
    };
    let hex: String = rest.take(digits).collect();
    u32::from_str_radix(&hex, 16)
        .ok()
        .and_then(char::from_u32)
        .ok_or_else(|| format!("{hex:?} is no character's number"))
}
