// Generated from cclscope/abi.h: CCLSCOPE_TEST_BLESS=1 cargo test bindings

pub const CCLSCOPE_ABI_VERSION: _bindgen_ty_1 = 1;
pub type _bindgen_ty_1 = ::std::os::raw::c_uint;
pub const CCLSCOPE_BACKEND_HOST: cclscope_backend = 0;
pub const CCLSCOPE_BACKEND_CUDA: cclscope_backend = 1;
pub const CCLSCOPE_BACKEND_HIP: cclscope_backend = 2;
pub type cclscope_backend = ::std::os::raw::c_uint;
pub const CCLSCOPE_EVENTS_CALL: cclscope_events = 1;
pub const CCLSCOPE_EVENTS_COLLECTIVE: cclscope_events = 2;
pub const CCLSCOPE_EVENTS_PRIMITIVE: cclscope_events = 4;
pub const CCLSCOPE_EVENTS_PHASE: cclscope_events = 8;
pub const CCLSCOPE_EVENTS_NET: cclscope_events = 16;
pub const CCLSCOPE_EVENTS_USER: cclscope_events = 32;
pub type cclscope_events = ::std::os::raw::c_uint;
pub const CCLSCOPE_OP_BROADCAST: cclscope_op = 0;
pub const CCLSCOPE_OP_REDUCE: cclscope_op = 1;
pub const CCLSCOPE_OP_ALL_GATHER: cclscope_op = 2;
pub const CCLSCOPE_OP_REDUCE_SCATTER: cclscope_op = 3;
pub const CCLSCOPE_OP_ALL_REDUCE: cclscope_op = 4;
pub const CCLSCOPE_OP_SEND: cclscope_op = 5;
pub const CCLSCOPE_OP_RECV: cclscope_op = 6;
pub const CCLSCOPE_OP_ALL_TO_ALL: cclscope_op = 7;
pub const CCLSCOPE_OP_SCATTER: cclscope_op = 8;
pub const CCLSCOPE_OP_GATHER: cclscope_op = 9;
pub const CCLSCOPE_OP_DISPATCH: cclscope_op = 240;
pub const CCLSCOPE_OP_COMBINE: cclscope_op = 241;
pub type cclscope_op = ::std::os::raw::c_uint;
pub const CCLSCOPE_ALGORITHM_TREE: cclscope_algorithm = 0;
pub const CCLSCOPE_ALGORITHM_RING: cclscope_algorithm = 1;
pub const CCLSCOPE_ALGORITHM_COLLNET_DIRECT: cclscope_algorithm = 2;
pub const CCLSCOPE_ALGORITHM_COLLNET_CHAIN: cclscope_algorithm = 3;
pub const CCLSCOPE_ALGORITHM_NVLS: cclscope_algorithm = 4;
pub const CCLSCOPE_ALGORITHM_NVLS_TREE: cclscope_algorithm = 5;
pub const CCLSCOPE_ALGORITHM_PAT: cclscope_algorithm = 6;
pub const CCLSCOPE_ALGORITHM_SYMMETRIC: cclscope_algorithm = 32;
pub const CCLSCOPE_ALGORITHM_MSCCL: cclscope_algorithm = 33;
pub const CCLSCOPE_ALGORITHM_SEND: cclscope_algorithm = 64;
pub const CCLSCOPE_ALGORITHM_RECV: cclscope_algorithm = 65;
pub type cclscope_algorithm = ::std::os::raw::c_uint;
pub const CCLSCOPE_PROTOCOL_LL: cclscope_protocol = 0;
pub const CCLSCOPE_PROTOCOL_LL128: cclscope_protocol = 1;
pub const CCLSCOPE_PROTOCOL_SIMPLE: cclscope_protocol = 2;
pub type cclscope_protocol = ::std::os::raw::c_uint;
pub const CCLSCOPE_DATATYPE_FLOAT32: cclscope_datatype = 7;
pub type cclscope_datatype = ::std::os::raw::c_uint;
pub const CCLSCOPE_RECORD_BYTES: _bindgen_ty_2 = 16;
pub const CCLSCOPE_CODE_BITS: _bindgen_ty_2 = 14;
pub const CCLSCOPE_TIME_BITS: _bindgen_ty_2 = 46;
pub const CCLSCOPE_MIN_RING_BYTES: _bindgen_ty_2 = 16384;
pub const CCLSCOPE_GROUPS: _bindgen_ty_2 = 16;
pub type _bindgen_ty_2 = ::std::os::raw::c_uint;
pub const CCLSCOPE_CODE_WORK_BEGIN: cclscope_code = 1;
pub const CCLSCOPE_CODE_WORK_END: cclscope_code = 2;
pub const CCLSCOPE_CODE_WORK_REPLAY: cclscope_code = 3;
pub const CCLSCOPE_CODE_GROUP_BEGIN: cclscope_code = 4;
pub const CCLSCOPE_CODE_GROUP_END: cclscope_code = 5;
pub const CCLSCOPE_CODE_RECV_PEER: cclscope_code = 6;
pub const CCLSCOPE_CODE_SEND_PEER: cclscope_code = 7;
pub const CCLSCOPE_CODE_SPAN_BEGIN: cclscope_code = 8;
pub const CCLSCOPE_CODE_MARK: cclscope_code = 9;
pub const CCLSCOPE_CODE_PRIMITIVE: cclscope_code = 256;
pub const CCLSCOPE_CODE_WAITING_PRIMITIVE: cclscope_code = 512;
pub const CCLSCOPE_CODE_PHASE: cclscope_code = 768;
pub const CCLSCOPE_CODE_SPAN_END: cclscope_code = 8192;
pub type cclscope_code = ::std::os::raw::c_uint;
pub const CCLSCOPE_NAME_RECEIVES: _bindgen_ty_3 = 1;
pub const CCLSCOPE_NAME_SENDS: _bindgen_ty_3 = 2;
pub const CCLSCOPE_NAME_WAIT: _bindgen_ty_3 = 16;
pub type _bindgen_ty_3 = ::std::os::raw::c_uint;
#[repr(C)]
#[repr(align(16))]
#[derive(Debug, Default, Copy, Clone)]
pub struct cclscope_ring {
    pub base: u64,
    pub cursor: u32,
    pub mask: u32,
}
#[repr(C)]
#[repr(align(16))]
#[derive(Debug, Default, Copy, Clone)]
pub struct cclscope_channel {
    pub works: cclscope_ring,
    pub groups: [cclscope_ring; 16usize],
    pub replays: u64,
    pub events: u32,
    pub reserved: u32,
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct cclscope_recorder {
    pub rings: *mut cclscope_ring,
    pub blocks: u32,
    pub events: u32,
}
impl Default for cclscope_recorder {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct cclscope_comm_info {
    pub id: u64,
    pub rank: u32,
    pub size: u32,
    pub backend: u32,
    pub channels: u32,
    pub library: *const ::std::os::raw::c_char,
}
impl Default for cclscope_comm_info {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct cclscope_call_info {
    pub count: u64,
    pub element_size: u32,
    pub datatype: u32,
    pub op: u32,
    pub peer: i32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct cclscope_call {
    pub comm_id: u64,
    pub seq: u64,
    pub bytes: u64,
    pub comm: u32,
    pub rank: u32,
    pub peer: i32,
    pub op: u8,
    pub datatype: u8,
    pub events: u8,
    pub reserved: u8,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct cclscope_part {
    pub bytes: u64,
    pub channel: u32,
    pub records: u32,
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct cclscope_work_info {
    pub parts: *const cclscope_part,
    pub part_count: u32,
    pub algorithm: u32,
    pub protocol: u32,
    pub peer: i32,
    pub in_graph: u8,
    pub registered: u8,
}
impl Default for cclscope_work_info {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const CCLSCOPE_WORK_EVENTS_SHIFT: _bindgen_ty_4 = 32;
pub const CCLSCOPE_WORK_REPLAYS_SHIFT: _bindgen_ty_4 = 40;
pub type _bindgen_ty_4 = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct cclscope_transfer {
    pub bytes: u64,
    pub channel: u32,
    pub peer: u32,
    pub step: u32,
    pub is_send: u8,
    pub is_end: u8,
}
pub const CCLSCOPE_OUTCOME_LAUNCHED: cclscope_outcome = 0;
pub const CCLSCOPE_OUTCOME_REFUSED: cclscope_outcome = 1;
pub const CCLSCOPE_OUTCOME_TIMED_OUT: cclscope_outcome = 2;
pub type cclscope_outcome = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct cclscope_tokens {
    pub token_bytes: u32,
    pub own: u32,
    pub received: u32,
    pub for_experts: u32,
    pub busiest_expert: u32,
    pub for_busiest_expert: u32,
}
#[repr(C)]
#[repr(align(16))]
#[derive(Debug, Default, Copy, Clone)]
pub struct cclscope_team {
    pub operations: cclscope_ring,
    pub seq: u32,
    pub detail: u32,
    pub blocks: u32,
    pub rank: u32,
    pub events: u32,
    pub burst: u32,
    pub burst_every: u32,
    pub since_burst: u32,
    pub finished: u32,
    pub reserved: [u32; 3usize],
}
#[repr(C)]
#[repr(align(16))]
#[derive(Debug, Default, Copy, Clone)]
pub struct cclscope_team_block {
    pub ring: cclscope_ring,
    pub since_burst: u32,
    pub reserved: [u32; 3usize],
}
#[repr(C)]
#[repr(align(16))]
#[derive(Debug, Default, Copy, Clone)]
pub struct cclscope_team_entry {
    pub key: u64,
    pub team: u64,
}
pub const CCLSCOPE_TEAM_PAUSED: cclscope_team_code = 0;
pub const CCLSCOPE_TEAM_START: cclscope_team_code = 4096;
pub const CCLSCOPE_TEAM_STOP: cclscope_team_code = 8192;
pub const CCLSCOPE_TEAM_DETAIL: cclscope_team_code = 8192;
pub const CCLSCOPE_TEAM_END: cclscope_team_code = 12288;
pub const CCLSCOPE_TEAM_IN_BURST: cclscope_team_code = 256;
pub const CCLSCOPE_TEAM_PART: cclscope_team_code = 512;
pub const CCLSCOPE_TEAM_IN_OPERATION: cclscope_team_code = 256;
pub const CCLSCOPE_TEAM_IN_BARRIER: cclscope_team_code = 512;
pub const CCLSCOPE_TEAM_GOES_ON: cclscope_team_code = 1024;
pub type cclscope_team_code = ::std::os::raw::c_uint;
pub const CCLSCOPE_TEAM_REMINDER_BITS: _bindgen_ty_5 = 27;
pub type _bindgen_ty_5 = ::std::os::raw::c_uint;
pub const CCLSCOPE_SPAN_WAIT_FOR_PEER: cclscope_team_span = 0;
pub const CCLSCOPE_SPAN_WAIT_FOR_ROOM: cclscope_team_span = 1;
pub const CCLSCOPE_SPAN_WAIT_FOR_SIGNAL: cclscope_team_span = 2;
pub const CCLSCOPE_SPAN_WAIT_FOR_COUNTER: cclscope_team_span = 3;
pub const CCLSCOPE_SPAN_BARRIER: cclscope_team_span = 4;
pub const CCLSCOPE_SPAN_REDUCE: cclscope_team_span = 5;
pub const CCLSCOPE_SPAN_GATHER: cclscope_team_span = 6;
pub const CCLSCOPE_SPAN_SEND: cclscope_team_span = 7;
pub const CCLSCOPE_SPAN_RECEIVE: cclscope_team_span = 8;
pub const CCLSCOPE_SPAN_FORWARD: cclscope_team_span = 9;
pub const CCLSCOPE_SPAN_NOTIFY: cclscope_team_span = 10;
pub const CCLSCOPE_SPAN_PUT: cclscope_team_span = 11;
pub const CCLSCOPE_SPAN_FLUSH: cclscope_team_span = 12;
pub const CCLSCOPE_SPAN_QUIET: cclscope_team_span = 13;
pub const CCLSCOPE_SPAN_SYNC: cclscope_team_span = 14;
pub type cclscope_team_span = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct cclscope_api {
    pub size: u64,
    pub name: ::std::option::Option<
        unsafe extern "C" fn(key: u32, name: *const ::std::os::raw::c_char),
    >,
    pub recorder: ::std::option::Option<
        unsafe extern "C" fn(
            backend: u32,
            stream: *mut ::std::os::raw::c_void,
            blocks: u32,
            recorder: *mut cclscope_recorder,
        ),
    >,
    pub host_begin: ::std::option::Option<unsafe extern "C" fn(key: u32)>,
    pub host_end: ::std::option::Option<unsafe extern "C" fn(bytes: u64)>,
    pub host_mark: ::std::option::Option<unsafe extern "C" fn(key: u32)>,
    pub comm_open: ::std::option::Option<
        unsafe extern "C" fn(
            info: *const cclscope_comm_info,
            channels: *mut cclscope_channel,
        ) -> u32,
    >,
    pub comm_close: ::std::option::Option<unsafe extern "C" fn(comm: u32)>,
    pub call_begin: ::std::option::Option<
        unsafe extern "C" fn(
            comm: u32,
            info: *const cclscope_call_info,
            call: *mut cclscope_call,
        ),
    >,
    pub call_end: ::std::option::Option<
        unsafe extern "C" fn(call: *const cclscope_call),
    >,
    pub work: ::std::option::Option<
        unsafe extern "C" fn(
            call: *const cclscope_call,
            info: *const cclscope_work_info,
        ) -> u64,
    >,
    pub transfer: ::std::option::Option<
        unsafe extern "C" fn(
            call: *const cclscope_call,
            transfer: *const cclscope_transfer,
        ),
    >,
    pub call_done: ::std::option::Option<
        unsafe extern "C" fn(call: *const cclscope_call, started: u64, end: u32),
    >,
    pub span_tags: ::std::option::Option<
        unsafe extern "C" fn(tags: *const ::std::os::raw::c_char),
    >,
    pub stream_begin: ::std::option::Option<
        unsafe extern "C" fn(backend: u32, stream: *mut ::std::os::raw::c_void),
    >,
    pub stream_end: ::std::option::Option<unsafe extern "C" fn()>,
    pub step: ::std::option::Option<unsafe extern "C" fn(number: u64)>,
    pub rank_tags: ::std::option::Option<
        unsafe extern "C" fn(tags: *const ::std::os::raw::c_char),
    >,
    pub role: ::std::option::Option<unsafe extern "C" fn(key: u32)>,
    pub warn: ::std::option::Option<
        unsafe extern "C" fn(text: *const ::std::os::raw::c_char),
    >,
    pub step_on_stream: ::std::option::Option<
        unsafe extern "C" fn(
            number: u64,
            backend: u32,
            stream: *mut ::std::os::raw::c_void,
        ),
    >,
    pub flush: ::std::option::Option<unsafe extern "C" fn()>,
    pub event_record: ::std::option::Option<
        unsafe extern "C" fn(device: u32, stream: *mut ::std::os::raw::c_void) -> u64,
    >,
    pub event_wait: ::std::option::Option<
        unsafe extern "C" fn(
            device: u32,
            stream: *mut ::std::os::raw::c_void,
            event: u64,
        ),
    >,
    pub handover_begin: ::std::option::Option<
        unsafe extern "C" fn(device: u32, stream: *mut ::std::os::raw::c_void) -> u32,
    >,
    pub handover_end: ::std::option::Option<unsafe extern "C" fn() -> u64>,
    pub hooked_open: ::std::option::Option<
        unsafe extern "C" fn(info: *const cclscope_comm_info, device: u32) -> u32,
    >,
    pub hooked_begin: ::std::option::Option<
        unsafe extern "C" fn(
            comm: u32,
            op: u32,
            datatype: u32,
            bytes: u64,
            stream: *mut ::std::os::raw::c_void,
            is_timed: u32,
        ),
    >,
    pub hooked_end: ::std::option::Option<
        unsafe extern "C" fn(outcome: u32, bytes: u64, tokens: *const cclscope_tokens),
    >,
    pub team_open: ::std::option::Option<
        unsafe extern "C" fn(info: *const cclscope_comm_info) -> u64,
    >,
    pub team_publish: ::std::option::Option<unsafe extern "C" fn(key: u64, team: u64)>,
    pub team_anchor: ::std::option::Option<
        unsafe extern "C" fn(
            place: ::std::option::Option<unsafe extern "C" fn() -> u64>,
            adds: u32,
        ),
    >,
    pub team_anchor_modules: ::std::option::Option<unsafe extern "C" fn() -> u32>,
    pub nccl_comm_id: ::std::option::Option<
        unsafe extern "C" fn(comm: *mut ::std::os::raw::c_void) -> u64,
    >,
}
