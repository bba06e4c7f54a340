//! Builds the samples, and lists what the binary brings along: `cargo install` copies nothing else.

#[path = "build/samples.rs"]
mod samples;
#[path = "build/toolchain.rs"]
mod toolchain;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Cargo gives a build script no way to another package's library but to build it. A debug build goes without.
fn runtime(out: &Path) -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed=CCLSCOPE_BUILT_RUNTIME");
    if let Some(given) = env::var_os("CCLSCOPE_BUILT_RUNTIME") {
        return Some(given.into());
    } else if env::var("PROFILE").is_ok_and(|profile| profile != "release") {
        return None;
    }
    for source in ["src/runtime", "src/capture", "src/node", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={source}");
    }
    let (target, folder) = (env::var("TARGET").unwrap(), out.ancestors().nth(3)?.join("runtime"));
    let mut cargo = Command::new(env::var_os("CARGO").unwrap());
    cargo.args(["build", "--release", "--package=cclscope-runtime", "--target", &target, "--target-dir"]).arg(&folder);
    assert!(
        cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").status().is_ok_and(|status| status.success()),
        "{cargo:?} failed"
    );
    Some(folder.join(target).join("release/libcclscope.so"))
}

/// Each with its name under `place`.
fn files(folder: &Path, place: &str, extension: &str) -> Vec<(String, PathBuf)> {
    let mut all = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = format!("{place}/{}", path.file_name().unwrap().display());
        if path.is_dir() {
            all.extend(files(&path, &name, extension));
        } else if name.ends_with(extension) {
            all.push((name, path));
        }
    }
    all
}

fn main() {
    ["kernels", "samples", "python/cclscope"].iter().for_each(|folder| println!("cargo::rerun-if-changed={folder}"));
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    let mut all = files(&samples::build(&out), "samples", "");
    all.retain(|(name, _)| name.starts_with("samples/ring_allreduce-"));
    all.extend([files(Path::new("kernels"), "include", ".h"), files(Path::new("python"), "python", ".py")].concat());
    all.extend(runtime(&out).map(|path| ("libcclscope.so".to_owned(), path)));
    all.sort();
    let (mut hasher, mut list) = (DefaultHasher::new(), String::new());
    for (index, (name, path)) in all.into_iter().enumerate() {
        let bytes = fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        (&name, &bytes).hash(&mut hasher);
        // A copy, since the build's folder may outlive this checkout and serve another.
        fs::write(out.join(format!("bundled-{index}")), bytes).unwrap();
        list += &format!("({name:?}, include_bytes!(\"bundled-{index}\")),\n");
    }
    fs::write(out.join("bundle.rs"), format!("Bundle {{ hash: {:#x}, files: &[\n{list}] }}", hasher.finish())).unwrap();
}
