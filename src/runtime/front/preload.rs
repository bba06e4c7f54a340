//! What happens when the library is loaded. `LD_PRELOAD` brings it into every shell and launcher, so this only
//! names it as the profiler plugin. Beside a plugin of the user's, it is named only once NCCL's version is known.

use super::description::Description;
use crate::base::{environment, library, orders};
use cclscope_capture::Backend;
use cclscope_capture::control::plugin_list_has_room;
use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};

const PLUGIN_VARIABLE: &str = "NCCL_PROFILER_PLUGIN";
/// What NCCL and RCCL look for if nothing names a plugin.
const DEFAULT_PLUGINS: [&str; 2] = ["libnccl-profiler.so", "librccl-profiler.so"];

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = on_load;

extern "C" fn on_load() {
    // The hook is that of this library's own copy of std. The runtime reports a panic itself, once.
    if !cfg!(test) {
        std::panic::set_hook(Box::new(|_| ()));
    }
    orders::ignore_earlier();
    let _ = std::panic::catch_unwind(register);
}

fn register() -> Option<()> {
    // Only a preloaded library is loaded before there are threads, which `setenv` would race with.
    if environment::variable("CCLSCOPE_DIR").is_none() || !library::is_preloaded() {
        return None;
    }
    // The parent process has joined the list for its own NCCL, and this one may load an older one.
    if let Some(theirs) = environment::variable(PLUGIN_VARIABLE).as_deref().and_then(before_joining) {
        return set_plugin_variable(theirs.into());
    }
    if chosen_plugin().is_some() {
        return None;
    }
    set_plugin_variable(own_path()?.into_os_string().into_encoded_bytes())
}

fn own_path() -> Option<PathBuf> {
    std::path::absolute(library::own_object().path).ok()
}

/// What joining adds to the list. NCCL ignores the space, which tells our entry from one that the user wrote.
fn own_entry() -> Option<String> {
    let path = own_path()?.into_os_string().into_string().ok()?;
    (!path.contains(',')).then(|| format!(", {path}"))
}

fn before_joining(list: &str) -> Option<&str> {
    list.strip_suffix(&own_entry()?)
}

/// Names us beside the user's plugin if this library loads both, and only then: an older release would take the list
/// for one file's name, and load neither. It is called before the library makes a communicator.
pub fn join_plugins(library: &Description) {
    let Some(value) = environment::variable(PLUGIN_VARIABLE).or_else(|| Some(plugin_in_files()?.value)) else { return };
    let theirs = before_joining(&value).unwrap_or(&value);
    let has_room = library.backend == Backend::Cuda && plugin_list_has_room(library.version, theirs);
    let entry = own_entry().filter(|_| has_room && !theirs.contains("libcclscope"));
    let wanted = format!("{theirs}{}", entry.unwrap_or_default());
    // Threads may be reading the environment. The C library replaces a variable with one store and frees nothing, and
    // a variable from a file of settings is one that NCCL is about to add itself.
    if wanted != value {
        set_plugin_variable(wanted.into());
    }
}

fn set_plugin_variable(value: Vec<u8>) -> Option<()> {
    let name = CString::new(PLUGIN_VARIABLE).ok()?;
    let value = CString::new(value).ok()?;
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

/// The value of the plugin's variable in one of NCCL's own files of settings.
struct PluginLine {
    value: String,
    file: PathBuf,
}

fn plugin_in_file(file: PathBuf) -> Option<PluginLine> {
    let text = std::fs::read_to_string(&file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(PLUGIN_VARIABLE)?.strip_prefix('='))?;
    Some(PluginLine { value: value.to_owned(), file })
}

fn plugin_in_files() -> Option<PluginLine> {
    let own_file =
        environment::variable("NCCL_CONF_FILE").or_else(|| Some(environment::variable("HOME")? + "/.nccl.conf"));
    own_file.into_iter().chain(["/etc/nccl.conf".to_owned()]).map(PathBuf::from).find_map(plugin_in_file)
}

fn plugin_with_default_name() -> Option<PathBuf> {
    let search = environment::variable("LD_LIBRARY_PATH").unwrap_or_default();
    let usual = format!("/usr/local/lib:/usr/lib:/usr/lib64:/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let folders = search.split(':').chain(usual.split(':')).filter(|folder| !folder.is_empty());
    folders.flat_map(|folder| DEFAULT_PLUGINS.map(|name| Path::new(folder).join(name))).find(|file| file.exists())
}

/// The plugin that the library would load by itself, in words: by the variable, its own files of settings, or the
/// default name.
pub fn chosen_plugin() -> Option<String> {
    environment::variable(PLUGIN_VARIABLE)
        .map(|value| format!("{PLUGIN_VARIABLE}={value}"))
        .or_else(|| {
            plugin_in_files().map(|line| format!("{PLUGIN_VARIABLE}={} in {}", line.value, line.file.display()))
        })
        .or_else(|| plugin_with_default_name().map(|file| file.display().to_string()))
}
