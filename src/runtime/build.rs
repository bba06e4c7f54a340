//! Compiles the HIP kernels, if there is a hipcc. CUDA's are PTX, which the driver compiles.

#[path = "../../kernels/toolchain.rs"]
mod toolchain;

fn main() {
    println!("cargo::rerun-if-changed=../../kernels");
    // Our threads run this library's code, so it must stay when whoever opened it closes it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libcclscope.so");
    let code = std::path::Path::new(&std::env::var_os("OUT_DIR").unwrap()).join("runtime.hsaco");
    let build = |mut hipcc: std::process::Command| {
        toolchain::try_build(hipcc.args(["--genco", "../../kernels/runtime.hip"]), &code)
    };
    if !toolchain::hipcc().is_some_and(build) {
        std::fs::write(code, []).unwrap();
    }
}
