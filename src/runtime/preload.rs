//! What happens when the library is loaded. `LD_PRELOAD` brings it into every shell and launcher, so this only
//! names it as the profiler plugin.

use crate::{identity, library, os};
use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI64, Ordering};

const PLUGIN_VARIABLE: &str = "NCCL_PROFILER_PLUGIN";

static LOADED_AT: AtomicI64 = AtomicI64::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = on_load;

extern "C" fn on_load() {
    // The hook is that of this library's own copy of std. The runtime reports a panic itself, once.
    if !cfg!(test) {
        std::panic::set_hook(Box::new(|_| ()));
    }
    LOADED_AT.store(os::wall(), Ordering::Relaxed);
    let _ = std::panic::catch_unwind(register);
}

/// In nanoseconds since 1970.
pub fn loaded_at() -> i64 {
    LOADED_AT.load(Ordering::Relaxed)
}

fn register() -> Option<()> {
    // Only a preloaded library is loaded before there are threads, which `setenv` would race with.
    if identity::variable("CCLSCOPE_DIR").is_none() || !library::is_preloaded() || chosen_plugin().is_some() {
        return None;
    }
    let path = std::path::absolute(library::own_object().path).ok()?;
    let (name, value) =
        (CString::new(PLUGIN_VARIABLE).ok()?, CString::new(path.into_os_string().into_encoded_bytes()).ok()?);
    // bash has a `setenv` of its own, which must not run before its `main`.
    let setenv = library::look_up(libc::RTLD_NEXT as usize, c"setenv")?;
    // SAFETY: that is the C library's function, and it gets C strings.
    unsafe {
        std::mem::transmute::<usize, extern "C" fn(*const c_char, *const c_char, i32) -> i32>(setenv)(
            name.as_ptr(),
            value.as_ptr(),
            1,
        )
    };
    Some(())
}

/// The plugin that the library would load by itself, in words: by the variable, its own files of settings, or the
/// default name.
pub fn chosen_plugin() -> Option<String> {
    let in_file = |path: PathBuf| {
        let text = std::fs::read_to_string(&path).ok()?;
        let value = text.lines().find_map(|line| line.strip_prefix(PLUGIN_VARIABLE)?.strip_prefix('='))?;
        Some(format!("{PLUGIN_VARIABLE}={value} in {}", path.display()))
    };
    let by_default_name = || {
        let search = identity::variable("LD_LIBRARY_PATH").unwrap_or_default();
        let usual = format!("/usr/local/lib:/usr/lib:/usr/lib64:/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        let folders = search.split(':').chain(usual.split(':')).filter(|folder| !folder.is_empty());
        let mut files = folders
            .flat_map(|folder| ["libnccl-profiler.so", "librccl-profiler.so"].map(|name| Path::new(folder).join(name)));
        files.find(|file| file.exists()).map(|file| file.display().to_string())
    };
    let own_file = identity::variable("NCCL_CONF_FILE").or_else(|| Some(identity::variable("HOME")? + "/.nccl.conf"));
    identity::variable(PLUGIN_VARIABLE)
        .map(|value| format!("{PLUGIN_VARIABLE}={value}"))
        .or_else(|| own_file.into_iter().chain(["/etc/nccl.conf".to_owned()]).map(PathBuf::from).find_map(in_file))
        .or_else(by_default_name)
}
