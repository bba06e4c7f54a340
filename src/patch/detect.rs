//! Tells which library and release a folder holds.

use super::library::{Family, Library, Version};
use anyhow::{Context, Result, bail};
use std::path::Path;

/// A file that only one kind of folder has.
struct Sign {
    file: &'static str,
    family: Family,
    is_installed: bool,
    include: &'static str,
}

#[rustfmt::skip]
const SIGNS: [Sign; 11] = [
    Sign { file: "include/mscclpp/core.hpp",                                 family: Family::Mscclpp,    is_installed: false, include: "include" },
    Sign { file: "makefiles/version.mk",                                     family: Family::Nccl,       is_installed: false, include: "src/include" },
    Sign { file: "csrc/custom_all_reduce.cuh",                               family: Family::Vllm,       is_installed: false, include: "csrc" },
    Sign { file: "include/flashinfer/comm/vllm_custom_all_reduce.cuh",      family: Family::FlashInfer, is_installed: false, include: "include" },
    Sign { file: "data/include/flashinfer/comm/vllm_custom_all_reduce.cuh", family: Family::FlashInfer, is_installed: true,  include: "data/include" },
    Sign { file: "csrc/kernels/legacy/internode_ll.cu",                      family: Family::DeepEp,     is_installed: false, include: "deep_ep/include" },
    Sign { file: "csrc/kernels/internode_ll.cu",                             family: Family::DeepEp,     is_installed: false, include: "csrc" },
    Sign { file: "include/deep_ep/common/comm.cuh",                          family: Family::DeepEp,     is_installed: true,  include: "include" },
    Sign { file: "include/nccl_device.h",                                    family: Family::Nccl,       is_installed: true,  include: "include" },
    Sign { file: "include/c_api/nvshmem_version.h",                          family: Family::Nvshmem,    is_installed: true,  include: "include" },
    Sign { file: "include/non_abi/nvshmem_version.h",                        family: Family::Nvshmem,    is_installed: true,  include: "include" },
];

/// Files of folders that a user may well try, and what to say of each.
const NEAR_MISSES: [(&str, &str); 5] = [
    (
        "distributed/device_communicators",
        "an installed vLLM, whose kernels are built already: patch its source tree, or record with --hooks",
    ),
    (
        "include/nccl.h",
        "an installed NCCL without the device API, whose kernels are built already: patch its source tree",
    ),
    (
        "src/include/nvshmem.h",
        "NVSHMEM's source tree: build and install it, and patch the folder that it is installed in",
    ),
    ("nvidia", "a folder of packages: name one of them, such as deep_ep, flashinfer, nvidia/nccl or nvidia/nvshmem"),
    (
        "buffer.py",
        "a package whose kernels are built already, as DeepEP V1's are: patch its source tree, or record with --hooks",
    ),
];

fn text_of(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&std::fs::read(path).with_context(|| format!("can't read {}", path.display()))?)
        .into_owned())
}

/// From lines that set `PREFIX_MAJOR` and so on, each with `suffix` after it.
fn version_in(path: &Path, prefix: &str, suffix: &str) -> Result<Version> {
    let text = text_of(path)?;
    let number = |part: &str| {
        let name = format!("{prefix}_{part}{suffix}");
        let value = text
            .lines()
            .find_map(|line| line.split_once(&name)?.1.trim_matches(|c: char| !c.is_ascii_alphanumeric()).parse().ok());
        value.with_context(|| format!("{} has no {name}", path.display()))
    };
    Ok(Version([number("MAJOR")?, number("MINOR")?, number("PATCH")?]))
}

/// The numbers that follow `key` at the start of a line, without any `.post1` or `+local` after them.
fn version_after(path: &Path, key: &str) -> Option<Version> {
    let text = text_of(path).ok()?;
    text.lines().find_map(|line| {
        let rest = line.trim_start().strip_prefix(key)?.trim_start_matches(|c: char| !c.is_ascii_digit());
        let numbers = rest.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
        Version::try_from(numbers.trim_end_matches('.').to_owned()).ok()
    })
}

fn version(tree: &Path, sign: &Sign) -> Result<Option<Version>> {
    let after = |file: &str, key: &str| version_after(&tree.join(file), key);
    Ok(match (sign.family, sign.is_installed) {
        (Family::Mscclpp, _) => match after("VERSION", "") {
            None => Some(version_in(&tree.join("CMakeLists.txt"), "MSCCLPP", "")?),
            stated => stated,
        },
        (Family::Nvshmem, _) => Some(version_in(&tree.join(sign.file), "NVSHMEM_VENDOR", "_VERSION")?),
        // A build without git's tags calls itself 0.1.dev.
        (Family::Vllm, _) => {
            after("vllm/_version.py", "__version__ =").filter(|&version| version >= Version([0, 2, 0]))
        }
        (Family::FlashInfer, false) => after("version.txt", ""),
        (Family::FlashInfer, true) => after("_build_meta.py", "__version__"),
        (Family::DeepEp, false) if sign.include == "csrc" => after("setup.py", "version=").or(Some(Version([1, 2, 1]))),
        (Family::DeepEp, false) => after("deep_ep/__init__.py", "__version__"),
        (Family::DeepEp, true) => after("__init__.py", "__version__"),
        (_, true) => Some(version_in(&tree.join("include/nccl.h"), "NCCL", "")?),
        (_, false) => Some(version_in(&tree.join(sign.file), "NCCL", "")?),
    })
}

pub fn library(tree: &Path) -> Result<Library> {
    let has = |file: &str| tree.join(file).exists();
    let unknown = || {
        format!(
            "{} is not the top of an NCCL, RCCL, MSCCL, MSCCL++, vLLM, FlashInfer or DeepEP source tree, or of an \
             installed FlashInfer, DeepEP, NCCL or NVSHMEM",
            tree.display()
        )
    };
    let Some(sign) = SIGNS.iter().find(|sign| has(sign.file)) else {
        match NEAR_MISSES.iter().find(|(file, _)| has(file)) {
            Some((_, what)) => bail!("{} is {what}", tree.display()),
            None => bail!(unknown()),
        }
    };
    let has_interpreter = has("src/include/msccl/msccl_struct.h");
    let is_rccl = text_of(&tree.join("CMakeLists.txt")).is_ok_and(|text| text.contains("project(rccl"));
    let family = match sign.family {
        Family::Nccl if is_rccl => Family::Rccl,
        Family::Nccl if has_interpreter => Family::Msccl,
        family => family,
    };
    Ok(Library {
        family,
        version: version(tree, sign).with_context(unknown)?,
        is_installed: sign.is_installed,
        include: sign.include,
        has_interpreter,
        has_device_api: family == Family::Nccl && has(&format!("{}/nccl_device.h", sign.include)),
    })
}
