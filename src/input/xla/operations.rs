//! What a device's kernel or copy does, from its name and from the HLO instruction that it runs.

use super::comms::{DeviceComms, Role};
use super::hlo::{self, Collective, PERMUTE, Program};
use super::profile::Event;
use crate::input::kernels::{self, CommunicationKernel};
use crate::input::parsed::Comms;
use crate::input::words;
use crate::model::{Activity, Kind, Op, Pair, Rank, Series, op};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// The name of the communicator that stands for all of them, where the HLO is missing.
const UNNAMED_COMM: &str = "unknown";
/// The starts of the names of CUDA's and HIP's copies and fills.
const MEMORY_NAMES: [&str; 6] = ["Memcpy", "Memset", "CopyDeviceTo", "CopyHostTo", "FillBuffer", "__amd_rocclr_"];

pub struct Purpose {
    pub activity: Activity,
    /// The operations that it performs.
    pub kinds: Vec<Arc<Kind>>,
}

#[derive(PartialEq, Eq, Hash)]
struct WorkKey {
    name: Arc<str>,
    program: Option<u64>,
    instruction: Option<Arc<str>>,
}

/// Works out each distinct kernel of one device once.
pub struct Purposes<'a> {
    rank: Rank,
    is_gpu: bool,
    programs: &'a FxHashMap<u64, Program>,
    device_comms: &'a mut DeviceComms,
    known: FxHashMap<WorkKey, Purpose>,
}

impl<'a> Purposes<'a> {
    pub fn new(
        rank: Rank,
        is_gpu: bool,
        programs: &'a FxHashMap<u64, Program>,
        device_comms: &'a mut DeviceComms,
    ) -> Purposes<'a> {
        Purposes { rank, is_gpu, programs, device_comms, known: FxHashMap::default() }
    }

    pub fn of(&mut self, event: &Event, comms: &mut Comms) -> &Purpose {
        let key = WorkKey { name: event.name.clone(), program: event.program, instruction: event.instruction.clone() };
        if !self.known.contains_key(&key) {
            let purpose = self.work_out(event, comms);
            return self.known.entry(key).or_insert(purpose);
        }
        &self.known[&key]
    }

    fn work_out(&mut self, event: &Event, comms: &mut Comms) -> Purpose {
        let program = event.program.and_then(|id| self.programs.get(&id));
        let instruction = event.instruction.as_deref().unwrap_or_default();
        let collective = program.and_then(|program| program.collectives.get(instruction));
        let named = hlo::op_in(instruction).filter(|_| program.is_none());
        let kernel = kernels::communication(&event.name).filter(|_| self.is_gpu);
        let role = collective.and_then(|collective| self.device_comms.role(&collective.grouping, self.rank, comms));
        let communicates = (collective.is_some() || named.is_some()) && role.is_none_or(|role| role.size > 1);
        let only = |activity| Purpose { activity, kinds: Vec::new() };
        if event.is_memory || MEMORY_NAMES.iter().any(|start| event.name.starts_with(start)) {
            let is_between_gpus = event.name.contains("P2P") || (communicates && !event.name.starts_with("Memset"));
            return only(if is_between_gpus { Activity::Communication } else { Activity::Memory });
        }
        let assists = match kernel {
            Some(kernel) => !kernel.is_operation,
            None if communicates => words::letters(&event.name).contains("barrier"),
            None => return only(Activity::Compute),
        };
        let kinds = match (collective, role) {
            _ if assists => Vec::new(),
            (Some(collective), Some(role)) => self.placed(collective, role, kernel),
            (Some(collective), None) => vec![self.unplaced(Some(collective.op), kernel, comms)],
            (None, _) => vec![self.unplaced(named, kernel, comms)],
        };
        let activity = if kinds.is_empty() { Activity::Communication } else { Activity::Operation };
        Purpose { activity, kinds: kinds.into_iter().map(Arc::new).collect() }
    }

    fn placed(&self, collective: &Collective, role: Role, kernel: Option<CommunicationKernel>) -> Vec<Kind> {
        let shares = if collective.op == op::ALL_GATHER { role.size } else { 1 };
        let kind = Kind {
            series: Series { comm: role.comm, ..Series::default() },
            op: collective.op,
            bytes: collective.input_bytes.and_then(|bytes| bytes.checked_mul(shares.into())),
            datatype: collective.datatype,
            algorithm: kernel.and_then(|kernel| kernel.algorithm),
            ..Kind::default()
        };
        if collective.op != PERMUTE {
            return vec![kind];
        }
        let mut kinds = Vec::new();
        for (op, peer) in [(op::SEND, role.target), (op::RECV, role.source)] {
            if let Some(peer) = peer {
                let series = Series { pair: Some(Pair::of(op, self.rank.0, peer.0)), ..kind.series };
                kinds.push(Kind { series, op, peer: Some(peer), ..kind.clone() });
            }
        }
        kinds
    }

    /// An operation whose devices are unknown. Sends and receives without peers can't be paired, so those are unknown too.
    fn unplaced(&self, named: Option<Op>, kernel: Option<CommunicationKernel>, comms: &mut Comms) -> Kind {
        let op = named.or(kernel.map(|kernel| kernel.op)).filter(|op| !op.is_p2p()).unwrap_or(op::UNKNOWN);
        let library = kernel.filter(|kernel| named.is_none() && !kernel.is_nccl).map(|kernel| kernel.library);
        let comm = comms.named(library.unwrap_or(UNNAMED_COMM));
        comms[comm].is_mixed = true;
        comms[comm].library = library.map(str::to_owned);
        comms[comm].members.insert(self.rank);
        let algorithm = kernel.and_then(|kernel| kernel.algorithm);
        Kind { series: Series { comm, ..Series::default() }, op, algorithm, ..Kind::default() }
    }
}
