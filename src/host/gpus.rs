//! The GPUs' drivers, and what they say.

use libloading::Library;
use std::ffi::{CStr, c_char};

pub struct Driver {
    pub name: String,
    /// Their names, or why the driver gives none.
    pub gpus: Result<Vec<String>, String>,
}

/// CUDA's driver and HIP's runtime have these four functions alike, under these names.
struct Api {
    files: &'static [&'static str],
    functions: [&'static str; 4],
    name: fn(i32) -> String,
    /// What each function returns in the library that is only for linking against.
    stub_error: Option<i32>,
}

const APIS: [Api; 2] = [
    Api {
        // Never libcuda.so, which is a stub if the toolkit's `stubs` folder is on the library path.
        files: &["libcuda.so.1"],
        functions: ["cuDriverGetVersion", "cuInit", "cuDeviceGetCount", "cuDeviceGetName"],
        name: |version| format!("CUDA {}.{}", version / 1000, version % 1000 / 10),
        stub_error: Some(34),
    },
    Api {
        files: &[
            "libamdhip64.so.7",
            "libamdhip64.so.6",
            "libamdhip64.so.5",
            "libamdhip64.so",
            "/opt/rocm/lib/libamdhip64.so",
        ],
        functions: ["hipRuntimeGetVersion", "hipInit", "hipGetDeviceCount", "hipDeviceGetName"],
        name: |version| format!("HIP {}.{}", version / 10_000_000, version / 100_000 % 100),
        stub_error: None,
    },
];

fn ask(api: &Api) -> Option<Driver> {
    let [version_of, init, count_of, name_of] = api.functions;
    let check = |function: &str, status: i32| {
        if status == 0 { Ok(()) } else { Err(format!("{function} fails with error {status}")) }
    };
    // SAFETY: these are the functions' types, each gets the memory that it expects, and the library stays loaded.
    unsafe {
        let library = Box::leak(Box::new(api.files.iter().find_map(|&file| Library::new(file).ok())?));
        let (mut version, mut count) = (0, 0);
        if Some(library.get::<extern "C" fn(&mut i32) -> i32>(version_of).ok()?(&mut version)) == api.stub_error {
            let cause = "take the toolkit's `stubs` folder off the library path".to_owned();
            return Some(Driver { name: format!("none, {} is a stub", api.files[0]), gpus: Err(cause) });
        }
        let start = library.get::<extern "C" fn(u32) -> i32>(init).ok()?;
        let get_count = library.get::<extern "C" fn(&mut i32) -> i32>(count_of).ok()?;
        let get_name = library.get::<extern "C" fn(*mut c_char, i32, i32) -> i32>(name_of).ok()?;
        let name = |ordinal| {
            let mut text = [0; 256];
            check(name_of, get_name(text.as_mut_ptr(), 255, ordinal))?;
            Ok(CStr::from_ptr(text.as_ptr()).to_string_lossy().into_owned())
        };
        let gpus = check(init, start(0))
            .and_then(|()| check(count_of, get_count(&mut count)))
            .and_then(|()| (0..count).map(name).collect());
        Some(Driver { name: (api.name)(version), gpus })
    }
}

pub fn drivers() -> Vec<Driver> {
    APIS.iter().filter_map(ask).collect()
}
