//! A rule, and the places in a file that it names.

use super::tokens::Source;
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use std::ops::Range;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub name: String,
    pub file: String,
    /// Definitions of classes or functions, outermost first. `a|b` is either.
    #[serde(default, rename = "in")]
    scope: Vec<String>,
    at: Position,
    /// Tokens to look for, with `before` and `after`.
    anchor: Option<String>,
    #[serde(default = "once")]
    matches: usize,
    pub insert: String,
}

fn once() -> usize {
    1
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Position {
    /// After the file's first `#include`.
    Includes,
    /// First and last in the definition.
    Start,
    End,
    /// Beside the statement that has the anchor in it.
    Before,
    After,
}

/// Where a line goes.
pub struct Place<'a> {
    pub offset: usize,
    pub indent: &'a [u8],
}

impl Rule {
    pub fn places<'a>(&self, source: &Source<'a>) -> Result<Vec<Place<'a>>> {
        if self.at == Position::Includes {
            return Ok(vec![Place { offset: source.after_include.context("the file has no #include")?, indent: b"" }]);
        }
        let whole_file = 0..source.tokens.len();
        let mut bodies = vec![whole_file];
        for names in &self.scope {
            bodies = bodies.into_iter().flat_map(|body| definitions(source, body, names)).collect();
            ensure!(!bodies.is_empty(), "there is no definition of `{names}`");
        }
        // Each line goes before one of these tokens.
        let followers: Vec<usize> = match (self.at, &self.anchor) {
            (Position::Start, None) => bodies.iter().map(|body| body.start).collect(),
            (Position::End, None) => bodies.iter().map(|body| body.end).collect(),
            (Position::Before | Position::After, Some(anchor)) => {
                let anchor = Source::new(anchor.as_bytes()).tokens;
                let is_anchor =
                    |&at: &usize| anchor.iter().enumerate().all(|(n, token)| source.at(at + n) == token.text);
                let beside = if self.at == Position::Before { statement_start } else { statement_end };
                bodies.into_iter().flatten().filter(is_anchor).map(|at| beside(source, at)).collect::<Result<_>>()?
            }
            _ => bail!("an anchor goes with `before` and `after`, and only with those"),
        };
        let what = self.anchor.as_ref().or(self.scope.last()).unwrap_or(&self.file);
        ensure!(followers.len() == self.matches, "`{what}` is found {} times, not {}", followers.len(), self.matches);
        followers.into_iter().map(|follower| self.place(source, follower)).collect()
    }

    fn place<'a>(&self, source: &Source<'a>, follower: usize) -> Result<Place<'a>> {
        let previous = follower.saturating_sub(1);
        let after = source.tokens.get(previous).context("the file has no code")?.start;
        let before = source.tokens.get(follower).map_or(source.text.len(), |token| token.start);
        let mut between = source.free_lines.iter().filter(|&&line| after < line && line <= before);
        // Staying next to the code that the rule names keeps the line on its side of any #if.
        let offset =
            if matches!(self.at, Position::Start | Position::After) { between.next() } else { between.next_back() };
        let offset =
            *offset.with_context(|| format!("line {} has other code where ours would go", source.line_of(previous)))?;
        let model = match self.at {
            Position::Start | Position::Before => follower,
            _ if source.at(previous) == b";" => statement_start(source, previous).unwrap_or(previous),
            _ => previous,
        };
        let upto = &source.text[..source.tokens[model.min(source.tokens.len() - 1)].start];
        let line = upto.rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
        Ok(Place { offset, indent: &line[..line.iter().take_while(|byte| b" \t".contains(byte)).count()] })
    }
}

/// The bodies, without their braces, of the classes and functions that are defined in `within` under one of `names`.
fn definitions(source: &Source, within: Range<usize>, names: &str) -> Vec<Range<usize>> {
    let mut bodies = Vec::new();
    let mut at = within.start;
    while at < within.end {
        let is_destructor = at > 0 && source.at(at - 1) == b"~";
        let named = |name: &str| {
            name.starts_with('~') == is_destructor && name.trim_start_matches('~').as_bytes() == source.at(at)
        };
        let open = names.split('|').any(named).then(|| body_after(source, at)).flatten();
        if let Some((open, close)) = open.and_then(|open| Some((open, source.closing(open)?))) {
            bodies.push(open + 1..close);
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
        let keyword = if before(1) == b")" && before(4) == b"alignas" { before(5) } else { before(1) };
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
fn statement_start(source: &Source, at: usize) -> Result<usize> {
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
fn statement_end(source: &Source, at: usize) -> Result<usize> {
    let mut end = statement_start(source, at)?;
    while !matches!(source.at(end), b";" | b"{" | b"}" | b"") {
        end = if source.at(end) == b"(" { source.closing(end).unwrap_or(end) } else { end } + 1;
    }
    if source.at(end) != b";" || source.at(end + 1) == b"else" {
        bail!("on line {}, the anchor's statement is not a simple one", source.line_of(at));
    }
    Ok(end + 1)
}
