//! Applies nccl-patches/ to a source tree. All changes are worked out before any is written.

mod detect;
mod headers;
mod library;
mod lines;
mod rule;
mod syntax;
mod tokens;
mod tree;

use anyhow::{Context, Result, bail, ensure};
use library::Library;
use rule::Rule;
use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

/// How each file that we add begins, after its sign for a comment. A file that begins otherwise is the user's.
const HEADER_MARK: &str = "Added by `cclscope patch`, which may replace or remove it.";

fn comment_sign(file: &str) -> &'static str {
    if file.ends_with(".txt") || file.ends_with(".py") { "#" } else { "//" }
}

pub enum Goal<'a> {
    /// The patched library looks for the runtime at this path, if it finds it nowhere else.
    Patched {
        runtime: Option<&'a Path>,
        /// Files with the user's.
        own_rules: &'a [PathBuf],
    },
    Stock,
}

/// What has to change in a tree to reach a goal.
pub struct Plan {
    tree: PathBuf,
    library: Library,
    changes: Vec<Change>,
}

/// `None`: there is no such file.
struct Change {
    file: String,
    old: Option<Vec<u8>>,
    new: Option<Vec<u8>>,
}

impl Plan {
    pub fn new(tree: &Path, goal: Goal) -> Result<Plan> {
        let mut plan = Plan { tree: tree.to_owned(), library: detect::library(tree)?, changes: Vec::new() };
        plan.sources(&goal).with_context(|| {
            let why = plan.novelty().map_or(String::new(), |why| format!(": {why}"));
            format!("{} is left as it was{why}", tree.display())
        })?;
        plan.headers(&goal)?;
        plan.changes.retain(|change| change.old != change.new);
        Ok(plan)
    }

    /// If the rules were written for other releases.
    pub fn novelty(&self) -> Option<String> {
        let [oldest, newest] = self.library.known();
        (!(oldest..=newest).contains(&self.library.version?))
            .then(|| format!("it is {}, and the rules are for {oldest} to {newest}", self.subject()))
    }

