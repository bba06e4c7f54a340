//! Where each release of NCCL keeps a communicator's connections, on a 64-bit machine.
//!
//! The numbers are `offsetof` and `sizeof` in each release's headers. Patch releases change them too, so a release that
//! is not listed has no layout.

#[derive(Clone, Copy)]
pub enum Peers {
    InPlace,
    ByPointer,
}

pub struct Layout {
    /// Of `channels` in `ncclComm`, and how many it has.
    pub channels: usize,
    pub most_channels: usize,
    /// Of `ncclNet` there.
    pub network: usize,
    /// `ncclChannel`, which begins with `peers`.
    pub channel_bytes: usize,
    pub peers: Peers,
    /// Of `ring.userRanks` and `nvlsPeers` there.
    pub ring_ranks: usize,
    pub nvls_peers: Option<usize>,
    /// `ncclChannelPeer`, which begins with its connectors.
    pub peer_bytes: usize,
    /// `ncclConnector`, which begins with `connected`.
    pub connector_bytes: usize,
    /// Of `transportComm` and `conn.flags` there.
    pub transport: usize,
    pub flags: usize,
    /// Of `recv` in `ncclTransport`, which begins with its name.
    pub name_before_receiving: usize,
}

const V2_14_3: Layout = Layout {
    channels: 120,
    most_channels: 32,
    channel_bytes: 184,
    ring_ranks: 24,
    nvls_peers: None,
    peers: Peers::InPlace,
    peer_bytes: 608,
    connector_bytes: 152,
    transport: 32,
    flags: 88,
    network: 6024,
    name_before_receiving: 80,
};
const V2_17_1: Layout = Layout { channel_bytes: 232, network: 7560, ..V2_14_3 };
const V2_18_1: Layout = Layout {
    channels: 144,
    channel_bytes: 280,
    nvls_peers: Some(264),
    peers: Peers::ByPointer,
    peer_bytes: 584,
    connector_bytes: 144,
    network: 9120,
    ..V2_17_1
};
const V2_18_6: Layout = Layout { channel_bytes: 288, ring_ranks: 32, nvls_peers: Some(272), network: 9376, ..V2_18_1 };
const V2_19_1: Layout = Layout {
    channel_bytes: 280,
    ring_ranks: 24,
    nvls_peers: Some(264),
    peer_bytes: 840,
    connector_bytes: 208,
    transport: 40,
    flags: 120,
    network: 9120,
    ..V2_18_6
};
const V2_19_3: Layout = Layout { channel_bytes: 288, ring_ranks: 32, nvls_peers: Some(272), network: 9376, ..V2_19_1 };
const V2_20_3: Layout = Layout {
    channel_bytes: 320,
    nvls_peers: Some(304),
    peer_bytes: 808,
    connector_bytes: 200,
    network: 10400,
    ..V2_19_3
};
const V2_21_5: Layout = Layout {
    channels: 152,
    channel_bytes: 416,
    nvls_peers: Some(400),
    peer_bytes: 840,
    connector_bytes: 208,
    network: 13480,
    name_before_receiving: 96,
    ..V2_20_3
};
const V2_22_3: Layout = Layout { network: 13488, ..V2_21_5 };
const V2_23_4: Layout =
    Layout { peer_bytes: 904, connector_bytes: 224, transport: 48, flags: 128, network: 13512, ..V2_22_3 };
const V2_24_3: Layout = Layout { peer_bytes: 872, connector_bytes: 216, ..V2_23_4 };
const V2_25_1: Layout =
    Layout { most_channels: 64, channel_bytes: 408, nvls_peers: Some(392), network: 26312, ..V2_24_3 };
const V2_26_2: Layout = Layout { channels: 160, network: 26320, ..V2_25_1 };
const V2_28_3: Layout = Layout { peer_bytes: 904, connector_bytes: 224, transport: 56, flags: 136, ..V2_26_2 };
const V2_28_7: Layout = Layout { peer_bytes: 936, connector_bytes: 232, transport: 64, flags: 144, ..V2_28_3 };
const V2_29_2: Layout = Layout { channel_bytes: 416, nvls_peers: Some(400), network: 26832, ..V2_28_7 };
const V2_30_7: Layout = Layout { network: 26840, ..V2_29_2 };

impl Layout {
    /// `version` is that of `ncclGetVersion`.
    pub fn of_release(version: i32) -> Option<&'static Layout> {
        Some(match version {
            21403..=21605 => &V2_14_3,
            21701 => &V2_17_1,
            21801..=21805 => &V2_18_1,
            21806 => &V2_18_6,
            21901 => &V2_19_1,
            21903..=21904 => &V2_19_3,
            22003..=22005 => &V2_20_3,
            22105 => &V2_21_5,
            22203 => &V2_22_3,
            22304 => &V2_23_4,
            22403 => &V2_24_3,
            22501 => &V2_25_1,
            22602..=22707 => &V2_26_2,
            22803 => &V2_28_3,
            22807..=22809 => &V2_28_7,
            22902..=23004 => &V2_29_2,
            23007 => &V2_30_7,
            _ => return None,
        })
    }
}
