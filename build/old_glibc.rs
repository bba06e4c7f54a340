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
#include <features.h>
#include <sys/syscall.h>
long syscall(long, ...);
#pragma GCC visibility push(hidden)
int gettid(void) { return syscall(SYS_gettid); }
/* Before 2.33 the C library links its own into each file. */
#if __GLIBC_PREREQ(2, 33)
int fstat64(int file, void* status) { return syscall(SYS_fstat, file, status); }
int stat64(const char* path, void* status) { return syscall(SYS_newfstatat, -100, path, status, 0); }
int lstat64(const char* path, void* status) { return syscall(SYS_newfstatat, -100, path, status, 0x100); }
#endif
"#;
const IS_NEWER: &str = "#include <features.h>\n#if __GLIBC_PREREQ(2, 29)\nglibc_is_newer\n#endif\n";

/// Rust links with a C compiler, which knows the target's C library.
fn compiler(folder: &Path, source: &str) -> Command {
    fs::write(folder.join("stub.c"), source).unwrap();
    let mut command = Command::new(std::env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".to_owned()));
    command.current_dir(folder).args(["-fPIC", "-O2", "stub.c"]);
    command
}

fn is_glibc_newer(folder: &Path) -> bool {
    let preprocessed = compiler(folder, IS_NEWER).arg("-E").output().expect("a C compiler is needed");
    String::from_utf8_lossy(&preprocessed.stdout).contains("glibc_is_newer")
}

pub fn compile(folder: &Path, source: &str, flags: &[&str]) {
    let mut command = compiler(folder, source);
    let status = command.args(flags).status();
    assert!(status.is_ok_and(|status| status.success()), "{command:?} failed: a C compiler is needed");
}

pub fn link(out: &Path) {
    if !is_glibc_newer(out) {
        return;
    }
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