    fn read(&self, file: &str) -> Result<Option<Vec<u8>>> {
        let path = self.tree.join(file);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some).with_context(|| format!("can't read {}", path.display())),
        }
    }

    fn rules(&self, goal: &Goal) -> Result<Vec<Rule>> {
        let Goal::Patched { own_rules, .. } = goal else { return Ok(Vec::new()) };
        let mut rules = rule::built_in(&self.library)?;
        for path in *own_rules {
            let own = fs::read_to_string(path).map_err(Into::into).and_then(|text| rule::parse(&text));
            rules.extend(own.with_context(|| format!("can't read {}", path.display()))?);
        }
        rules.retain(|rule| rule.applies_to(&self.library));
        Ok(rules)
    }

    /// Any file may have lines from an earlier patch, with other rules.
    fn sources(&mut self, goal: &Goal) -> Result<()> {
        let (rules, mut files) = (self.rules(goal)?, self.library.sources(&self.tree)?);
        files.retain(|file| !Path::new(file).starts_with(self.library.header_folder()));
        let mut by_file: BTreeMap<&String, Vec<usize>> = BTreeMap::new();
        for (index, rule) in rules.iter().enumerate() {
            rule.files(&files, &self.library)?
                .into_iter()
                .for_each(|file| by_file.entry(file).or_default().push(index));
        }
        let mut counts = vec![0; rules.len()];
        for file in &files {
            let Some(old) = self.read(file)? else { continue };
            let mut new = lines::remove(&old);
            if let Some(indices) = by_file.get(file) {
                let own = Vec::from_iter(indices.iter().map(|&index| &rules[index]));
                let (patched, found) = lines::insert(&new, &own, comment_sign(file)).context(file.clone())?;
                indices.iter().zip(found).for_each(|(&index, count)| counts[index] += count);
                new = patched;
            }
            self.changes.extend((old != new).then(|| Change { file: file.clone(), old: Some(old), new: Some(new) }));
        }
        match rules.iter().zip(counts).find(|(rule, count)| *count == 0 && rule.must_insert()) {
            Some((rule, _)) => bail!("rule `{}` doesn't fit: it finds no place in any of its files", rule.name),
            None => Ok(()),
        }
    }

    fn headers(&mut self, goal: &Goal) -> Result<()> {
        let settings = match goal {
            Goal::Patched { runtime: Some(path), .. } => format!("#define CCLSCOPE_RUNTIME_PATH {}\n", c_string(path)),
            _ => String::new(),
        };
        for headers::Header { file, text } in headers::of(&self.library, &settings) {
            let mark = format!("{} {HEADER_MARK}", comment_sign(&file));
            let old = self.read(&file)?;
            let is_ours = old.as_ref().is_none_or(|old| old.starts_with(mark.as_bytes()));
            ensure!(is_ours, "{} was not written by cclscope: move it away", self.tree.join(&file).display());
            let new = matches!(goal, Goal::Patched { .. }).then(|| format!("{mark}\n{text}").into_bytes());
            self.changes.push(Change { file, old, new });
        }
        Ok(())
    }

    /// The library and its version.
    pub fn subject(&self) -> String {
        self.library.to_string()
    }

    /// What the user has to do for the patch or the revert to take effect.
    pub fn next_step(&self, has_reverted: bool) -> &'static str {
        self.library.next_step(has_reverted)
    }

    pub fn changed_files(&self) -> usize {
        self.changes.len()
    }

    /// A unified diff, for `patch -p1` or `git apply`.
    pub fn write_diff(&self, mut out: impl Write) -> io::Result<()> {
        for Change { file, old, new } in &self.changes {
            let label = |side: &str, text: &Option<_>| {
                text.as_ref().map_or("/dev/null".to_owned(), |_| format!("{side}/{file}"))
            };
            let [before, after]: [Vec<&[u8]>; 2] = [old, new]
                .map(|text| text.as_deref().unwrap_or_default().split_inclusive(|&byte| byte == b'\n').collect());
            let diff = similar::TextDiff::configure().newline_terminated(true).diff_slices(&before, &after);
            writeln!(out, "--- {}\n+++ {}", label("a", old), label("b", new))?;
            // The crate's own writers change bytes that aren't UTF-8, or take a lone carriage return for a line break.
            for hunk in diff.unified_diff().iter_hunks() {
                writeln!(out, "{}", hunk.header())?;
                for change in hunk.iter_changes() {
                    let end = if change.value().ends_with(b"\n") { "" } else { "\n\\ No newline at end of file\n" };
                    out.write_all(&[change.tag().to_string().as_bytes(), change.value(), end.as_bytes()].concat())?;
                }
            }
        }
        out.flush()
    }

    /// Writes every new file beside its place first, so that a full disk or a folder that is read-only stops the
    /// patch before anything has changed.
    pub fn apply(&self) -> Result<()> {
        let header_folder = self.tree.join(self.library.header_folder());
        let outcome = self.stage(&header_folder).and_then(|staged| {
            staged.into_iter().try_for_each(|(path, file)| match file {
                Some(file) => file.finish(),
                None => fs::remove_file(&path).with_context(|| format!("can't remove {}", path.display())),
            })
        });
        // This succeeds only if the folder is empty.
        let _ = fs::remove_dir(header_folder);
        outcome
    }

    fn stage(&self, header_folder: &Path) -> Result<Vec<(PathBuf, Option<crate::export::file::Replacement>)>> {
        if self.changes.iter().any(|change| self.tree.join(&change.file).starts_with(header_folder)) {
            fs::create_dir_all(header_folder).with_context(|| format!("can't make {}", header_folder.display()))?;
        }
        let stage = |change: &Change| {
            let path = self.tree.join(&change.file);
            let Some(text) = &change.new else { return Ok((path, None)) };
            let mut file = crate::export::file::Replacement::new(&path)?;
            file.write_all(text).with_context(|| format!("can't write {}", path.display()))?;
            Ok((path, Some(file)))
        };
        self.changes.iter().map(stage).collect()
    }
}

fn c_string(path: &Path) -> String {
    let escaped = path.as_os_str().as_encoded_bytes().iter().map(|&byte| match byte {
        b' '..=b'~' if !b"\"\\?".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    });
    format!("\"{}\"", escaped.collect::<String>())
}
