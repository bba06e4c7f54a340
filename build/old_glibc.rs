//! Links the runtime so that it loads on glibc 2.28, RHEL 8's, however new the build's own is.
//!
//! glibc 2.34 moved the functions of libdl and libpthread into libc, under new versions, and still answers to the old
//! ones. Stubs of those two libraries, which the linker meets first, make it ask for the old.

use std::fs;
use std::path::Path;
use std::process::Command;

const DL: &str = "dladdr dlclose dlerror dlopen dlsym dlvsym";
const PTHREAD: &str = "attr_getguardsize attr_getstack attr_setstacksize create detach getattr_np getspecific join key_create key_delete \
                       setspecific sigmask";
/// The old one has no such symbols.
const NEWER: &str = r#"
#include <sys/syscall.h>
long syscall(long, ...);
#pragma GCC visibility push(hidden)
int gettid(void) { return syscall(SYS_gettid); }
int fstat64(int file, void* status) { return syscall(SYS_fstat, file, status); }
int stat64(const char* path, void* status) { return syscall(SYS_newfstatat, -100, path, status, 0); }
int lstat64(const char* path, void* status) { return syscall(SYS_newfstatat, -100, path, status, 0x100); }
"#;

pub fn compile(folder: &Path, source: &str, flags: &[&str]) {
    fs::write(folder.join("stub.c"), source).unwrap();
    let mut command = Command::new(std::env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".to_owned()));
    let status = command.current_dir(folder).args(["-fPIC", "-O2", "stub.c"]).args(flags).status();
    assert!(status.is_ok_and(|status| status.success()), "{command:?} failed: a C compiler is needed");
}

pub fn link(out: &Path) {
    let is_x86 = std::env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|architecture| architecture == "x86_64");
    let first = if is_x86 { "GLIBC_2.2.5" } else { "GLIBC_2.17" };
    let threads: Vec<String> = PTHREAD
        .split_whitespace()
        .map(|name| format!("pthread_{name}"))
        .chain(["pthread_setname_np".to_owned()])
        .collect();
    let later = if is_x86 { "GLIBC_2.12 { pthread_setname_np; };" } else { "" };
    for (library, number, names, more) in
        [("dl", 2, DL.split(' ').map(String::from).collect(), ""), ("pthread", 0, threads, later)]
    {
        fs::write(out.join("stub.map"), format!("{first} {{ dl*; pthread_*; }}; {more}")).unwrap();
        let source: String = names.iter().map(|name| format!("void {name}(void) {{}}\n")).collect();
        let linking = format!("-Wl,--version-script=stub.map,-soname,lib{library}.so.{number}");
        compile(out, &source, &["-shared", "-nostdlib", &linking, "-o", &format!("lib{library}.so")]);
    }
    compile(out, NEWER, &["-c", "-o", "newer.o"]);
    println!(
        "cargo::rustc-link-search=native={}\ncargo::rustc-cdylib-link-arg={}",
        out.display(),
        out.join("newer.o").display()
    );
}
