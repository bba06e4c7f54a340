//! AMD's GPUs, through the ROCm SMI library. sysfs adds their links.

use crate::{Loading, Manager, open_library, text_of};
use cclscope_capture::health::GpuHealth;
use cclscope_capture::setup::Gpu;
use libloading::os::unix::Library;

const FILES: [&str; 5] = [
    "librocm_smi64.so.1",
    "librocm_smi64.so.7",
    "librocm_smi64.so.5",
    "librocm_smi64.so",
    "/opt/rocm/lib/librocm_smi64.so",
];
/// Without this flag the library locks a mutex that all of the host's processes share.
const THREAD_ONLY_MUTEX: u64 = 1 << 58;
const COMPONENT_DRIVER: u32 = 0;
const CLOCK_SYSTEM: u32 = 0;
const CLOCK_MEMORY: u32 = 4;
const SENSOR_JUNCTION: u32 = 1;
const TEMPERATURE_CURRENT: u32 = 0;
const TEXT_BYTES: usize = 128;
const MOST_FREQUENCIES: usize = 33;
/// It came with ROCm 6, which also changed the layout of `Frequencies`.
const FUNCTION_OF_ROCM_6: &str = "rsmi_dev_metrics_header_info_get";

/// Gives `Some(())` if the library has the function, and the call succeeds.
macro_rules! call {
    ($smi:expr, $function:literal($($argument:expr => $type:ty),*)) => {
        // SAFETY: every use gives the types of the library's header, and pointers to enough memory.
        unsafe {
            let function = $smi.0.get::<unsafe extern "C" fn($($type),*) -> u32>($function.as_bytes()).ok();
            function.and_then(|function| (function($($argument),*) == 0).then_some(()))
        }
    };
}

#[repr(C)]
struct Frequencies {
    has_deep_sleep: u8,
    count: u32,
    current: u32,
    hertz: [u64; MOST_FREQUENCIES],
}

impl Frequencies {
    fn mhz_at(&self, level: u32) -> Option<u32> {
        let hertz = self.hertz.get(..self.count as usize)?.get(level as usize)?;
        u32::try_from(hertz / 1_000_000).ok()
    }

    fn current_mhz(&self) -> Option<u32> {
        self.mhz_at(self.current)
    }

    fn most_mhz(&self) -> Option<u32> {
        self.mhz_at(self.count.checked_sub(1)?)
    }
}

pub struct RocmSmi(Library);

impl RocmSmi {
    pub fn open(loading: Loading) -> Option<RocmSmi> {
        let smi = RocmSmi(open_library(&FILES, loading)?);
        // Starting it makes objects that the process's exit destroys, be it in the middle of our call. So a job must
        // have started it. It counts its users.
        if loading == Loading::Never && smi.count() == 0 {
            return None;
        }
        call!(smi, "rsmi_init"(THREAD_ONLY_MUTEX => u64))?;
        Some(smi)
    }

    fn count(&self) -> u32 {
        let mut count = 0;
        call!(self, "rsmi_num_monitor_devices"(&mut count => *mut u32)).map_or(0, |()| count)
    }

    /// The function's bits may hold the number of a partition, and the GPU itself is always function 0.
    fn bus_id_at(&self, index: u32) -> Option<String> {
        let mut id = 0;
        call!(self, "rsmi_dev_pci_id_get"(index => u32, &mut id => *mut u64))?;
        Some(format!("{:04x}:{:02x}:{:02x}.0", id >> 32, id >> 8 & 0xff, id >> 3 & 0x1f))
    }

    fn frequencies(&self, index: u32, clock: u32) -> Option<Frequencies> {
        // SAFETY: the symbol is not used.
        unsafe { self.0.get::<*const ()>(FUNCTION_OF_ROCM_6.as_bytes()) }.ok()?;
        let mut all = Frequencies { has_deep_sleep: 0, count: 0, current: 0, hertz: [0; MOST_FREQUENCIES] };
        call!(self, "rsmi_dev_gpu_clk_freq_get"(index => u32, clock => u32, &mut all => *mut Frequencies))?;
        Some(all)
    }

    fn celsius(&self, index: u32) -> Option<u32> {
        let mut thousandths = 0;
        call!(self, "rsmi_dev_temp_metric_get"(
            index => u32, SENSOR_JUNCTION => u32, TEMPERATURE_CURRENT => u32, &mut thousandths => *mut i64
        ))?;
        u32::try_from(thousandths / 1000).ok()
    }

    fn pcie_replays(&self, index: u32) -> Option<u64> {
        let mut count = 0;
        call!(self, "rsmi_dev_pci_replay_counter_get"(index => u32, &mut count => *mut u64))?;
        Some(count)
    }
}

impl Manager for RocmSmi {
    fn driver(&self) -> Option<String> {
        let mut version = [0u8; TEXT_BYTES];
        call!(self, "rsmi_version_str_get"(
            COMPONENT_DRIVER => u32, version.as_mut_ptr() => *mut u8, TEXT_BYTES as u32 => u32
        ))?;
        text_of(&version)
    }

    fn bus_ids(&self) -> Vec<String> {
        let mut all = Vec::from_iter((0..self.count()).filter_map(|index| self.bus_id_at(index)));
        all.dedup();
        all
    }

    fn gpu(&self, _bus_id: &str) -> Gpu {
        Gpu::default()
    }

    fn health(&self, bus_id: &str) -> GpuHealth {
        let index = (0..self.count()).find(|&index| self.bus_id_at(index).is_some_and(|found| found == bus_id));
        let Some(index) = index else { return GpuHealth::default() };
        let clock = self.frequencies(index, CLOCK_SYSTEM);
        GpuHealth {
            clock_mhz: clock.as_ref().and_then(Frequencies::current_mhz),
            most_clock_mhz: clock.as_ref().and_then(Frequencies::most_mhz),
            memory_clock_mhz: self.frequencies(index, CLOCK_MEMORY).and_then(|memory| memory.current_mhz()),
            celsius: self.celsius(index),
            pcie_replays: self.pcie_replays(index),
            ..GpuHealth::default()
        }
    }
}
