//! Applies nccl-patches/ to a source tree. All changes are worked out before any is written.

mod library;
mod lines;
mod rule;
mod tokens;

use anyhow::{Context, Result, ensure};
use library::Library;
use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

/// How each header that we add begins. A file that begins otherwise is the user's.
const HEADER_MARK: &str = "// Added by `cclscope patch`, which may replace or remove it.";
const RUNTIME_PATH_HEADER: &str = "runtime_path.h";

pub enum Goal<'a> {
    /// The patched library looks for the runtime at this path, if it finds it nowhere else.
    Patched {
        runtime: Option<&'a Path>,
    },
    Stock,
}

/// What has to change in a tree to reach a goal.
pub struct Plan {
    tree: PathBuf,
    library: &'static Library,
    version: String,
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
        let (library, version) = Library::detect(tree)?;
        let mut plan = Plan { tree: tree.to_owned(), library, version, changes: Vec::new() };
        plan.sources(&goal).with_context(|| match plan.version == library.known_version {
            true => format!("{} is left as it was", tree.display()),
            false => format!(
                "{} is left as it was: it is {}, and the rules are for {}",
                tree.display(),
                plan.subject(),
                library.known_version
            ),
        })?;
        plan.headers(&goal)?;
        plan.changes.retain(|change| change.old != change.new);
        Ok(plan)
    }

    fn read(&self, file: &str) -> Result<Option<Vec<u8>>> {
        let path = self.tree.join(file);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some).with_context(|| format!("can't read {}", path.display())),
        }
    }

    fn sources(&mut self, goal: &Goal) -> Result<()> {
        let rules = self.library.rules();
        for file in rules.iter().map(|rule| &rule.file).collect::<BTreeSet<_>>() {
            let old = self.read(file)?;
            let mut new = old.as_deref().map(lines::remove);
            if let Goal::Patched { .. } = goal {
                let rules: Vec<_> = rules.iter().filter(|rule| &rule.file == file).collect();
                let stock = new
                    .with_context(|| format!("{file}: rule `{}` doesn't fit: there is no such file", rules[0].name))?;
                new = Some(lines::insert(&stock, rules).context(file.clone())?);
            }
            self.changes.push(Change { file: file.clone(), old, new });
        }
        Ok(())
    }

    fn headers(&mut self, goal: &Goal) -> Result<()> {
        let runtime_path = match goal {
            Goal::Patched { runtime: Some(path) } => format!("#define CCLSCOPE_RUNTIME_PATH {}\n", c_string(path)),
            _ => String::new(),
        };
        for (name, text) in self.library.headers.iter().chain(&[(RUNTIME_PATH_HEADER, runtime_path.as_str())]) {
            let file = format!("{}/{name}", self.library.header_folder);
            let old = self.read(&file)?;
            let is_ours = old.as_ref().is_none_or(|old| old.starts_with(HEADER_MARK.as_bytes()));
            ensure!(is_ours, "{} was not written by cclscope: move it away", self.tree.join(&file).display());
            let new = matches!(goal, Goal::Patched { .. }).then(|| format!("{HEADER_MARK}\n{text}").into_bytes());
            self.changes.push(Change { file, old, new });
        }
        Ok(())
    }

    /// The library and its version.
    pub fn subject(&self) -> String {
        format!("{} {}", self.library.name, self.version)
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
            // Only a hunk's own writer leaves bytes that aren't UTF-8 as they are.
            diff.unified_diff().iter_hunks().try_for_each(|hunk| hunk.to_writer(&mut out))?;
        }
        out.flush()
    }

    /// Writes every new file beside its place first, so that a full disk or a folder that is read-only stops the
    /// patch before anything has changed.
    pub fn apply(&self) -> Result<()> {
        let header_folder = self.tree.join(self.library.header_folder);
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

    fn stage(&self, header_folder: &Path) -> Result<Vec<(PathBuf, Option<crate::output::Replacement>)>> {
        fs::create_dir_all(header_folder).with_context(|| format!("can't make {}", header_folder.display()))?;
        let stage = |change: &Change| {
            let path = self.tree.join(&change.file);
            let Some(text) = &change.new else { return Ok((path, None)) };
            let mut file = crate::output::Replacement::new(&path)?;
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
