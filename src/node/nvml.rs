//! NVIDIA's GPUs, through NVML.

use crate::{Loading, Manager, bus_id, open_library, text_of};
use cclscope_capture::health::{GpuHealth, Throttling};
use cclscope_capture::setup::{Gpu, PcieLink};
use nvml_wrapper_sys::bindings::{self as sys, NvmlLib, field_id, nvmlDevice_t, nvmlFieldValue_t};
use std::ffi::CString;

const SUCCESS: sys::nvmlReturn_t = sys::nvmlReturn_enum_NVML_SUCCESS;
const TEXT_BYTES: usize = 96;
/// Twice what any GPU has so far.
const MOST_LINKS: u32 = 36;
/// Each generation of GPUs has some of these for each link. Errors that a link corrects by itself are not among them.
const ERROR_FIELDS: [u32; 5] = [
    field_id::NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY,
    field_id::NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY,
    field_id::NVML_FI_DEV_NVLINK_ERROR_DL_CRC,
    field_id::NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS,
    field_id::NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS,
];
/// For drivers from before those fields.
const ERROR_COUNTERS: [sys::nvmlNvLinkErrorCounter_t; 3] = [
    sys::nvmlNvLinkErrorCounter_enum_NVML_NVLINK_ERROR_DL_REPLAY,
    sys::nvmlNvLinkErrorCounter_enum_NVML_NVLINK_ERROR_DL_RECOVERY,
    sys::nvmlNvLinkErrorCounter_enum_NVML_NVLINK_ERROR_DL_CRC_FLIT,
];

/// Gives `Some(())` if the library has the function, and the call succeeds.
macro_rules! call {
    ($nvml:expr, $function:ident($($argument:expr),*)) => {
        $nvml.0.$function.as_ref().ok().and_then(|function| {
            // SAFETY: every use gives a handle of NVML's own, and pointers to as much memory as the function takes.
            (unsafe { function($($argument),*) } == SUCCESS).then_some(())
        })
    };
}

/// Gives the number that a function writes to its last argument.
macro_rules! ask {
    ($nvml:expr, $function:ident($($argument:expr),*)) => {{
        let mut answer = 0;
        call!($nvml, $function($($argument,)* &mut answer)).map(|()| answer)
    }};
}

pub struct Nvml(Box<NvmlLib>);

struct Link {
    number: u32,
    is_up: bool,
}

fn field(id: u32, link: u32) -> nvmlFieldValue_t {
    // SAFETY: the struct is all numbers.
    let zeroed = unsafe { std::mem::zeroed() };
    nvmlFieldValue_t { fieldId: id, scopeId: link, nvmlReturn: sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED, ..zeroed }
}

fn value_of(field: &nvmlFieldValue_t) -> Option<u64> {
    // SAFETY: the type says which of the union's numbers was written.
    unsafe {
        match (field.nvmlReturn, field.valueType) {
            (SUCCESS, sys::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT) => Some(field.value.uiVal.into()),
            (SUCCESS, sys::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG) => Some(field.value.ulVal),
            (SUCCESS, sys::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG_LONG) => Some(field.value.ullVal),
            _ => None,
        }
    }
}

/// None if any is unknown, since the next whole sum would look like new errors.
fn total(mut counts: impl Iterator<Item = Option<u64>>) -> Option<u64> {
    let first = counts.next()??;
    counts.try_fold(first, |sum, count| Some(sum.saturating_add(count?)))
}

fn count_up(links: &[Link]) -> Option<u32> {
    (!links.is_empty()).then(|| links.iter().filter(|link| link.is_up).count() as u32)
}

/// NVML gives 0 for a link that it doesn't know.
fn pcie_link(generation: Option<u32>, width: Option<u32>) -> PcieLink {
    PcieLink { generation: generation.filter(|&number| number > 0), width: width.filter(|&lanes| lanes > 0) }
}

impl Nvml {
    pub fn open(loading: Loading) -> Option<Nvml> {
        // SAFETY: the bindings are those of this library.
        let functions = unsafe { NvmlLib::from_library(open_library(&["libnvidia-ml.so.1"], loading)?) };
        let nvml = Nvml(Box::new(functions.ok()?));
        // NVML counts its users, so this keeps it going if the job shuts it down.
        call!(nvml, nvmlInit_v2())?;
        Some(nvml)
    }

    fn device(&self, bus_id: &str) -> Option<nvmlDevice_t> {
        let address = CString::new(bus_id).ok()?;
        let mut device = std::ptr::null_mut();
        call!(self, nvmlDeviceGetHandleByPciBusId_v2(address.as_ptr(), &mut device))?;
        Some(device)
    }

    fn bus_id_at(&self, index: u32) -> Option<String> {
        let mut device = std::ptr::null_mut();
        call!(self, nvmlDeviceGetHandleByIndex_v2(index, &mut device))?;
        // SAFETY: the struct is all numbers.
        let mut pci: sys::nvmlPciInfo_t = unsafe { std::mem::zeroed() };
        call!(self, nvmlDeviceGetPciInfo_v3(device, &mut pci))?;
        bus_id(&format!("{:x}:{:x}:{:x}.0", pci.domain, pci.bus, pci.device))
    }

    fn model(&self, device: nvmlDevice_t) -> Option<String> {
        let mut name = [0u8; TEXT_BYTES];
        call!(self, nvmlDeviceGetName(device, name.as_mut_ptr().cast(), TEXT_BYTES as u32))?;
        text_of(&name)
    }

