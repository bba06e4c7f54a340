//! The functions of the C API that lead kernels to their teams. kernels/cclscope/abi.h describes them.

use super::runtime::{self, Runtime};
use crate::Result;
use crate::base::{library, os};
use crate::record::device::Device;
use cclscope_capture::Backend;
use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

const MODULE_ANCHOR: &CStr = c"cclscope_directory";

/// They are added before `main`, when nothing may be started yet.
static ANCHORS: Mutex<Vec<Place>> = Mutex::new(Vec::new());
static ANCHORS_MODULES: AtomicBool = AtomicBool::new(false);
/// The driver's `cuModuleLoad`, once ours has been handed out.
static REAL_MODULE_LOAD: AtomicUsize = AtomicUsize::new(0);

/// Gives an anchor's address on the thread's device, or 0.
type Place = unsafe extern "C" fn() -> u64;
type ModuleLoad = unsafe extern "C" fn(*mut usize, *const c_char) -> i32;

fn device(runtime: &Runtime) -> Result<Arc<Device>> {
    runtime.recording.devices.current(runtime.base(), Backend::Cuda)
}

pub extern "C" fn publish(key: u64, team: u64) {
    runtime::with(|runtime| {
        let device = device(runtime)?;
        // Asking for a place may take the loader's lock, which a library holds while it adds its anchors.
        let anchors = os::lock(&ANCHORS).clone();
        // SAFETY: a library removes its anchors when it is unloaded.
        let places = Vec::from_iter(anchors.into_iter().map(|place| unsafe { place() }).filter(|&place| place != 0));
        let mut teams = os::lock(&runtime.recording.teams);
        teams.publish(&device, key, team)?;
        places.into_iter().try_for_each(|place| teams.anchor(&device, place))
    });
}

pub extern "C" fn anchor(place: Option<Place>, adds: u32) {
    let Some(place) = place else { return };
    let mut anchors = os::lock(&ANCHORS);
    anchors.retain(|&known| !std::ptr::fn_addr_eq(known, place));
    anchors.extend((adds != 0).then_some(place));
}

pub extern "C" fn anchor_modules() -> u32 {
    let is_preloaded = library::is_preloaded();
    ANCHORS_MODULES.store(is_preloaded, Ordering::Relaxed);
    is_preloaded.into()
}

pub extern "C" fn nccl_comm_id(comm: *mut c_void) -> u64 {
    runtime::if_started(|runtime| Ok(runtime.watchlist.id_at(comm as usize))).map_or(0, |id| id.0)
}

/// What `dlsym` answers in place of the driver's function, if a patched library has asked for that.
pub fn stand_in(handle: usize, name: &CStr) -> Option<usize> {
    if name != c"cuModuleLoad" || !ANCHORS_MODULES.load(Ordering::Relaxed) {
        return None;
    }
    let real = library::look_up(handle, name)?;
    // There is one wrapper, so a second function of that name goes unwrapped.
    let known = REAL_MODULE_LOAD.compare_exchange(0, real, Ordering::AcqRel, Ordering::Acquire).err().unwrap_or(real);
    (known == real).then_some(module_load as ModuleLoad as usize)
}

unsafe extern "C" fn module_load(module: *mut usize, path: *const c_char) -> i32 {
    // SAFETY: `stand_in` stored the driver's function before it handed this one out, and the arguments are the job's.
    let status =
        unsafe { std::mem::transmute::<usize, ModuleLoad>(REAL_MODULE_LOAD.load(Ordering::Acquire))(module, path) };
    if status == 0 {
        // SAFETY: the driver has just written it.
        let module = unsafe { *module };
        runtime::with(|runtime| {
            let device = device(runtime)?;
            let place = device.gpu.variable(module, MODULE_ANCHOR, size_of::<u64>());
            place.map_or(Ok(()), |place| os::lock(&runtime.recording.teams).anchor(&device, place))
        });
    }
    status
}
