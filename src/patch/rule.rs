//! A rule, and the places in a file that it names.

use super::library::{Family, Library, Version};
use super::syntax::{Definition, definitions, statement_end, statement_start};
use super::tokens::Source;
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use std::collections::BTreeSet;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub name: String,
    /// `a|b` is the first that is there, `*` is any text, and `{include}` is the library's folder of headers.
    file: String,
    since: Option<Version>,
    below: Option<Version>,
    /// If there is no list, the rule is for every library.
    libraries: Option<Vec<Family>>,
    /// If it is given, the rule is only for installed packages, or only for source trees.
    installed: Option<bool>,
    /// Definitions of classes or functions, outermost first. `a|b` is either, `*` is any text, and `!c` is not that.
    #[serde(default, rename = "in")]
    scope: Vec<String>,
    /// Tokens that the innermost one has before its body.
    signature: Option<String>,
    unless: Option<String>,
    at: Position,
    /// Tokens to look for, with `before` and `after`. Of several, the first that is found counts.
    anchor: Option<Anchors>,
    #[serde(default)]
    matches: Matches,
    #[serde(default)]
    insert: String,
    /// With `before`: another line, for the start of the first block from the anchor's statement on.
    inside: Option<String>,
    /// With `check`: the only runs of tokens in which the anchor may appear.
    #[serde(default)]
    only_in: Vec<String>,
    /// With `check`: why any other use is refused.
    reason: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a string or an array of strings")]
enum Anchors {
    One(String),
    Several(Vec<String>),
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Matches {
    #[default]
    One,
    /// One or more. With these two, a body on one line is passed over.
    Some,
    Any,
    #[serde(untagged)]
    Exactly(usize),
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Position {
    /// After the file's first `#include`.
    Includes,
    /// First and last in the definition.
    Start,
    End,
    /// Beside the statement that has the anchor in it.
    Before,
    After,
    /// After the first line that starts with an anchor, in a file that isn't C++ or among directives.
    AfterLine,
    /// Nowhere: the rule inserts nothing, and refuses a tree that uses the anchor in a way that it doesn't list.
    Check,
}

/// A line, and where it goes.
pub struct Place<'a> {
    pub offset: usize,
    pub indent: &'a [u8],
    pub text: String,
}

pub fn built_in(library: &Library) -> Result<Vec<Rule>> {
    Ok(library.rule_files()?.into_iter().flat_map(|text| parse(text).expect("the built-in rules parse")).collect())
}

pub fn parse(text: &str) -> Result<Vec<Rule>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct File {
        rule: Vec<Rule>,
    }
    let rules = toml::from_str::<File>(text.trim_start_matches('\u{feff}'))?.rule;
    for Rule { name, insert, inside, at, only_in, .. } in &rules {
        let is_plain =
            !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        ensure!(is_plain, "the name {name:?} is not one of letters, digits, - and _");
        let mut lines = std::iter::once(insert).chain(inside);
        ensure!(!lines.any(|line| line.contains(['\n', '\r'])), "rule `{name}` inserts more than one line");
        ensure!(inside.is_none() || *at == Position::Before, "rule `{name}` has `inside`, which goes with `before`");
        if *at == Position::Check {
            ensure!(
                insert.is_empty() && !only_in.is_empty(),
                "rule `{name}` is a check: it takes `only_in`, and no `insert`"
            );
        } else {
            ensure!(!insert.is_empty() && only_in.is_empty(), "rule `{name}` takes `insert`, and no `only_in`");
        }
    }
    Ok(rules)
}

/// Where these tokens start.
fn find(source: &Source, within: std::ops::Range<usize>, words: &str) -> Vec<usize> {
    let tokens = Source::new(words.as_bytes()).tokens;
    within
        .filter(|&at| !tokens.is_empty() && tokens.iter().enumerate().all(|(n, token)| source.at(at + n) == token.text))
        .collect()
}

