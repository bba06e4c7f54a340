//! The collectives in a compiled program's HLO, with their sizes and their groups of devices.

use super::groups::{DeviceAssignment, Grouping, IdList, IdLists, IdMeaning, IotaGroups, MeshGroups};
use crate::model::datatype;
use crate::model::{Op, op};
use prost::Message;
use prost::bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// A collective-permute is a send and a receive, and goes by the first.
pub const PERMUTE: Op = op::SEND;
/// Its sizes are known only when it runs.
const RAGGED_ALL_TO_ALL: &str = "ragged-all-to-all";

/// HLO's opcodes, and JAX's primitives, after which newer versions name an instruction.
const COLLECTIVES: [(&str, Op); 15] = [
    ("all-reduce", op::ALL_REDUCE),
    ("all-gather", op::ALL_GATHER),
    ("reduce-scatter", op::REDUCE_SCATTER),
    ("all-to-all", op::ALL_TO_ALL),
    (RAGGED_ALL_TO_ALL, op::ALL_TO_ALL),
    ("collective-broadcast", op::BROADCAST),
    ("collective-permute", PERMUTE),
    ("psum", op::ALL_REDUCE),
    ("pmax", op::ALL_REDUCE),
    ("pmin", op::ALL_REDUCE),
    ("all_gather", op::ALL_GATHER),
    ("reduce_scatter", op::REDUCE_SCATTER),
    ("all_to_all", op::ALL_TO_ALL),
    ("ragged_all_to_all", op::ALL_TO_ALL),
    ("ppermute", PERMUTE),
];

/// XLA's `PrimitiveType`s that have whole bytes, with the nearest of our types. All 8-bit floats have one of two names.
const TYPES: [(i32, &str); 19] = [
    (1, "bool"),
    (2, "int8"),
    (3, "int16"),
    (4, "int32"),
    (5, "int64"),
    (6, "uint8"),
    (7, "int16"),
    (8, "uint32"),
    (9, "uint64"),
    (10, "float16"),
    (11, "float32"),
    (12, "float64"),
    (15, "complex64"),
    (16, "bfloat16"),
    (19, "float8e5m2"),
    (20, "float8e4m3"),
    (24, "float8e5m2"),
    (25, "float8e4m3"),
    (28, "float8e4m3"),
];

#[derive(Message)]
struct Hlo {
    #[prost(message, optional, tag = "1")]
    module: Option<Module>,
}

#[derive(Message)]
struct Module {
    /// Each comes before its callers.
    #[prost(bytes = "bytes", repeated, tag = "3")]
    computations: Vec<Bytes>,
    #[prost(message, optional, tag = "15")]
    device_assignment: Option<DeviceAssignment>,
}

#[derive(Message)]
struct Computation {
    #[prost(bytes = "bytes", repeated, tag = "2")]
    instructions: Vec<Bytes>,
    #[prost(int64, tag = "5")]
    id: i64,
}

#[derive(Message)]
struct Instruction {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    opcode: String,
    #[prost(bytes = "bytes", tag = "3")]
    shape: Bytes,
    /// A collective-permute has these if it sends only slices of its operand.
    #[prost(uint64, repeated, tag = "20")]
    dynamic_slice_sizes: Vec<u64>,
    #[prost(int64, tag = "26")]
    channel_id: i64,
    /// Newer versions put the computation's id into the upper half of these two, and not always into both.
    #[prost(uint32, tag = "35")]
    id: u32,
    #[prost(uint32, repeated, tag = "36")]
    operand_ids: Vec<u32>,
    #[prost(int64, repeated, tag = "38")]
    called_computation_ids: Vec<i64>,
    #[prost(message, repeated, tag = "49")]
    replica_groups: Vec<IdList>,
    #[prost(message, repeated, tag = "52")]
    source_target_pairs: Vec<SourceTarget>,
    #[prost(bool, tag = "71")]
    use_global_device_ids: bool,
    #[prost(message, optional, tag = "87")]
    device_list: Option<DeviceList>,
    #[prost(message, optional, tag = "92")]
    iota_groups: Option<IotaGroups>,
    #[prost(message, optional, tag = "93")]
    mesh_groups: Option<MeshGroups>,
}

#[derive(Message)]
struct DeviceList {
    #[prost(message, repeated, tag = "1")]
    replica_groups: Vec<IdList>,
    #[prost(message, optional, tag = "2")]
    iota_groups: Option<IotaGroups>,
}

#[derive(Message)]
struct SourceTarget {
    #[prost(uint32, tag = "1")]
    source: u32,
    #[prost(uint32, tag = "2")]
    target: u32,
}

#[derive(Message)]
struct Shape {
    #[prost(int32, tag = "2")]
    element_type: i32,
    #[prost(uint64, repeated, tag = "3")]
    dimensions: Vec<u64>,
}

pub struct Collective {
    pub op: Op,
    /// Of all its operands on one device.
    pub input_bytes: Option<u64>,
    /// None if its operands differ.
    pub datatype: Option<&'static str>,
    /// The collectives of a program that have the same groups share this.
    pub grouping: Arc<Grouping>,
}

