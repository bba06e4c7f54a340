//! The set-up, the connections and the health that the runtime records, and the checks of `doctor`.

use crate::harness::{Backend, CCLSCOPE, Job, Ran, build, built, by_hand, program, run, succeed, tool};
use crate::logs::columns;
use cclscope_node::Loading;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

fn stand_in(source: &str, soname: &str, more_flags: &[&str]) -> PathBuf {
    let headers = format!("-I{}", tool("headers/include").display());
    let soname = format!("-Wl,-soname,{soname}");
    build(source, Backend::Host, &[&["-x", "c", "-shared", "-fPIC", &headers, &soname], more_flags].concat())
}

fn fake_nvml() -> PathBuf {
    let folder = format!("-L{}", built("").display());
    stand_in("fake_nvml.c", "libnvidia-ml.so.1", &[&folder, "-Wl,--no-as-needed", "-lvgpu"])
}

fn fake_rocm_smi() -> PathBuf {
    stand_in("fake_rocm_smi.c", "librocm_smi64.so.1", &[])
}

/// A sysfs beside a job's capture.
struct Sysfs(PathBuf);

impl Sysfs {
    /// `files` are `NAME=content`, with `|` between them.
    fn put(&self, folder: &str, files: &str) {
        for (name, content) in files.split('|').map(|file| file.split_once('=').unwrap()) {
            let path = self.0.join(folder).join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{content}\n")).unwrap();
        }
    }

    fn link(&self, name: &str, target: &str) {
        let path = self.0.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        symlink(self.0.join(target), path).unwrap();
    }

    fn pci(&self, folder: &str, speed: &str, width: u32) {
        self.put(folder, &format!("current_link_speed={speed} GT/s PCIe|current_link_width={width}"));
        self.put(folder, "max_link_speed=16.0 GT/s PCIe|max_link_width=16|numa_node=1");
    }

    fn rdma(&self, number: u32, state: &str, speed: &str) {
        let card = format!("class/infiniband/mlx5_{number}");
        let device = format!("devices/0000:1{number}:00.0");
        self.pci(&device, speed, 16);
        self.link(&format!("{card}/device"), &device);
        self.put(&format!("{card}/ports/1"), &format!("link_layer=InfiniBand|state={state}|rate=200 Gb/sec (4X HDR)"));
        self.put(
            &format!("{card}/ports/1/counters"),
            "symbol_error=50|port_rcv_errors=0|link_downed=2|port_xmit_wait=9",
        );
    }

    /// With an InfiniBand port, an Ethernet card and loopback.
    fn healthy(job: &Job) -> Sysfs {
        let sysfs = Sysfs(job.path("sys"));
        sysfs.rdma(0, "4: ACTIVE", "16.0");
        sysfs.put("class/net", "lo/operstate=unknown|eth0/operstate=up|eth0/speed=25000|eth0/device/numa_node=-1");
        sysfs.put("module", "nvidia_peermem/version=570.1|nvidia/taint=POE");
        sysfs.put("devices/system/node", "node0/cpulist=4000-4001|node1/cpulist=0-3999");
        sysfs
    }
}

fn transports_job(job: &Job, nccl: Option<&Path>, hosts: &str, end: &str) -> Command {
    let mut command = job.preloaded(nccl);
    command.arg(program("transports.c", Backend::Cuda)).args([hosts, end]).env("CCLSCOPE_SYSFS", job.path("sys"));
    command
}

/// A program that is yet to be added gets these libraries preloaded.
fn with_libraries(job: &Job, libraries: &[PathBuf]) -> Command {
    let mut command = job.command(Backend::Cuda, None);
    let list = std::env::join_paths(libraries).unwrap();
    command.env_remove("CCLSCOPE_LIB").env("CCLSCOPE_SYSFS", job.path("sys")).env("HOME", job.path(""));
    command.arg("env").arg(format!("LD_PRELOAD={}", list.display()));
    command
}

