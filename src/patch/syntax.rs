//! Definitions and statements, found among tokens.

use super::tokens::Source;
use super::tree::fits;
use anyhow::{Result, bail};
use std::ops::Range;

#[derive(Clone)]
pub struct Definition {
    /// The token of its name.
    pub name: usize,
    /// Without its braces.
    pub body: Range<usize>,
}

/// The classes and functions that are defined in `within` under one of `names`, and none of those after a `!`.
pub fn definitions(source: &Source, within: Range<usize>, names: &str) -> Vec<Definition> {
    let mut bodies = Vec::new();
    let mut at = within.start;
    while at < within.end {
        let is_destructor = at > 0 && source.at(at - 1) == b"~";
        let word = str::from_utf8(source.at(at)).unwrap_or_default();
        let named = |name: &str| name.starts_with('~') == is_destructor && fits(name.trim_start_matches('~'), word);
        let is_excluded = || {
            names.split('|').filter_map(|name| name.strip_prefix('!')).any(named)
                || ["if", "for", "while", "switch", "catch"].contains(&word)
        };
        let open = (names.split('|').any(named) && !is_excluded()).then(|| body_after(source, at)).flatten();
        if let Some((open, close)) = open.and_then(|open| Some((open, source.closing(open)?))) {
            bodies.push(Definition { name: at, body: open + 1..close });
            at = close;
        }
        at += 1;
    }
    bodies
}

/// The brace that opens the body, if the name at `name` is being defined, and not declared, called or used.
fn body_after(source: &Source, name: usize) -> Option<usize> {
    let before = |count: usize| name.checked_sub(count).map_or(&b""[..], |index| source.at(index));
    let mut next = name + 1;
    if source.at(next) == b"<" {
        next = source.closing(next)? + 1;
    }
    if source.at(next) == b"(" {
        let initialises_member = before(1) == b"," || (before(1) == b":" && before(2) == b")");
        if initialises_member {
            return None;
        }
        next = source.closing(next)? + 1;
    } else {
        // Past `alignas(16)` and `__attribute__((aligned(16)))`.
        let attribute = (2..name.min(12))
            .find(|&count| before(1) == b")" && matches!(before(count), b"alignas" | b"__align__" | b"__attribute__"));
        let keyword = before(attribute.unwrap_or(0) + 1);
        if !matches!(keyword, b"struct" | b"class" | b"union") {
            return None;
        }
    }
    while matches!(source.at(next), b"const" | b"noexcept" | b"override" | b"final") {
        next += 1;
    }
    if source.at(next) == b":" {
        // Base classes or initialisers. A brace straight after a name initialises a member.
        let is_function = source.at(next - 1) == b")";
        while source.at(next) != b"{" || (is_function && !matches!(source.at(next - 1), b")" | b"}")) {
            if matches!(source.at(next), b"" | b";") {
                return None;
            }
            next = if matches!(source.at(next), b"(" | b"{") { source.closing(next)? + 1 } else { next + 1 };
        }
    }
    (source.at(next) == b"{").then_some(next)
}

/// The first token of the statement around `at`. An `if` or a loop without braces is one statement with its body.
pub fn statement_start(source: &Source, at: usize) -> Result<usize> {
    let mut start = at;
    let mut depth = 0;
    while start > 0 {
        match source.at(start - 1) {
            b")" => depth += 1,
            b"(" if depth > 0 => depth -= 1,
            b";" | b"{" | b"}" if depth == 0 => break,
            _ => {}
        }
        start -= 1;
    }
    let mut open = 0;
    let leaves_parentheses = (start..source.tokens.len()).take_while(|&index| source.at(index) != b"{").any(|index| {
        open += i32::from(source.at(index) == b"(") - i32::from(source.at(index) == b")");
        open < 0
    });
    if source.at(start) == b"else" || leaves_parentheses {
        bail!("on line {}, no statement can go beside that of the anchor", source.line_of(at));
    }
    Ok(start)
}

/// The token after the statement around `at`, which must have no block in it.
pub fn statement_end(source: &Source, at: usize) -> Result<usize> {
    let mut end = statement_start(source, at)?;
    while !matches!(source.at(end), b";" | b"{" | b"}" | b"") {
        end = if source.at(end) == b"(" { source.closing(end).unwrap_or(end) } else { end } + 1;
    }
    if source.at(end) != b";" || source.at(end + 1) == b"else" {
        bail!("on line {}, the anchor's statement is not a simple one", source.line_of(at));
    }
    Ok(end + 1)
}