#[derive(Default)]
pub struct Program {
    /// By the name of the instruction, and of any that only wraps it.
    pub collectives: FxHashMap<String, Arc<Collective>>,
    assignment: Option<Arc<DeviceAssignment>>,
    groupings: FxHashSet<Arc<Grouping>>,
    /// For each computation that has exactly one collective.
    only_collectives: FxHashMap<i64, Arc<Collective>>,
}

/// The collective in an opcode, or in an instruction's name such as `all-reduce-start.3`.
pub fn op_in(name: &str) -> Option<Op> {
    let stem = name.split('.').next()?.trim_end_matches("-start").trim_end_matches("_invariant");
    COLLECTIVES.iter().find(|&&(known, _)| known == stem).map(|&(_, op)| op)
}

impl Program {
    /// None if it is damaged.
    pub fn decode(hlo: Bytes) -> Option<Program> {
        let module = Hlo::decode(hlo).ok()?.module?;
        let mut program = Program { assignment: module.device_assignment.map(Arc::new), ..Program::default() };
        for computation in module.computations {
            program.add_computation(Computation::decode(computation).ok()?)?;
        }
        Some(program)
    }

    fn add_computation(&mut self, computation: Computation) -> Option<()> {
        let mut shapes = FxHashMap::default();
        let mut found = Vec::new();
        for bytes in computation.instructions {
            let mut instruction = Instruction::decode(bytes).ok()?;
            shapes.insert(instruction.id, instruction.shape.clone());
            let collective = match op_in(&instruction.opcode) {
                Some(op) => Some(self.collective(op, &mut instruction, &shapes)),
                None => self.wrapped_by(&instruction),
            };
            if let Some(collective) = collective {
                self.collectives.insert(instruction.name, collective.clone());
                found.push(collective);
            }
        }
        if let [only] = &found[..] {
            self.only_collectives.insert(computation.id, only.clone());
        }
        Some(())
    }

    /// XLA makes some collectives asynchronous, or slices their operands, by putting each into a computation of its own.
    fn wrapped_by(&self, instruction: &Instruction) -> Option<Arc<Collective>> {
        let is_wrapper = matches!(&*instruction.opcode, "async-start" | "fusion");
        self.only_collectives.get(instruction.called_computation_ids.first().filter(|_| is_wrapper)?).cloned()
    }

    fn collective(&mut self, op: Op, instruction: &mut Instruction, shapes: &FxHashMap<u32, Bytes>) -> Arc<Collective> {
        let sends_operands = instruction.opcode != RAGGED_ALL_TO_ALL && instruction.dynamic_slice_sizes.is_empty();
        let operands = instruction.operand_ids.iter().map(|id| Operand::of(shapes.get(id)?));
        let operands: Vec<Operand> = operands.collect::<Option<_>>().filter(|_| sends_operands).unwrap_or_default();
        let bytes = operands.iter().try_fold(0, |sum: u64, operand| sum.checked_add(operand.bytes));
        let datatype = operands.first().map(|first| first.datatype);
        let grouping = Arc::new(Grouping {
            meaning: instruction.id_meaning(op),
            ids: instruction.take_ids(op),
            assignment: self.assignment.clone(),
        });
        let grouping = self.groupings.get(&grouping).cloned().unwrap_or(grouping);
        self.groupings.insert(grouping.clone());
        Arc::new(Collective {
            op,
            input_bytes: bytes.filter(|_| !operands.is_empty()),
            datatype: datatype.filter(|&first| operands.iter().all(|operand| operand.datatype == first)),
            grouping,
        })
    }
}

impl Instruction {
    fn id_meaning(&self, op: Op) -> IdMeaning {
        if self.use_global_device_ids {
            IdMeaning::Flattened
        } else if self.channel_id <= 0 {
            IdMeaning::Replica
        } else if matches!(op, op::ALL_REDUCE | op::ALL_GATHER | op::REDUCE_SCATTER) {
            IdMeaning::ReplicaWithAllPartitions
        } else {
            IdMeaning::Partition
        }
    }

    /// Each version of XLA has its own field for the groups.
    fn take_ids(&mut self, op: Op) -> IdLists {
        if op == PERMUTE {
            let pairs = self.source_target_pairs.iter().map(|pair| IdList { ids: vec![pair.source, pair.target] });
            return IdLists::Pairs(pairs.collect());
        }
        let mut list = self.device_list.take().unwrap_or_default();
        if let Some(mesh) = self.mesh_groups.take() {
            IdLists::Mesh(mesh)
        } else if let Some(iota) = self.iota_groups.take().or(list.iota_groups) {
            IdLists::Iota(iota)
        } else {
            if list.replica_groups.is_empty() {
                list.replica_groups.append(&mut self.replica_groups);
            }
            IdLists::Listed(list.replica_groups)
        }
    }
}

struct Operand {
    bytes: u64,
    datatype: &'static str,
}

impl Operand {
    fn of(shape: &Bytes) -> Option<Operand> {
        let shape = Shape::decode(shape.clone()).ok()?;
        let datatype = datatype::named(TYPES.iter().find(|&&(number, _)| number == shape.element_type)?.1)?;
        let bytes = shape.dimensions.iter().try_fold(datatype.bytes, |product, &length| product.checked_mul(length))?;
        Some(Operand { bytes, datatype: datatype.name })
    }
}