fn job_with_nvml(job: &Job, end: &str) -> Command {
    let mut command = with_libraries(job, &[built("libcclscope.so"), fake_nvml()]);
    command.arg(program("transports.c", Backend::Cuda)).args(["aaa", end]).env("NCCL_MAX_NCHANNELS", "1");
    command
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct End {
    rank: u64,
    peer: u64,
    transport: String,
}

/// Both ends of each line such as `Channel 00 : 0[e0000] -> 1[e1000] [send] via NET/Socket/0`.
fn logged_ends(log: &str) -> BTreeSet<End> {
    let mut ends = BTreeSet::new();
    for (before, route) in
        log.lines().filter(|line| line.contains("Channel ")).filter_map(|line| line.split_once(" via "))
    {
        let (from, to) = before.rsplit_once(" : ").unwrap().1.split_once(" -> ").unwrap();
        let [from, to] = [from, to].map(|end| end.split('[').next().unwrap().parse().unwrap());
        let parts = if route.starts_with("NET") { 2 } else { 1 };
        let transport = Vec::from_iter(route.split(['/', ' ']).take(parts)).join("/");
        ends.extend([[from, to], [to, from]].map(|[rank, peer]| End { rank, peer, transport: transport.clone() }));
    }
    ends
}

fn recorded_ends(rows: &[Value]) -> BTreeSet<End> {
    let mut ends = BTreeSet::new();
    for row in rows {
        for peer in row["peers"].as_array().unwrap() {
            let transport = row["transport"].as_str().unwrap().to_owned();
            ends.insert(End { rank: row["rank"].as_u64().unwrap(), peer: peer.as_u64().unwrap(), transport });
        }
    }
    ends
}

fn connections_equal_the_log(nccl: Option<&Path>) {
    let cases = [
        ("aaa", "destroy", ("NCCL_MAX_NCHANNELS", "3"), json!(["P2P"])),
        ("aaa", "exit", ("NCCL_P2P_DISABLE", "1"), json!(["SHM"])),
        ("abc", "destroy", ("NCCL_MAX_NCHANNELS", "1"), json!(["NET/Socket"])),
        ("aab", "destroy", ("NCCL_MIN_NCHANNELS", "4"), json!(["NET/Socket", "P2P"])),
    ];
    for (hosts, end, setting, transports) in cases {
        let job = Job::new();
        let mut command = transports_job(&job, nccl, hosts, end);
        // On some CPUs NCCL would not choose P2P by itself.
        command.env("NCCL_P2P_LEVEL", "SYS");
        succeed(command.envs([setting, ("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", "log.%p")]));
        let files = fs::read_dir(job.path("")).unwrap().map(|entry| entry.unwrap().path());
        let log = String::from_iter(files.filter(|file| file.is_file()).map(|file| fs::read_to_string(file).unwrap()));
        let channels = log.split_once(" coll channels").unwrap().0.rsplit(' ').next().unwrap().parse::<u32>().unwrap();

        let report = job.report();
        assert_eq!(columns(&report, "communicators", &["channels", "transports"]), json!([[channels, transports]]));
        let rows = report.rows("connections");
        assert_eq!(recorded_ends(rows), logged_ends(&log), "{hosts}");
        assert!(rows.iter().all(|row| row["channels"] == channels && row["gpu_direct"] != true));
        assert_eq!(rows.iter().any(|row| row["gpu_direct"] == false), hosts != "aaa");
    }
}

#[test]
fn connections_and_channels_equal_nccls_own_log() {
    connections_equal_the_log(None);
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn connections_and_channels_equal_the_log_of_each_release() {
    for nccl in std::env::split_paths(&by_hand("CCLSCOPE_TEST_NCCL_STOCK")) {
        connections_equal_the_log(Some(&nccl));
    }
}

#[test]
fn the_set_up_and_the_health_of_each_rank_are_recorded_and_no_unknown_variable() {
    let job = Job::new();
    Sysfs::healthy(&job);
    let mut command = job_with_nvml(&job, "linger");
    let ran = succeed(command.envs([("CCLSCOPE_HEALTH_EVERY", "0.1"), ("NCCL_TOKEN", "hunter2")]));
    assert_eq!(ran.stdout + &ran.stderr, "");
    assert!(job.files().iter().all(|file| !String::from_utf8_lossy(&fs::read(file).unwrap()).contains("hunter2")));

    let report = job.report();
    let mut faulty = report.rows("setup")[1].clone();
    for varying in ["host", "cpus", "settings"] {
        assert!(!faulty.as_object_mut().unwrap().remove(varying).unwrap().is_null());
    }
    let expected = json!({
        "rank": 1, "library": "NCCL 2.14.3", "driver": "570.1", "driver_api": "CUDA 12.9", "runtime": "CUDA 12.9",
        "gpu": "cclscope virtual GPU", "bus_id": "0000:e1:00.0", "gpu_numa_node": null, "numa_nodes": "1",
        "nvlinks": 12, "nvlinks_up": 10, "nvlink_gbps": 25.0,
        "pcie_generation": 1, "pcie_most_generation": 4, "pcie_width": 8, "pcie_most_width": 16,
        "network_cards": ["mlx5_0:1 InfiniBand 200 Gbit/s", "eth0 Ethernet 25 Gbit/s"],
    });
    assert_eq!(faulty, expected);
    report.assert_says("setup", "\"NCCL_MAX_NCHANNELS=1\"");

    let names =
        ["least_clock_mhz", "throttled_pct", "throttling", "least_pcie_width", "least_nvlinks_up", "most_celsius"];
    let healthy = json!([1410, 0.0, ["power cap"], 16, 12, 50]);
    assert_eq!(
        columns(&report, "health", &names),
        json!([healthy, [705, 100.0, ["hardware thermal"], 8, 10, 91], healthy])
    );
    let samples = report.rows("health")[1]["samples"].as_u64().unwrap();
    assert_eq!(report.column("health", "nvlink_errors"), json!([0, 2 * (samples - 1), 0]));
    let counters =
        columns(&report, "health", &["pcie_replays", "port_errors", "port_downs", "port_pauses", "faulty_ports"]);
    assert_eq!(counters[0], json!([null, 0, 0, 0, []]));
}

#[test]
fn what_a_node_lacks_is_null_and_each_part_can_be_turned_off() {
    let tables = |variables: &[(&str, &str)]| {
        let job = Job::new();
        succeed(job_with_nvml(&job, "linger").envs(variables.iter().copied()));
        let report = job.report();
        ["setup", "connections", "health"].map(|table| report.rows(table).len())
    };
    assert_eq!(tables(&[("CCLSCOPE_HEALTH_EVERY", "off")]), [3, 3, 0]);
    assert_eq!(tables(&[("CCLSCOPE_SETUP", "off")]), [0, 0, 3]);

    let job = Job::new();
    succeed(&mut transports_job(&job, None, "aaa", "destroy"));
    let report = job.report();
    assert_eq!(
        columns(&report, "setup", &["driver", "nvlinks", "pcie_width", "network_cards"])[0],
        json!([null, null, null, null])
    );
    assert_eq!(report["health"], json!([]));
}

#[test]
fn neither_a_fork_nor_the_exit_comes_in_the_middle_of_a_call_of_nvml() {
    let job = Job::new();
    succeed(job_with_nvml(&job, "fork").envs([("CCLSCOPE_HEALTH_EVERY", "0.001"), ("FAKE_CALL_US", "20000")]));
    assert!(job.report().numbers("health", "samples").iter().all(|&samples| samples >= 3.0));
}

fn doctor(job: &Job, library: PathBuf, variables: &[(&str, &str)]) -> Ran {
    let mut command = with_libraries(job, &[library]);
    command.args(["NCCL_IB_DISABLE=0", CCLSCOPE, "doctor", "--fail-on-finding"]).envs(variables.iter().copied());
    run(command.env("VGPU_COUNT", "2"))
}

/// Each such line, up to its text.
fn graded<'a>(ran: &'a Ran, grade: &str) -> Vec<&'a str> {
    let lines = ran.stdout.lines().filter_map(|line| line.trim().strip_prefix(grade));
    lines.map(|line| line.trim().split(": ").next().unwrap()).collect()
}