/// The tokens that are part of any of these runs of tokens.
fn tokens_in(source: &Source, within: std::ops::Range<usize>, runs: &[String]) -> BTreeSet<usize> {
    let mut covered = BTreeSet::new();
    for run in runs {
        let length = Source::new(run.as_bytes()).tokens.len();
        for start in find(source, within.clone(), run) {
            // Each character of punctuation is a token, so `word &` is also found in `word &&`, which tests all bits.
            let end = start + length;
            let splits_operator =
                matches!((source.at(end - 1), source.at(end)), (b"&", b"&") | (b"|", b"|") | (b"=", b"="));
            if !splits_operator {
                covered.extend(start..end);
            }
        }
    }
    covered
}

impl Rule {
    pub fn applies_to(&self, library: &Library) -> bool {
        // A tree that doesn't tell its version is taken to be the newest.
        let version = library.version.unwrap_or(library.known()[1]);
        self.since.is_none_or(|since| since <= version)
            && self.below.is_none_or(|below| version < below)
            && self.installed.is_none_or(|installed| installed == library.is_installed)
            && self.libraries.as_ref().is_none_or(|families| families.contains(&library.family))
    }

    /// Whether a tree in which it inserts no line is refused.
    pub fn must_insert(&self) -> bool {
        !self.is_optional() && self.at != Position::Check
    }

    fn is_optional(&self) -> bool {
        self.matches == Matches::Any
    }

