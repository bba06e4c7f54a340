//! Every setting, declared once. The table in docs/settings.md is generated from this list.

#[derive(Clone, Copy)]
pub struct Setting {
    pub name: &'static str,
    /// As a user would write it. It is empty if there is none.
    pub default: &'static str,
}

macro_rules! settings {
    ($($(#[doc = $line:literal])+ $key:ident = $default:literal;)+) => {
        $(
            $(#[doc = $line])+
            pub const $key: Setting = Setting { name: concat!("CCLSCOPE_", stringify!($key)), default: $default };
        )+
        pub const ALL: &[Setting] = &[$($key),+];
        #[cfg(test)]
        const MEANINGS: &[&str] = &[$(concat!($($line),+)),+];
    };
}

settings! {
    /// The folder for the capture. Nothing is recorded without it
    DIR = "";
    /// The path of `libcclscope.so`. By default it is [searched for](instrumenting.md#run)
    LIB = "";
    /// Which events to record: a list of `call`, `collective`, `primitive`, `phase`, `net` and `user`, or `none`.
    /// `phase` implies `primitive`, which implies `collective`
    EVENTS = "all";
    /// Seconds from the first communicator until recording starts. With `manual`, recording waits for `cclscope start`
    DELAY = "0";
    /// Seconds for which recording then lasts
    DURATION = "always";
    /// Record more than the call for only one operation in this many. A hash of the sequence number picks it, so all
    /// ranks pick the same
    SAMPLE = "1";
    /// Seconds in the first [window](profiling.md#long-jobs), or `always`. If `CCLSCOPE_DURATION` is set, the default
    /// is `always`
    FIRST_WINDOW = "120";
    /// Seconds in each later window
    WINDOW = "5";
    /// Seconds from the start of one later window to the start of the next
    WINDOW_EVERY = "600";
    /// [How operations are timed](profiling.md#gpu-times) in windows, as a list: `stream` for timestamp kernels,
    /// `plugin` for NCCL's channel events, `polled` for neither. `stream,polled` uses both methods, to compare them.
    /// `auto` is `stream`, or `polled` with one hardware queue
    TIMING = "auto";
    /// Microseconds between polls of the GPU's events, up to 100,000. 0 disables polling. `auto` picks the interval
    /// from 1 to 20 ms that takes 0.3% of a core
    POLL_US = "auto";
    /// How many consecutive calls a [burst](#bursts) records in detail
    BURST = "8";
    /// Calls from the start of one burst to the start of the next. 1 asks for detail on every call. The default is a
    /// prime, so that bursts move through the training step
    BURST_EVERY = "1009";
    /// The communicators that are recorded in detail, such as `0,4-7`. Each process numbers its communicators from 0,
    /// in order of creation
    COMMS = "all";
    /// The channels whose primitives and phases are recorded
    CHANNELS = "all";
    /// MiB of pinned memory for the detail of each communicator, shared by those channels
    DETAIL_MB = "8";
    /// The most MiB that a process keeps on disk. It deletes the oldest eighth to make room
    MAX_MB = "1024";
    /// The permissions of the capture's files. 640 lets the group read them, and 644 everyone
    FILE_MODE = "600";
    /// The steps in which the Python package [traces compute kernels](megatron.md#compute-kernels)
    COMPUTE_STEPS = "";
    /// The ranks on which it does so
    COMPUTE_RANKS = "all";
    /// Milliseconds between samples of a GPU's clock. With 0, the clock is sampled only when a communicator or a
    /// recorder is created. `auto` is 1000, except [with one hardware queue](#one-hardware-queue)
    CLOCK_MS = "auto";
    /// Whether to record the [set-up and the connections](hardware.md): `on` or `off`
    SETUP = "on";
    /// Seconds between samples of the [hardware's health](hardware.md#health), or `off`
    HEALTH_EVERY = "10";
    /// Where the runtime and `doctor` find sysfs
    SYSFS = "/sys";
    /// A name to record instead of the host's own
    HOST = "";
    /// Any text that tells one [attempt](timeline.md#attempts) of a job from the next
    ATTEMPT = "";
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "| Variable | Default | Meaning |\n|---|---|---|\n";

    fn table() -> String {
        let mut text = String::new();
        for (Setting { name, default }, meaning) in ALL.iter().zip(MEANINGS) {
            let default = if default.is_empty() { String::new() } else { format!("`{default}`") };
            text += &format!("| `{name}` | {default} |{meaning} |\n");
        }
        text
    }

    #[test]
    fn the_reference_page_has_every_setting() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
        let page = std::fs::read_to_string(path).unwrap();
        let (before, rest) = page.split_once(HEADER).unwrap();
        let (_, after) = rest.split_once("\n\n").unwrap();
        let current = format!("{before}{HEADER}{}\n{after}", table());
        if std::env::var_os("CCLSCOPE_TEST_BLESS").is_some() {
            return std::fs::write(path, current).unwrap();
        }
        assert!(page == current, "docs/settings.md is out of date: its comment says how to rewrite it");
    }
}
