//! Which profile and which run a file belongs to. JAX writes each profile into a folder of its own, in up to three forms.

use super::xplane;
use crate::input::compression::plain_name;
use crate::input::format::Origin;
use crate::input::text;
use anyhow::Result;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// What follows the host's name, from the form that says most to the one that says least.
const ENDINGS: [&str; 2] = [".xplane.pb", ".trace.json"];
/// `create_perfetto_trace` writes one host's JSON a second time, under this name.
const PERFETTO_COPY: &str = "perfetto_trace.json";

fn name(path: &Path) -> &str {
    Path::new(plain_name(path)).to_str().unwrap_or_default()
}

pub fn host_in_name(path: &Path) -> Option<String> {
    ENDINGS.iter().find_map(|ending| name(path).strip_suffix(ending)).map(str::to_owned)
}

fn form(path: &Path) -> usize {
    ENDINGS.iter().position(|ending| name(path).ends_with(ending)).unwrap_or(ENDINGS.len())
}

/// Equal for the forms of one profile, apart from the copy for Perfetto.
fn profile_name(path: &Path) -> PathBuf {
    host_in_name(path).map_or_else(|| path.to_owned(), |host| path.with_file_name(host))
}

/// The files of each profile, the fullest first. `paths` are sorted.
pub fn by_profile(paths: &[PathBuf]) -> Vec<Vec<&Path>> {
    let mut profiles: BTreeMap<PathBuf, Vec<&Path>> = BTreeMap::new();
    for path in paths {
        let mut siblings = paths.iter().filter(|other| other.parent() == path.parent());
        let original =
            if name(path) == PERFETTO_COPY { siblings.find(|other| form(other) < ENDINGS.len()) } else { None };
        profiles.entry(profile_name(original.unwrap_or(path))).or_default().push(path);
    }
    let mut profiles = Vec::from_iter(profiles.into_values());
    for forms in &mut profiles {
        forms.sort_by_key(|path| form(path));
    }
    profiles
}

/// A fuller form of the same profile in the file's folder.
fn fuller_form(path: &Path) -> Option<PathBuf> {
    if name(path) != PERFETTO_COPY {
        return Some(path.with_file_name(host_in_name(path)? + ENDINGS[0])).filter(|fuller| fuller.exists());
    }
    let siblings = fs::read_dir(path.with_file_name(".")).ok()?.flatten().map(|entry| entry.file_name());
    siblings.map(|sibling| path.with_file_name(sibling)).filter(|other| form(other) < ENDINGS.len()).min()
}

/// Only `xplane.pb` has the wall clock, which tells runs apart. Without it, a host's second profile is of another run.
pub fn origin(path: &Path) -> Result<Origin> {
    let id = |path: &Path| profile_name(path).display().to_string();
    if let Some(fuller) = fuller_form(path).filter(|fuller| fuller != path) {
        return Ok(Origin { ids: vec![id(&fuller)], ..Origin::default() });
    }
    let is_xplane = xplane::starts(&text::read(path, Some(xplane::START_BYTES))?.bytes);
    let outline = if is_xplane { xplane::outline(text::map(path)?) } else { xplane::Outline::default() };
    let host = outline.host.or_else(|| host_in_name(path)).unwrap_or_else(|| name(path).to_owned());
    // A launcher may show each process of a host only its own GPU, which all of them then call GPU 0.
    let may_share_host = outline.time.is_some() && outline.busy_gpus <= 1;
    let places = if may_share_host { Vec::new() } else { vec![format!("host {host}")] };
    Ok(Origin { places, ids: vec![id(path)], time: outline.time, ..Origin::default() })
}