#[test]
fn the_doctor_finds_each_fault_of_a_node_and_none_on_a_healthy_one() {
    let job = Job::new();
    let sysfs = Sysfs::healthy(&job);
    let healthy = doctor(&job, fake_nvml(), &[("FAKE_HEALTHY", "1")]);
    assert_eq!((healthy.code, graded(&healthy, "unknown")), (Some(0), vec![]), "{}", healthy.stdout);

    sysfs.rdma(1, "1: DOWN", "16.0");
    sysfs.rdma(2, "4: ACTIVE", "8.0");
    fs::remove_dir_all(job.path("sys/module/nvidia_peermem")).unwrap();
    fs::write(job.path(".nccl.conf"), "NCCL_P2P_DISABLE=1\nNCCL_MAX_NCHANNELS=2\n").unwrap();
    let faulty = doctor(&job, fake_nvml(), &[("NCCL_P2P_DISABLE", "0")]);
    let setting = format!("Settings (NCCL_MAX_NCHANNELS=2 in {})", job.path(".nccl.conf").display());
    let expected = [
        "GPUDirect (mlx5_0:1, mlx5_2:1)",
        "NVLinks (GPU 0000:e1:00.0)",
        "PCIe speed (mlx5_2:1)",
        "PCIe width (GPU 0000:e1:00.0)",
        "RDMA ports (mlx5_1:1)",
        &setting,
        "Throttling (GPU 0000:e1:00.0)",
    ];
    assert_eq!((faulty.code, graded(&faulty, "FAULT")), (Some(3), expected.to_vec()));
    assert_eq!(graded(&faulty, "unknown"), ["PCIe speed (GPU 0000:e1:00.0)"]);

    // NVIDIA's open driver has DMA-BUF.
    sysfs.put("module", "nvidia/taint=OE");
    assert!(graded(&doctor(&job, fake_nvml(), &[]), "unknown").contains(&expected[0]));
}

