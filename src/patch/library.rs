//! The libraries that there are rules for: what nccl-patches/ holds, built into the binary.

use anyhow::{Context, Result, ensure};
use std::fmt;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Version([u32; 3]);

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
}

pub struct Library {
    pub family: Family,
    /// For RCCL and MSCCL, that of the NCCL which they follow.
    pub version: Version,
    has_interpreter: bool,
}

macro_rules! files {
    ($($folder:literal: $($name:literal)*;)*) => {
        [$($(($name, include_str!(concat!("../../", $folder, "/", $name))),)*)*]
    };
}

/// Each comes after those that it includes.
const RECORDER: [(&str, &str); 5] = files! {
    "kernels/cclscope": "abi.h" "backend.h" "loader.h" "names.h";
    "kernels": "cclscope.h";
};

fn text_of(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&std::fs::read(path).with_context(|| format!("can't read {}", path.display()))?)
        .into_owned())
}

/// From lines that set `PREFIX_MAJOR` and so on.
fn version_in(path: &Path, prefix: &str) -> Result<Version> {
    let text = text_of(path)?;
    let number = |part: &str| {
        let name = format!("{prefix}_{part}");
        let value = text
            .lines()
            .find_map(|line| line.split_once(&name)?.1.trim_matches(|c: char| !c.is_ascii_alphanumeric()).parse().ok());
        value.with_context(|| format!("{} has no {name}", path.display()))
    };
    Ok(Version([number("MAJOR")?, number("MINOR")?, number("PATCH")?]))
}

impl Library {
    pub fn detect(tree: &Path) -> Result<Library> {
        let has_interpreter = tree.join("src/include/msccl/msccl_struct.h").exists();
        let (family, version) = if tree.join("include/mscclpp/core.hpp").exists() {
            let stated = text_of(&tree.join("VERSION")).ok().and_then(|text| Version::try_from(text).ok());
            (Family::Mscclpp, stated.map_or_else(|| version_in(&tree.join("CMakeLists.txt"), "MSCCLPP"), Ok))
        } else {
            let is_rccl = text_of(&tree.join("CMakeLists.txt")).is_ok_and(|text| text.contains("project(rccl"));
            let family = if is_rccl {
                Family::Rccl
            } else if has_interpreter {
                Family::Msccl
            } else {
                Family::Nccl
            };
            (family, version_in(&tree.join("makefiles/version.mk"), "NCCL"))
        };
        let version = version.with_context(|| {
            format!("{} is not the top of an NCCL, RCCL, MSCCL or MSCCL++ source tree", tree.display())
        })?;
        Ok(Library { family, version, has_interpreter })
    }

    pub fn name(&self) -> &'static str {
        ["NCCL", "RCCL", "MSCCL", "MSCCL++"][self.family as usize]
    }

    /// The releases that the rules were written for. Newer ones are tried.
    pub fn known(&self) -> [Version; 2] {
        match self.family {
            Family::Nccl => [[2, 17, 1], [2, 31, 2]],
            Family::Rccl => [[2, 18, 3], [2, 28, 3]],
            Family::Msccl => [[2, 17, 1], [2, 23, 4]],
            Family::Mscclpp => [[0, 5, 0], [0, 10, 0]],
        }
        .map(Version)
    }

    /// A folder of ours, which the build finds. RCCL's build copies the sources that it knows, and is told of this one.
    pub fn header_folder(&self) -> &'static str {
        match self.family {
            Family::Nccl | Family::Msccl => "src/include/cclscope",
            Family::Rccl => "cclscope",
            Family::Mscclpp => "include/mscclpp/cclscope",
        }
    }

    /// `settings` are lines that come before all others.
    pub fn headers(&self, settings: &str) -> Vec<(&'static str, String)> {
        if self.family == Family::Mscclpp {
            // It installs only files that end in .hpp.
            let texts = RECORDER
                .map(|(_, text)| text)
                .into_iter()
                .chain([include_str!("../../nccl-patches/mscclpp/mscclpp.h")]);
            let lines =
                texts.flat_map(|text| text.split_inclusive('\n')).filter(|line| !line.starts_with("#include \""));
            return vec![("cclscope.hpp", format!("#pragma once\n{settings}{}", lines.collect::<String>()))];
        }
        let glue = files! {
            "kernels/cclscope": "collective.h";
            "nccl-patches/nccl": "nccl_types.h" "nccl_host.h" "nccl_device.h" "batches_host.h" "batches_device.h"
                                 "elements_host.h" "elements_device.h" "symmetric.h";
            "nccl-patches/rccl": "rccl_host.h";
            "nccl-patches/msccl": "msccl_host.h" "msccl_device.h";
        };
        let (is_rccl, has_interpreter) = (u8::from(self.family == Family::Rccl), u8::from(self.has_interpreter));
        let settings = format!(
            "#pragma once\n{settings}#define CCLSCOPE_LIBRARY \"{} {}\"\n#define CCLSCOPE_RCCL {is_rccl}\n#define CCLSCOPE_MSCCL {has_interpreter}\n",
            self.name(),
            self.version
        );
        RECORDER
            .into_iter()
            .chain(glue)
            .map(|(name, text)| (name, text.to_owned()))
            .chain([("settings.h", settings)])
            .collect()
    }

    /// The texts of the built-in rules for this library.
    pub fn rule_files(&self) -> Result<Vec<&'static str>> {
        ensure!(self.version >= self.known()[0], "there are no rules for releases before {}", self.known()[0]);
        let [nccl, rccl, msccl, mscclpp] =
            files! { "nccl-patches": "nccl/rules.toml" "rccl/rules.toml" "msccl/rules.toml" "mscclpp/rules.toml"; };
        let is = |family| self.family == family;
        let chosen = [
            (!is(Family::Mscclpp), nccl),
            (is(Family::Rccl), rccl),
            (self.has_interpreter, msccl),
            (is(Family::Mscclpp), mscclpp),
        ];
        Ok(chosen.into_iter().filter(|(applies, _)| *applies).map(|(_, (_, text))| text).collect())
    }
}