    /// Those among a tree's that it is for.
    pub fn files<'a>(&self, all: &'a BTreeSet<String>, library: &Library) -> Result<Vec<&'a String>> {
        let file = self.file.replace("{include}", library.include);
        let fitting = |pattern: &str| {
            all.iter().filter(|file| super::tree::fits(pattern.trim_start_matches("./"), file)).collect::<Vec<_>>()
        };
        let found = file.split('|').map(fitting).find(|files| !files.is_empty()).or(self.is_optional().then(Vec::new));
        found.with_context(|| format!("{file}: rule `{}` doesn't fit: there is no such file", self.name))
    }

    fn anchors(&self) -> &[String] {
        match &self.anchor {
            Some(Anchors::One(anchor)) => std::slice::from_ref(anchor),
            Some(Anchors::Several(anchors)) => anchors,
            None => &[],
        }
    }

    /// In one of several files it need find nothing.
    pub fn places<'a>(&self, source: &Source<'a>) -> Result<Vec<Place<'a>>> {
        let bare = |offset| Ok(vec![Place { offset, indent: b"", text: self.insert.clone() }]);
        if self.at == Position::Includes {
            return bare(source.after_include.context("the file has no #include")?);
        } else if let (Position::AfterLine, anchors @ [anchor, ..]) = (self.at, self.anchors()) {
            let lines: Vec<_> = source.text.split_inclusive(|&byte| byte == b'\n').collect();
            let index = anchors.iter().find_map(|anchor| {
                lines.iter().position(|line| line.starts_with(anchor.as_bytes()) && line.ends_with(b"\n"))
            });
            return bare(
                lines[..=index.with_context(|| format!("no line starts with `{anchor}`"))?]
                    .iter()
                    .map(|line| line.len())
                    .sum(),
            );
        }
        let may_miss = self.is_optional() || self.file.contains('*');
        let mut scopes = vec![Definition { name: usize::MAX, body: 0..source.tokens.len() }];
        for names in &self.scope {
            scopes = scopes.into_iter().flat_map(|outer| definitions(source, outer.body, names)).collect();
            ensure!(!scopes.is_empty() || may_miss, "there is no definition of `{names}`");
        }
        scopes.retain(|scope| {
            self.signature.as_ref().is_none_or(|words| !find(source, scope.name..scope.body.start, words).is_empty())
                && self.unless.as_ref().is_none_or(|words| find(source, scope.body.clone(), words).is_empty())
        });
        if self.at == Position::Check {
            self.check_uses(source, &scopes, may_miss)?;
            return Ok(Vec::new());
        }
        // Each line goes before one of these tokens.
        let followers: Vec<(usize, &Definition)> = match (self.at, self.anchors()) {
            (Position::Start | Position::End, []) if self.scope.is_empty() => bail!("`start` and `end` need `in`"),
            (Position::Start, []) => scopes.iter().map(|scope| (scope.body.start, scope)).collect(),
            (Position::End, []) => scopes.iter().map(|scope| (scope.body.end, scope)).collect(),
            (Position::Before | Position::After, anchors @ [_, ..]) => {
                let beside = if self.at == Position::Before { statement_start } else { statement_end };
                let all = |anchor| {
                    scopes
                        .iter()
                        .flat_map(|scope| {
                            find(source, scope.body.clone(), anchor).into_iter().map(move |at| (at, scope))
                        })
                        .collect::<Vec<_>>()
                };
                let found =
                    anchors.iter().map(|anchor| all(anchor)).find(|found| !found.is_empty()).unwrap_or_default();
                found.into_iter().map(|(at, scope)| Ok((beside(source, at)?, scope))).collect::<Result<_>>()?
            }
            _ => bail!("an anchor goes with `before` and `after`, and only with those"),
        };
        let (what, count) = (self.anchors().first().or(self.scope.last()).unwrap_or(&self.file), followers.len());
        let place = |(follower, scope): (usize, &Definition)| self.lines_at(source, follower, scope);
        let expected = if let Matches::Exactly(expected) = self.matches { expected } else { 1 };
        let is_counted = matches!(self.matches, Matches::One | Matches::Exactly(_));
        if is_counted {
            ensure!(count == expected || (count == 0 && may_miss), "`{what}` is found {count} times, not {expected}");
        }
        let places: Vec<_> = followers
            .into_iter()
            .map(place)
            .filter(|place| is_counted || place.is_ok() || self.at != Position::Start)
            .collect::<Result<_>>()?;
        ensure!(is_counted || !places.is_empty() || may_miss, "`{what}` is found nowhere that a line can go");
        Ok(places.into_iter().flatten().collect())
    }

    /// The line that goes before the token `follower`, and the one for `inside`.
    fn lines_at<'a>(&self, source: &Source<'a>, follower: usize, scope: &Definition) -> Result<Vec<Place<'a>>> {
        let name = String::from_utf8_lossy(source.at(scope.name));
        let mut lines = vec![place(source, self.at, follower, self.insert.replace("{name}", &name))?];
        if let Some(inside) = &self.inside {
            let brace = (follower..scope.body.end).find(|&at| source.at(at) == b"{");
            let brace = brace.with_context(|| format!("no block follows line {}", source.line_of(follower)))?;
            lines.push(place(source, Position::Start, brace + 1, inside.replace("{name}", &name))?);
        }
        Ok(lines)
    }

    /// An anchor that is gone is refused too, since the code that the rule vouches for must then be somewhere else.
    fn check_uses(&self, source: &Source, scopes: &[Definition], may_miss: bool) -> Result<()> {
        let [anchor] = self.anchors() else { bail!("`check` needs one anchor") };
        let reason = self.reason.as_ref().map_or(String::new(), |reason| format!(": {reason}"));
        let mut is_used = false;
        for scope in scopes {
            let allowed = tokens_in(source, scope.body.clone(), &self.only_in);
            for at in find(source, scope.body.clone(), anchor) {
                let line = source.line_of(at);
                ensure!(
                    allowed.contains(&at),
                    "line {line} uses `{anchor}` in a way that the rule doesn't allow{reason}"
                );
                is_used = true;
            }
        }
        ensure!(is_used || may_miss, "`{anchor}` is not found{reason}");
        Ok(())
    }
}

/// Puts the line before the token `follower`.
fn place<'a>(source: &Source<'a>, at: Position, follower: usize, text: String) -> Result<Place<'a>> {
    let previous = follower.saturating_sub(1);
    let after = source.tokens.get(previous).context("the file has no code")?.start;
    let before = source.tokens.get(follower).map_or(source.text.len(), |token| token.start);
    let mut between = source.free_lines.iter().filter(|&&line| after < line && line <= before);
    // Staying next to the code that the rule names keeps the line on its side of any #if.
    let offset = if matches!(at, Position::Start | Position::After) { between.next() } else { between.next_back() };
    let offset =
        *offset.with_context(|| format!("line {} has other code where ours would go", source.line_of(previous)))?;
    let model = match at {
        Position::Start | Position::Before => follower,
        _ if source.at(previous) == b";" => statement_start(source, previous).unwrap_or(previous),
        _ => previous,
    };
    let upto = &source.text[..source.tokens[model.min(source.tokens.len() - 1)].start];
    let line = upto.rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
    Ok(Place { offset, indent: &line[..line.iter().take_while(|byte| b" \t".contains(byte)).count()], text })
}
