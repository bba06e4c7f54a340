//! The runtime's build script. It compiles the HIP kernels, if there is a hipcc. CUDA's are PTX, which the driver compiles.

mod old_glibc;
mod toolchain;

fn main() {
    println!("cargo::rerun-if-changed=../../kernels");
    // Our threads run this library's code, so it must stay when whoever opened it closes it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libcclscope.so");
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").unwrap());
    old_glibc::link(&out);
    old_glibc::compile(&out, include_str!("thread_exit.c"), &["-c", "-o", "thread_exit.o"]);
    println!("cargo::rustc-cdylib-link-arg={}", out.join("thread_exit.o").display());
    println!("cargo::rustc-cdylib-link-arg=-Wl,--wrap=__cxa_thread_atexit_impl");
    let code = out.join("runtime.hsaco");
    let build = |mut hipcc: std::process::Command| {
        toolchain::try_build(hipcc.args(["--genco", "../../kernels/runtime.hip"]), &code)
    };
    if !toolchain::hipcc().is_some_and(build) {
        std::fs::write(code, []).unwrap();
    }
}