    fn compute_capability(&self, device: nvmlDevice_t) -> Option<u32> {
        let mut major = 0;
        let minor = ask!(self, nvmlDeviceGetCudaComputeCapability(device, &mut major))?;
        u32::try_from(major.checked_mul(10)?.checked_add(minor)?).ok()
    }

    fn pcie(&self, device: nvmlDevice_t) -> PcieLink {
        let generation = ask!(self, nvmlDeviceGetCurrPcieLinkGeneration(device));
        pcie_link(generation, ask!(self, nvmlDeviceGetCurrPcieLinkWidth(device)))
    }

    fn links(&self, device: nvmlDevice_t) -> Vec<Link> {
        let link = |number| Some(Link { number, is_up: ask!(self, nvmlDeviceGetNvLinkState(device, number))? != 0 });
        (0..MOST_LINKS).filter_map(link).collect()
    }

    fn field_value(&self, device: nvmlDevice_t, id: u32, link: u32) -> Option<u32> {
        let mut field = field(id, link);
        call!(self, nvmlDeviceGetFieldValues(device, 1, &mut field))?;
        u32::try_from(value_of(&field)?).ok()
    }

    fn link_speed(&self, device: nvmlDevice_t, links: &[Link]) -> Option<u32> {
        let link = links.iter().find(|link| link.is_up)?;
        let speed = |id, scope| self.field_value(device, id, scope).filter(|&speed| speed > 0);
        speed(field_id::NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON, 0)
            .or_else(|| speed(field_id::NVML_FI_DEV_NVLINK_GET_SPEED, link.number))
    }

    fn link_errors(&self, device: nvmlDevice_t, links: &[Link]) -> Option<u64> {
        let up = Vec::from_iter(links.iter().filter(|link| link.is_up).map(|link| link.number));
        let mut fields = Vec::from_iter(up.iter().flat_map(|&link| ERROR_FIELDS.map(|id| field(id, link))));
        if fields.is_empty() {
            return None;
        }
        call!(self, nvmlDeviceGetFieldValues(device, fields.len() as i32, fields.as_mut_ptr()));
        let lacking = [sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED, sys::nvmlReturn_enum_NVML_ERROR_INVALID_ARGUMENT];
        fields.retain(|field| !lacking.contains(&field.nvmlReturn));
        if !fields.is_empty() {
            return total(fields.iter().map(value_of));
        }
        let counters = up.iter().flat_map(|&link| ERROR_COUNTERS.map(|counter| (link, counter)));
        total(counters.map(|(link, counter)| ask!(self, nvmlDeviceGetNvLinkErrorCounter(device, link, counter))))
    }
}

impl Manager for Nvml {
    fn driver(&self) -> Option<String> {
        let mut version = [0u8; TEXT_BYTES];
        call!(self, nvmlSystemGetDriverVersion(version.as_mut_ptr().cast(), TEXT_BYTES as u32))?;
        text_of(&version)
    }

    fn bus_ids(&self) -> Vec<String> {
        (0..ask!(self, nvmlDeviceGetCount_v2()).unwrap_or(0)).filter_map(|index| self.bus_id_at(index)).collect()
    }

    fn gpu(&self, bus_id: &str) -> Gpu {
        let Some(device) = self.device(bus_id) else { return Gpu::default() };
        let links = self.links(device);
        let has_none =
            links.is_empty() && self.field_value(device, field_id::NVML_FI_DEV_NVLINK_LINK_COUNT, 0) == Some(0);
        let most_generation = ask!(self, nvmlDeviceGetMaxPcieLinkGeneration(device));
        Gpu {
            model: self.model(device),
            compute_capability: self.compute_capability(device),
            nvlinks: (has_none || !links.is_empty()).then_some(links.len() as u32),
            nvlinks_up: count_up(&links).or(has_none.then_some(0)),
            nvlink_mbytes_per_second: self.link_speed(device, &links),
            pcie: self.pcie(device),
            pcie_most: pcie_link(most_generation, ask!(self, nvmlDeviceGetMaxPcieLinkWidth(device))),
            ..Gpu::default()
        }
    }

    fn health(&self, bus_id: &str) -> GpuHealth {
        let Some(device) = self.device(bus_id) else { return GpuHealth::default() };
        let links = self.links(device);
        let reasons = ask!(self, nvmlDeviceGetCurrentClocksEventReasons(device))
            .or_else(|| ask!(self, nvmlDeviceGetCurrentClocksThrottleReasons(device)));
        GpuHealth {
            clock_mhz: ask!(self, nvmlDeviceGetClockInfo(device, sys::nvmlClockType_enum_NVML_CLOCK_SM)),
            most_clock_mhz: ask!(self, nvmlDeviceGetMaxClockInfo(device, sys::nvmlClockType_enum_NVML_CLOCK_SM)),
            memory_clock_mhz: ask!(self, nvmlDeviceGetClockInfo(device, sys::nvmlClockType_enum_NVML_CLOCK_MEM)),
            celsius: ask!(
                self,
                nvmlDeviceGetTemperature(device, sys::nvmlTemperatureSensors_enum_NVML_TEMPERATURE_GPU)
            ),
            throttling: reasons.map(Throttling),
            pcie: self.pcie(device),
            pcie_replays: ask!(self, nvmlDeviceGetPcieReplayCounter(device)).map(u64::from),
            nvlinks_up: count_up(&links),
            nvlink_errors: self.link_errors(device, &links),
        }
    }
}