#[test]
fn the_doctor_sees_a_narrow_link_behind_the_switch_of_an_amd_gpu_and_says_what_it_cant_tell() {
    let job = Job::new();
    let sysfs = Sysfs(job.path("sys"));
    let switch = "devices/root/0002:bf:00.0";
    let gpu = format!("{switch}/0002:c0:00.0/0002:c1:00.0");
    for (device, width) in [(switch, 4), (&gpu, 16)] {
        sysfs.pci(device, "16.0", width);
        sysfs.put(device, "vendor=0x1002");
    }
    sysfs.link("bus/pci/devices/0002:c1:00.0", &gpu);
    let ran = doctor(&job, fake_rocm_smi(), &[]);
    assert!(ran.stdout.contains("FAULT    PCIe width (GPU 0002:c1:00.0): x4 of x16."), "{}", ran.stdout);
    assert_eq!(
        graded(&ran, "unknown"),
        ["RDMA ports", "Throttling (GPU 0002:c1:00.0)", "xGMI links (GPU 0002:c1:00.0)"]
    );
}

#[test]
fn amds_library_is_read_as_its_header_says_and_in_a_job_only_once_that_has_started_it() {
    let manager = |loading| cclscope_node::manager(cclscope_capture::Backend::Hip, loading);
    // SAFETY: it has no constructor.
    let _loaded = unsafe { libloading::Library::new(fake_rocm_smi()) }.unwrap();
    assert!(manager(Loading::Never).is_none());
    assert_eq!(manager(Loading::IfNeeded).unwrap().driver().as_deref(), Some("6.10.5"));
    let health = manager(Loading::Never).unwrap().health("0002:c1:00.0");
    let readings = [health.clock_mhz, health.most_clock_mhz, health.memory_clock_mhz, health.celsius];
    assert_eq!((readings, health.pcie_replays), ([1700, 2100, 1300, 61].map(Some), Some(7)));
}
