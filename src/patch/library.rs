//! The libraries that there are rules for: what nccl-patches/ holds, built into the binary.

use anyhow::{Result, ensure};
use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Version(pub [u32; 3]);

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Version, String> {
        let mut numbers = text
            .trim()
            .split('.')
            .chain(["0"; 2])
            .map(|number| number.parse().map_err(|_| format!("{text:?} is no version")));
        let mut next = || numbers.next().unwrap_or(Ok(0));
        Ok(Version([next()?, next()?, next()?]))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}.{}.{}", self.0[0], self.0[1], self.0[2])
    }
}

#[derive(Clone, Copy, PartialEq, serde::Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Family {
    Nccl,
    Rccl,
    Msccl,
    #[serde(rename = "MSCCL++")]
    Mscclpp,
    #[serde(rename = "vLLM")]
    Vllm,
    #[serde(rename = "FlashInfer")]
    FlashInfer,
    #[serde(rename = "DeepEP")]
    DeepEp,
    Nvshmem,
}

pub struct Library {
    pub family: Family,
    /// For RCCL and MSCCL, that of the NCCL which they follow. A checkout of vLLM doesn't tell.
    pub version: Option<Version>,
    /// It is a package or a prefix, with headers and without the sources of its binaries.
    pub is_installed: bool,
    /// Its folder of headers, from the top.
    pub include: &'static str,
    /// MSCCL's.
    pub has_interpreter: bool,
    /// NCCL's.
    pub has_device_api: bool,
}

impl fmt::Display for Library {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.version {
            Some(version) => write!(formatter, "{} {version}", self.name()),
            None => formatter.write_str(self.name()),
        }
    }
}

macro_rules! rules {
    ($file:literal) => {
        include_str!(concat!("../../nccl-patches/", $file))
    };
}

impl Library {
    pub fn name(&self) -> &'static str {
        ["NCCL", "RCCL", "MSCCL", "MSCCL++", "vLLM", "FlashInfer", "DeepEP", "NVSHMEM"][self.family as usize]
    }

    /// The releases that the rules were written for. Newer ones are tried.
    pub fn known(&self) -> [Version; 2] {
        match self.family {
            Family::Nccl if self.is_installed => [[2, 28, 3], [2, 32, 7]],
            Family::Nccl => [[2, 17, 1], [2, 31, 2]],
            Family::Rccl => [[2, 18, 3], [2, 28, 3]],
            Family::Msccl => [[2, 17, 1], [2, 23, 4]],
            Family::Mscclpp => [[0, 5, 0], [0, 10, 0]],
            Family::Vllm => [[0, 9, 0], [0, 36, 0]],
            Family::FlashInfer => [[0, 2, 8], [0, 7, 8]],
            Family::DeepEp => [[1, 2, 1], [2, 1, 0]],
            Family::Nvshmem => [[3, 4, 5], [3, 9, 1]],
        }
        .map(Version)
    }

    /// Whether it is a source tree of NCCL, or of a library that follows NCCL's.
    pub fn follows_nccl(&self) -> bool {
        matches!(self.family, Family::Nccl | Family::Rccl | Family::Msccl) && !self.is_installed
    }

    pub fn has_deepep_v1(&self) -> bool {
        self.family == Family::DeepEp && !self.is_installed
    }

    pub fn has_deepep_v2(&self) -> bool {
        self.family == Family::DeepEp && self.version.is_none_or(|version| version >= Version([2, 0, 0]))
    }

    /// A folder of ours, which the build finds. RCCL's build copies the sources that it knows, and is told of this one.
    pub fn header_folder(&self) -> String {
        let include = self.include;
        match self.family {
            Family::Rccl => "cclscope".to_owned(),
            Family::Mscclpp => format!("{include}/mscclpp/cclscope"),
            Family::FlashInfer => format!("{include}/flashinfer/comm/cclscope"),
            Family::DeepEp if self.has_deepep_v2() => format!("{include}/deep_ep/cclscope"),
            Family::Nvshmem => format!("{include}/non_abi/cclscope"),
            Family::Nccl if self.is_installed => format!("{include}/nccl_device/cclscope"),
            Family::Nccl | Family::Msccl | Family::Vllm | Family::DeepEp => format!("{include}/cclscope"),
        }
    }

    /// The files that a rule may change. A prefix may hold much more than this library.
    pub fn sources(&self, tree: &Path) -> Result<BTreeSet<String>> {
        let is_prefix = self.is_installed && matches!(self.family, Family::Nccl | Family::Nvshmem);
        super::tree::sources(tree, if is_prefix { "include/" } else { "" }, self.has_deepep_v2())
    }

    /// The texts of the built-in rules for this library.
    pub fn rule_files(&self) -> Result<Vec<&'static str>> {
        let oldest = self.known()[0];
        ensure!(
            self.version.is_none_or(|version| version >= oldest),
            "there are no rules for releases before {oldest}"
        );
        let is = |family| self.family == family;
        let chosen = [
            (self.follows_nccl(), rules!("nccl/rules.toml")),
            (self.has_device_api, rules!("nccl/device_api.toml")),
            (is(Family::Rccl), rules!("rccl/rules.toml")),
            (self.has_interpreter, rules!("msccl/rules.toml")),
            (is(Family::Mscclpp), rules!("mscclpp/rules.toml")),
            (is(Family::Vllm) || is(Family::FlashInfer), rules!("all-reduce/rules.toml")),
            (self.has_deepep_v1(), rules!("deepep/v1.toml")),
            (self.has_deepep_v2(), rules!("deepep/v2.toml")),
            (is(Family::Nvshmem), rules!("nvshmem/rules.toml")),
        ];
        Ok(chosen.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text).collect())
    }

    /// What the user has to do for a patch or a revert to take effect.
    pub fn next_step(&self, has_reverted: bool) -> &'static str {
        match (self.family, self.is_installed, has_reverted) {
            (Family::DeepEp | Family::FlashInfer, true, true) => "The next job gets the stock kernels.",
            (Family::DeepEp, true, false) => {
                "The next job compiles V2's kernels again: start it with `cclscope run`. V1's kernels are built \
                 already, and need a patched source tree."
            }
            (Family::FlashInfer, true, false) => {
                "The next job compiles the all-reduce again, unless flashinfer-jit-cache has it built: uninstall \
                 that. Set CCLSCOPE_DIR to record."
            }
            (_, true, true) => "Build the kernels that include its headers again.",
            (_, true, false) => {
                "Build the code that includes its headers again, and start the job with `cclscope run`."
            }
            (Family::DeepEp, false, false) => "Build it as usual, and start the job with `cclscope run`.",
            (_, false, true) => "Build it again from clean.",
            (_, false, false) => "Build it as usual, and set CCLSCOPE_DIR to record.",
        }
    }
}
