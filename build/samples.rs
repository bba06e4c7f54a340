//! Builds samples/ into `samples/` beside the binary: for the host back end always, and with each of nvcc and hipcc
//! that there is.

use crate::toolchain;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const KERNEL_SAMPLES: [&str; 3] = ["ring_allreduce", "own_probes", "probe_cost"];

/// Returns that folder.
pub fn build(out: &Path) -> PathBuf {
    let samples = out.ancestors().nth(3).expect("OUT_DIR is PROFILE/build/PACKAGE/out").join("samples");
    fs::create_dir_all(&samples).unwrap();
    let host = cc::Build::new().cpp(true).opt_level(2).debug(false).std("c++14").get_compiler();

    for sample in KERNEL_SAMPLES {
        let mut command = host.to_command();
        command.args([
            "-Ikernels",
            "-x",
            "c++",
            &format!("samples/{sample}.cu"),
            "-pthread",
            "-ldl",
            "-Wl,-rpath,$ORIGIN/..",
        ]);
        assert!(
            toolchain::try_build(&mut command, &samples.join(format!("{sample}-host"))),
            "a C++14 compiler is needed"
        );
    }
    if is_for_other_machines() {
        return samples;
    }
    if let Some(nvcc) =
        toolchain::find("nvcc", "NVCC", "CUDA_HOME", "/usr/local/cuda").or_else(|| tool("cuda/bin/nvcc"))
    {
        cuda_samples(&nvcc, host.path(), &samples);
    }
    if let Some(hipcc) = toolchain::hipcc() {
        hip_samples(&hipcc, &samples);
    }
    samples
}

/// nvcc and hipcc link a sample against this machine's libraries, for this machine's CPU.
fn is_for_other_machines() -> bool {
    env::var_os("CARGO_FEATURE_PORTABLE").is_some() || env::var_os("TARGET") != env::var_os("HOST")
}

/// What tests/setup has installed.
fn tool(path: &str) -> Option<PathBuf> {
    fs::canonicalize(Path::new(".tools").join(path))
        .ok()
        .filter(|_| env::var_os("NVCC").is_none_or(|nvcc| !nvcc.is_empty()))
}

/// Where a sample finds libcclscope.so. `$ORIGIN` would not survive the shells inside nvcc and hipcc.
fn runtime_folder(samples: &Path) -> String {
    samples.parent().unwrap_or(samples).display().to_string()
}

/// The flags for a collective library, if it is under `$home` or one of the usual prefixes.
fn library(home: &str, header: &str, usual: &[&Path]) -> Option<Vec<String>> {
    println!("cargo::rerun-if-env-changed={home}");
    let prefixes = env::var_os(home).map(PathBuf::from).into_iter().chain(usual.iter().map(|path| path.to_path_buf()));
    let prefix = prefixes
        .chain(["/usr/local".into(), "/usr".into()])
        .find(|prefix| prefix.join("include").join(header).is_file())?;
    let libraries = prefix.join("lib").display().to_string();
    Some(
        [
            &format!("-I{}/include", prefix.display()),
            &format!("-L{libraries}"),
            "-Xlinker",
            &format!("-rpath={libraries}"),
        ]
        .map(String::from)
        .into(),
    )
}

fn cuda_samples(nvcc: &Path, host: &Path, samples: &Path) {
    println!("cargo::rerun-if-env-changed=CCLSCOPE_CUDA_ARCH");
    let toolkit =
        fs::canonicalize(nvcc).ok().and_then(|nvcc| Some(nvcc.parent()?.parent()?.to_owned())).unwrap_or_default();
    let libraries = format!("{0}/lib64:{0}/targets/{1}-linux/lib", toolkit.display(), env::consts::ARCH);
    // Machine code for the cards of today's clusters, and PTX for all from Turing on, and for the virtual GPU.
    let architectures = env::var("CCLSCOPE_CUDA_ARCH").unwrap_or_else(|_| "compute_75,sm_80,sm_90".to_owned());
    let command = || {
        let mut command = Command::new(nvcc);
        for code in architectures.split(',') {
            command.arg(format!("-gencode=arch={},code={code}", code.replace("sm_", "compute_")));
        }
        // The shared CUDA runtime, because the virtual GPU can stand in for that one only.
        command
            .args(["-std=c++14", "-O2", "-Ikernels", "-cudart=shared", "--no-compress", "-ldl", "-lpthread", "-ccbin"])
            .arg(host);
        command.args(["-Xlinker", &format!("--enable-new-dtags,-rpath={}:{libraries}", runtime_folder(samples))]);
        command
    };
    for sample in KERNEL_SAMPLES {
        toolchain::try_build(command().arg(format!("samples/{sample}.cu")), &samples.join(format!("{sample}-cuda")));
    }
    if let Some(nccl) = library("NCCL_HOME", "nccl.h", &[&toolkit, &tool("nccl").unwrap_or_default()]) {
        let link = ["samples/nccl_sweep.cc", "-lnccl", "-Xlinker", "--allow-shlib-undefined"];
        toolchain::try_build(command().args(nccl).args(link), &samples.join("nccl_sweep-cuda"));
    }
}

fn hip_samples(hipcc: &Command, samples: &Path) {
    let command = || {
        let mut command = Command::new(hipcc.get_program());
        command.args(hipcc.get_args()).args([
            "-Ikernels",
            "-ldl",
            "-pthread",
            &format!("-Wl,-rpath,{}", runtime_folder(samples)),
        ]);
        command
    };
    for sample in KERNEL_SAMPLES {
        toolchain::try_build(command().arg(format!("samples/{sample}.cu")), &samples.join(format!("{sample}-hip")));
    }
    if let Some(rccl) = library("ROCM_PATH", "rccl/rccl.h", &[Path::new("/opt/rocm")]) {
        toolchain::try_build(
            command().args(rccl).args(["samples/nccl_sweep.cc", "-lrccl"]),
            &samples.join("nccl_sweep-hip"),
        );
    }
}
