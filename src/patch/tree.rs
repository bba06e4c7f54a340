//! The files of a source tree.

use anyhow::{Context, Result};
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

const EXTENSIONS: [&str; 9] = ["h", "hh", "hpp", "cuh", "c", "cc", "cpp", "cu", "hip"];

/// Whether a name fits a pattern in which `*` stands for any text.
pub fn fits(pattern: &str, name: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return pattern == name };
    name.strip_prefix(head)
        .is_some_and(|tail| (0..=tail.len()).any(|at| tail.get(at..).is_some_and(|tail| fits(rest, tail))))
}

/// All that a rule may change, by their paths from the top. Hidden folders and those of builds are left out.
/// `within` is empty or ends in a slash.
pub fn sources(top: &Path, within: &str, with_python: bool) -> Result<BTreeSet<String>> {
    let (mut files, mut folders) = (BTreeSet::new(), vec![within.to_owned()]);
    while let Some(folder) = folders.pop() {
        let path = top.join(&folder);
        for entry in fs::read_dir(&path)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            .with_context(|| format!("can't read {}", path.display()))?
        {
            let Ok(name) = entry.file_name().into_string() else { continue };
            let is_source = name.rsplit_once('.').is_some_and(|(_, extension)| EXTENSIONS.contains(&extension));
            // A link is followed only at the top, so that none leads in a circle.
            let is_folder = if name == "src" && folder.is_empty() {
                entry.path().is_dir()
            } else {
                entry.file_type().is_ok_and(|kind| kind.is_dir())
            };
            if is_folder && !name.starts_with('.') && !(folder.is_empty() && name.starts_with("build")) {
                folders.push(format!("{folder}{name}/"));
            } else if (is_source || name == "CMakeLists.txt" || (with_python && name.ends_with(".py")))
                && entry.path().is_file()
            {
                files.insert(format!("{folder}{name}"));
            }
        }
    }
    Ok(files)
}
