//! The libraries that there are rules for: what nccl-patches/ holds, built into the binary.

use super::rule::Rule;
use anyhow::{Context, Result};
use serde::Deserialize;
use std::path::Path;

pub struct Library {
    pub name: &'static str,
    /// The release that the rules were written for. Others are tried.
    pub known_version: &'static str,
    /// Where the headers go in the tree: a folder of ours, inside one that the build already searches.
    pub header_folder: &'static str,
    pub headers: &'static [(&'static str, &'static str)],
    rules: &'static str,
}

macro_rules! headers {
    ($($folder:literal: $($name:literal)*;)*) => {
        &[$($(($name, include_str!(concat!("../../", $folder, "/", $name))),)*)*]
    };
}

const NCCL: Library = Library {
    name: "NCCL",
    known_version: "2.30.7",
    header_folder: "src/include/cclscope",
    headers: headers! {
        "kernels/cclscope": "abi.h" "backend.h" "collective.h" "loader.h";
        "nccl-patches/nccl": "nccl_device.h" "nccl_host.h" "nccl_types.h";
    },
    rules: include_str!("../../nccl-patches/nccl/rules.toml"),
};

impl Library {
    /// The library in a source tree, and its version.
    pub fn detect(tree: &Path) -> Result<(&'static Library, String)> {
        let path = tree.join("makefiles/version.mk");
        let not_nccl = || format!("{} is not the top of an NCCL source tree", tree.display());
        let text =
            std::fs::read(&path).with_context(|| format!("can't read {}", path.display())).with_context(not_nccl)?;
        let text = String::from_utf8_lossy(&text);
        let number = |name: &str| {
            let value = text.lines().find_map(|line| line.split_once('=').filter(|(left, _)| left.contains(name)));
            value.map(|(_, number)| number.trim()).with_context(|| format!("{} has no {name}", path.display()))
        };
        let numbers: Result<Vec<&str>> = ["NCCL_MAJOR", "NCCL_MINOR", "NCCL_PATCH"].into_iter().map(number).collect();
        Ok((&NCCL, numbers.with_context(not_nccl)?.join(".")))
    }

    pub fn rules(&self) -> Vec<Rule> {
        #[derive(Deserialize)]
        struct File {
            rule: Vec<Rule>,
        }
        toml::from_str::<File>(self.rules).expect("the built-in rules parse").rule
    }
}
