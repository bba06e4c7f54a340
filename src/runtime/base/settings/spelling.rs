//! Notices a variable that is meant for us and that nothing reads.

use super::catalog;

const PREFIX: &str = "CCLSCOPE_";
/// The project's tests have many of their own.
const TEST_PREFIX: &str = "TEST_";
/// Beside the settings, these are read by the build or set by `cclscope run`.
const INTERNAL: [&str; 5] = ["BUILT_RUNTIME", "CUDA_ARCH", "HIP_ARCH", "NCCL", "RUN"];
/// A known name that is more than so many edits away is no help.
const MOST_EDITS: usize = 3;

/// None for a name that is known, or is not ours.
pub fn complaint_about_name(name: &str) -> Option<String> {
    let upper = name.to_ascii_uppercase();
    let rest = upper.strip_prefix(PREFIX).filter(|rest| !rest.starts_with(TEST_PREFIX))?;
    let edits = |known: &&str| strsim::osa_distance(rest, known);
    let settings = catalog::ALL.iter().filter_map(|setting| setting.name.strip_prefix(PREFIX));
    let nearest = settings.chain(INTERNAL).min_by_key(edits)?;
    if nearest == rest && name == upper {
        return None;
    }
    let hint = if edits(&nearest) <= MOST_EDITS { format!(": did you mean {PREFIX}{nearest}?") } else { String::new() };
    Some(format!("{} is not a setting, and is ignored{hint}", name.escape_debug()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_name_gets_the_nearest_known_one() {
        let complaint = |name| complaint_about_name(name).unwrap_or_default();
        assert_eq!(
            complaint("CCLSCOPE_WINDOWS"),
            "CCLSCOPE_WINDOWS is not a setting, and is ignored: did you mean CCLSCOPE_WINDOW?"
        );
        assert!(complaint("cclscope_sample").ends_with("did you mean CCLSCOPE_SAMPLE?"));
        assert!(complaint("CCLSCOPE_VERBOSITY_LEVEL").ends_with("and is ignored"));
        assert_eq!(["CCLSCOPE_DIR", "CCLSCOPE_TEST_DATA", "NCCL_DEBUG"].map(complaint), [""; 3]);
    }

    #[test]
    fn every_name_in_the_manual_is_known() {
        let manual = include_str!("../../../../docs/settings.md");
        let words =
            manual.split(|c: char| !c.is_ascii_uppercase() && c != '_').filter(|word| word.len() > PREFIX.len());
        assert_eq!(words.filter_map(complaint_about_name).collect::<Vec<_>>(), [""; 0]);
    }
}
