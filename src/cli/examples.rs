//! The stored inputs that the manual's guides use, so that a reader can follow them without the source.

use crate::export::file::make_folder;
use anyhow::{Context, Result, ensure};
use include_dir::{Dir, include_dir};
use std::path::Path;

static EXAMPLES: Dir = include_dir!("$CARGO_MANIFEST_DIR/samples/examples");

pub fn write(folder: &Path) -> Result<()> {
    check_nothing_is_lost(&EXAMPLES, folder)?;
    make_folder(folder)?;
    EXAMPLES.extract(folder).with_context(|| format!("can't write to {}", folder.display()))?;
    super::say(&format!("Wrote the examples to {}. Its README.md says what each one is.", folder.display()));
    Ok(())
}

fn check_nothing_is_lost(examples: &Dir, folder: &Path) -> Result<()> {
    for file in examples.files() {
        let path = folder.join(file.path());
        let is_safe = !path.exists() || std::fs::read(&path).is_ok_and(|bytes| bytes == file.contents());
        ensure!(is_safe, "{} would be overwritten. Choose another folder with -o", path.display());
    }
    examples.dirs().try_for_each(|inner| check_nothing_is_lost(inner, folder))
}
