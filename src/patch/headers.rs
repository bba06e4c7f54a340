//! The files that a patch adds to a tree: the recorder, and the glue that the rules call.

use super::library::{Family, Library};
use cclscope_capture::abi::cclscope_api;
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;
use std::mem::offset_of;

pub struct Header {
    /// From the top of the tree.
    pub file: String,
    pub text: String,
}

macro_rules! files {
    ($($folder:literal: $($name:literal)*;)*) => {
        [$($(($name, include_str!(concat!("../../", $folder, "/", $name))),)*)*]
    };
}

macro_rules! text {
    ($file:literal) => {
        include_str!(concat!("../../", $file))
    };
}

/// Each comes after those that it includes.
const RECORDER: [(&str, &str); 5] = files! {
    "kernels/cclscope": "abi.h" "backend.h" "loader.h" "names.h";
    "kernels": "cclscope.h";
};
const TEAM: [(&str, &str); 4] = files! { "kernels/cclscope": "abi.h" "backend.h" "loader.h" "team.h"; };
const DIRECTORY: &str = text!("kernels/cclscope/directory.h");

/// C, NVRTC, builds of bitcode and ROCm also read these libraries' headers. They get no probes.
const WITH_PROBES: &str = "defined(__cplusplus) && defined(__linux__) && !defined(__CUDACC_RTC__) && !defined(__CUDA__) \
    && !defined(USE_ROCM) && !defined(__HIPCC__) && !defined(NVSHMEM_BUILD_LTOIR_LIBRARY)";

/// `settings` are lines that come before all others.
pub fn of(library: &Library, settings: &str) -> Vec<Header> {
    let folder = library.header_folder();
    let in_folder = |name: &str, text: String| Header { file: format!("{folder}/{name}"), text };
    let mut headers = Vec::new();
    if library.follows_nccl() {
        headers.extend(of_nccl(library, settings).into_iter().map(|(name, text)| in_folder(name, text)));
    }
    if library.has_device_api {
        // NCCL's build installs the headers of the folders that it knows.
        let fallback = "#define CCLSCOPE_WRAPS_DEV_COMM_CREATE(...) ncclDevCommCreate(__VA_ARGS__)\n";
        let text = with_team(settings, &[DIRECTORY, text!("nccl-patches/nccl/device_api.h")], fallback);
        headers.push(Header { file: format!("{}/nccl_device/impl/cclscope_probes.h", library.include), text });
    }
    if library.has_deepep_v1() {
        headers.push(in_folder("v1.h", with_team(settings, &[DIRECTORY, text!("nccl-patches/deepep/v1.h")], "")));
    }
    if library.has_deepep_v2() {
        headers.push(in_folder("v2.h", with_team(settings, &[text!("nccl-patches/deepep/v2.h")], "")));
        headers.push(in_folder("attach.py", with_offsets(text!("nccl-patches/deepep/attach.py"))));
    }
    match library.family {
        // It installs only files that end in .hpp.
        Family::Mscclpp => {
            let texts = RECORDER.map(|(_, text)| text).into_iter().chain([text!("nccl-patches/mscclpp/mscclpp.h")]);
            headers.push(in_folder("cclscope.hpp", format!("#pragma once\n{settings}{}", joined(texts))));
        }
        Family::Vllm | Family::FlashInfer => {
            let name = format!("#define CCLSCOPE_TEAM_LIBRARY \"{library}\"\n");
            let glue = [&name, text!("nccl-patches/all-reduce/all_reduce.h")];
            headers.push(in_folder("probes.h", with_team(settings, &glue, "")));
        }
        Family::Nvshmem => {
            let fallback = "#define CCLSCOPE_ALLOCATED(call) call\n";
            let glue = [DIRECTORY, fallback, text!("nccl-patches/nvshmem/nvshmem.h")];
            headers.push(in_folder("probes.h", with_team(settings, &glue, fallback)));
        }
        _ => {}
    }
    headers
}

/// Several headers as one.
fn joined<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    texts.flat_map(|text| text.split_inclusive('\n')).filter(|line| !line.starts_with("#include \"")).collect()
}

/// One header with the recorder for teams and then `glue`. Where there are no probes it has only `fallback`, and
/// `CCLSCOPE_PROBE(code)` is nothing. A file may include those of several libraries.
fn with_team(settings: &str, glue: &[&str], fallback: &str) -> String {
    let code = joined(TEAM.map(|(_, text)| text).into_iter().chain(glue.iter().copied()));
    // NCCL's build has two copies of it on its search path, which `#pragma once` may take for different files.
    let guard = format!("CCLSCOPE_PROBES_{:016X}", FxBuildHasher.hash_one(&code));
    format!(
        "#ifndef {guard}\n#define {guard}\n#if {WITH_PROBES}\n#define CCLSCOPE_PROBE(...) __VA_ARGS__\n\
         #ifndef CCLSCOPE_RUNTIME_PATH\n{settings}#endif\nextern \"C++\" {{\n{code}}}\n\
         #else\n#define CCLSCOPE_PROBE(...)\n{fallback}#endif\n#endif\n"
    )
}

/// Tells Python where in the runtime's table its functions are.
fn with_offsets(script: &str) -> String {
    let offsets = format!(
        r#"OFFSETS = {{"team_open": {}, "team_publish": {}, "team_anchor_modules": {}}}"#,
        offset_of!(cclscope_api, team_open),
        offset_of!(cclscope_api, team_publish),
        offset_of!(cclscope_api, team_anchor_modules),
    );
    script.replace("OFFSETS: dict[str, int] = {}", &offsets)
}

/// By their names.
fn of_nccl(library: &Library, settings: &str) -> Vec<(&'static str, String)> {
    let glue = files! {
        "kernels/cclscope": "collective.h";
        "nccl-patches/nccl": "nccl_types.h" "nccl_host.h" "nccl_device.h" "batches_host.h" "batches_device.h"
                             "elements_host.h" "elements_device.h" "symmetric.h";
        "nccl-patches/rccl": "rccl_host.h";
        "nccl-patches/msccl": "msccl_host.h" "msccl_device.h";
    };
    let is_rccl = u8::from(library.family == Family::Rccl);
    let has_interpreter = u8::from(library.has_interpreter);
    let settings = format!(
        "#pragma once\n{settings}#define CCLSCOPE_LIBRARY \"{library}\"\n#define CCLSCOPE_RCCL {is_rccl}\n#define CCLSCOPE_MSCCL {has_interpreter}\n"
    );
    let texts = RECORDER.into_iter().chain(glue).map(|(name, text)| (name, text.to_owned()));
    texts.chain([("settings.h", settings)]).collect()
}
