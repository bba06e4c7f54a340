//! Finds the GPU compilers, for both build scripts.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// `variable` names the compiler, or is empty to do without. Otherwise it is looked for under the toolkit that
/// `home` names, on the PATH, and in the toolkit's usual place.
pub fn find(name: &str, variable: &str, home: &str, usual_home: &str) -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed={variable}\ncargo::rerun-if-env-changed={home}");
    if let Some(chosen) = env::var_os(variable) {
        return (!chosen.is_empty()).then(|| chosen.into());
    }
    let homes = env::var_os(home).map(|home| Path::new(&home).join("bin"));
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = homes.into_iter().chain(env::split_paths(&path)).chain([Path::new(usual_home).join("bin")]);
    folders.map(|folder| folder.join(name)).find(|compiler| compiler.is_file())
}

/// hipcc with its architectures: those in `CCLSCOPE_HIP_ARCH`, or else the data-centre ones that it knows.
pub fn hipcc() -> Option<Command> {
    println!("cargo::rerun-if-env-changed=CCLSCOPE_HIP_ARCH");
    let hipcc = find("hipcc", "HIPCC", "ROCM_PATH", "/opt/rocm")?;
    let flag = |architecture: &str| format!("--offload-arch={architecture}");
    let knows = |flag: &String| {
        let probe = Command::new(&hipcc).args([flag, "-fsyntax-only", "-x", "hip", "/dev/null"]).output();
        probe.is_ok_and(|probe| probe.status.success())
    };
    let flags: Vec<String> = match env::var("CCLSCOPE_HIP_ARCH") {
        Ok(chosen) => chosen.split(',').map(flag).collect(),
        Err(_) => {
            [flag("gfx90a")].into_iter().chain(["gfx942", "gfx950"].map(flag).into_iter().filter(knows)).collect()
        }
    };
    let mut command = Command::new(&hipcc);
    command.args(flags).args(["-std=c++14", "-O2"]);
    Some(command)
}

/// A GPU compiler that is there but doesn't work must not stop the rest from building.
pub fn try_build(command: &mut Command, output: &Path) -> bool {
    let _ = std::fs::remove_file(output);
    let cause = match command.arg("-o").arg(output).output() {
        Ok(ran) if ran.status.success() => return true,
        Ok(ran) => String::from_utf8_lossy(&ran.stderr).into_owned(),
        Err(error) => error.to_string(),
    };
    println!("cargo::warning=left out {}: {command:?} failed", output.display());
    cause.lines().take(20).for_each(|line| println!("cargo::warning={line}"));
    false
}
