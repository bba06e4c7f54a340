//! HLO's ways to say which devices run a collective together.

use prost::Message;
use std::sync::Arc;

/// No job has more devices, so larger groups are damage.
const MOST_DEVICES: usize = 1 << 18;

#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct IdList {
    #[prost(uint32, repeated, tag = "1")]
    pub ids: Vec<u32>,
}

/// Such as `[2,4]<=[4,2]T(1,0)`: the numbers from 0 on as an array, which is transposed and cut into groups.
#[derive(PartialEq, Eq, Hash, Message)]
pub struct IotaGroups {
    #[prost(uint32, tag = "2")]
    group_size: u32,
    #[prost(uint32, repeated, tag = "3")]
    dimensions: Vec<u32>,
    #[prost(uint32, repeated, tag = "4")]
    permutation: Vec<u32>,
}

/// The devices of a group differ only along some axes of a mesh.
#[derive(PartialEq, Eq, Hash, Message)]
pub struct MeshGroups {
    #[prost(message, optional, tag = "1")]
    mesh: Option<Mesh>,
    #[prost(message, repeated, tag = "2")]
    axes: Vec<AxisReference>,
}

#[derive(PartialEq, Eq, Hash, Message)]
struct Mesh {
    #[prost(message, repeated, tag = "1")]
    axes: Vec<MeshAxis>,
    #[prost(uint32, repeated, tag = "2")]
    ids: Vec<u32>,
    #[prost(message, optional, tag = "3")]
    transform: Option<Transform>,
}

#[derive(PartialEq, Eq, Hash, Message)]
struct MeshAxis {
    #[prost(uint32, tag = "2")]
    size: u32,
}

#[derive(PartialEq, Eq, Hash, Message)]
struct Transform {
    #[prost(uint32, repeated, tag = "1")]
    dimensions: Vec<u32>,
    #[prost(uint32, repeated, tag = "2")]
    permutation: Vec<u32>,
}

#[derive(PartialEq, Eq, Hash, Message)]
struct AxisReference {
    #[prost(uint32, tag = "1")]
    index: u32,
    #[prost(message, optional, tag = "2")]
    part: Option<SubAxis>,
}

/// The middle one of three axes that an axis is split into.
#[derive(PartialEq, Eq, Hash, Message)]
struct SubAxis {
    #[prost(uint32, tag = "1")]
    size_before: u32,
    #[prost(uint32, tag = "2")]
    size: u32,
}

#[derive(PartialEq, Eq, Hash, Message)]
pub struct DeviceAssignment {
    /// For each partition, the device of each replica.
    #[prost(message, repeated, tag = "3")]
    partitions: Vec<IdList>,
}

#[derive(PartialEq, Eq, Hash)]
pub enum IdLists {
    /// Without any list, all ids are one group.
    Listed(Vec<IdList>),
    Iota(IotaGroups),
    Mesh(MeshGroups),
    /// Each is a source and its target.
    Pairs(Vec<IdList>),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum IdMeaning {
    /// Each partition has its own groups.
    Replica,
    /// Each replica has its own groups.
    Partition,
    ReplicaWithAllPartitions,
    /// The replica times the number of partitions, plus the partition.
    Flattened,
}

#[derive(PartialEq, Eq, Hash)]
pub struct Grouping {
    pub meaning: IdMeaning,
    pub ids: IdLists,
    pub assignment: Option<Arc<DeviceAssignment>>,
}

impl Grouping {
    /// The groups of devices, by JAX's ids for those. None if the HLO doesn't say, or makes no sense.
    pub fn devices(&self) -> Option<Vec<Vec<u32>>> {
        let groups = match &self.ids {
            IdLists::Listed(lists) if lists.is_empty() => {
                vec![(0..self.assignment.as_ref()?.id_count(self.meaning)? as u32).collect()]
            }
            IdLists::Listed(lists) | IdLists::Pairs(lists) => lists.iter().map(|list| list.ids.clone()).collect(),
            IdLists::Iota(iota) => cut(&transposed(&iota.dimensions, &iota.permutation)?, iota.group_size)?,
            IdLists::Mesh(mesh) => mesh.groups()?,
        };
        let Some(assignment) = &self.assignment else { return Some(groups) };
        if groups.iter().map(Vec::len).sum::<usize>() > 2 * assignment.id_count(self.meaning)? {
            return None;
        }
        let mut devices = Vec::new();
        for ids in &groups {
            devices.extend(assignment.groups(ids, self.meaning)?);
        }
        Some(devices)
    }

    /// All devices of the program, in ascending order.
    pub fn all_devices(&self) -> Option<Vec<u32>> {
        let partitions = &self.assignment.as_ref()?.partitions;
        let mut devices = Vec::from_iter(partitions.iter().flat_map(|partition| partition.ids.iter().copied()));
        devices.sort_unstable();
        Some(devices)
    }
}

impl DeviceAssignment {
    fn replicas(&self) -> usize {
        self.partitions.first().map_or(0, |partition| partition.ids.len())
    }

    fn id_count(&self, meaning: IdMeaning) -> Option<usize> {
        let all = self.replicas() * self.partitions.len();
        (1..=MOST_DEVICES).contains(&all).then_some(match meaning {
            IdMeaning::Replica | IdMeaning::ReplicaWithAllPartitions => self.replicas(),
            IdMeaning::Partition => self.partitions.len(),
            IdMeaning::Flattened => all,
        })
    }

    fn device(&self, replica: usize, partition: usize) -> Option<u32> {
        self.partitions.get(partition)?.ids.get(replica).copied()
    }

    /// The groups of devices that one list of ids stands for.
    fn groups(&self, ids: &[u32], meaning: IdMeaning) -> Option<Vec<Vec<u32>>> {
        let ids = || ids.iter().map(|&id| id as usize);
        let partitions = self.partitions.len();
        let in_partition = |partition| ids().map(move |replica| self.device(replica, partition));
        let in_replica = |replica| ids().map(move |partition| self.device(replica, partition));
        match meaning {
            IdMeaning::Replica => (0..partitions).map(|partition| in_partition(partition).collect()).collect(),
            IdMeaning::Partition => (0..self.replicas()).map(|replica| in_replica(replica).collect()).collect(),
            IdMeaning::ReplicaWithAllPartitions => {
                Some(vec![(0..partitions).flat_map(in_partition).collect::<Option<_>>()?])
            }
            IdMeaning::Flattened => {
                Some(vec![ids().map(|id| self.device(id / partitions, id % partitions)).collect::<Option<_>>()?])
            }
        }
    }
}

impl MeshGroups {
    fn groups(&self) -> Option<Vec<Vec<u32>>> {
        let mesh = self.mesh.as_ref()?;
        let sizes = Vec::from_iter(mesh.axes.iter().map(|axis| axis.size));
        let count = element_count(&sizes)?;
        let ids = match &mesh.transform {
            Some(transform) => transposed(&transform.dimensions, &transform.permutation)?,
            None if mesh.ids.is_empty() => (0..count as u32).collect(),
            None => mesh.ids.clone(),
        };
        // For each place in the mesh, the first place of its group.
        let mut firsts = Vec::from_iter(0..count);
        for axis in &self.axes {
            let (&whole, inner) = sizes.get(axis.index as usize..)?.split_first()?;
            let SubAxis { size_before, size } = *axis.part.as_ref().unwrap_or(&SubAxis { size_before: 1, size: whole });
            let stride = element_count(inner)? * whole.checked_div(size_before)?.checked_div(size)? as usize;
            for first in &mut firsts {
                *first -= first.checked_div(stride)? % size as usize * stride;
            }
        }
        let mut groups = vec![Vec::new(); count];
        for (place, first) in firsts.into_iter().enumerate() {
            groups[first].push(*ids.get(place)?);
        }
        groups.retain(|group| !group.is_empty());
        Some(groups)
    }
}

fn element_count(dimensions: &[u32]) -> Option<usize> {
    let count = dimensions.iter().try_fold(1, |product: usize, &length| product.checked_mul(length as usize))?;
    (1..=MOST_DEVICES).contains(&count).then_some(count)
}

/// The numbers from 0 on, as an array of these dimensions, read with its axes in another order.
fn transposed(dimensions: &[u32], permutation: &[u32]) -> Option<Vec<u32>> {
    let count = element_count(dimensions)?;
    if permutation.is_empty() {
        return Some((0..count as u32).collect());
    }
    let mut numbers = vec![0];
    for &axis in permutation {
        let (&length, inner) = dimensions.get(axis as usize..)?.split_first()?;
        let stride = element_count(inner)? as u32;
        if numbers.len() * length as usize > count {
            return None;
        }
        numbers = numbers.iter().flat_map(|first| (0..length).map(move |index| first + index * stride)).collect();
    }
    (numbers.len() == count).then_some(numbers)
}

fn cut(ids: &[u32], group_size: u32) -> Option<Vec<Vec<u32>>> {
    (group_size > 0).then(|| ids.chunks(group_size as usize).map(<[u32]>::to_vec).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lists(lists: &[&[u32]]) -> Vec<IdList> {
        lists.iter().map(|ids| IdList { ids: ids.to_vec() }).collect()
    }

    fn unassigned(ids: IdLists) -> Option<Vec<Vec<u32>>> {
        Grouping { meaning: IdMeaning::Flattened, ids, assignment: None }.devices()
    }

    #[test]
    fn an_iota_is_transposed_and_cut() {
        let iota = |permutation| IdLists::Iota(IotaGroups { group_size: 2, dimensions: vec![2, 3], permutation });
        assert_eq!(unassigned(iota(vec![1, 0])).unwrap(), [[0, 3], [1, 4], [2, 5]]);
        assert_eq!(unassigned(iota(vec![0, 1])).unwrap(), [[0, 1], [2, 3], [4, 5]]);
        assert_eq!(unassigned(iota(vec![1, 1])), None);
    }

    #[test]
    fn a_group_lies_along_axes_of_a_mesh_or_parts_of_them() {
        let along = |index, part| {
            let mesh = Mesh { axes: vec![MeshAxis { size: 2 }, MeshAxis { size: 4 }], ..Mesh::default() };
            unassigned(IdLists::Mesh(MeshGroups { mesh: Some(mesh), axes: vec![AxisReference { index, part }] }))
        };
        assert_eq!(along(0, None).unwrap(), [[0, 4], [1, 5], [2, 6], [3, 7]]);
        assert_eq!(along(1, Some(SubAxis { size_before: 1, size: 2 })).unwrap(), [[0, 2], [1, 3], [4, 6], [5, 7]]);
        assert_eq!(along(2, None), None);
    }

    #[test]
    fn ids_become_devices_by_their_meaning() {
        let devices = |meaning, ids: &[&[u32]]| {
            let assignment = DeviceAssignment { partitions: lists(&[&[10, 12], &[11, 13]]) };
            Grouping { meaning, ids: IdLists::Listed(lists(ids)), assignment: Some(assignment.into()) }
                .devices()
                .unwrap()
        };
        assert_eq!(devices(IdMeaning::Replica, &[]), [[10, 12], [11, 13]]);
        assert_eq!(devices(IdMeaning::Partition, &[&[0, 1]]), [[10, 11], [12, 13]]);
        assert_eq!(devices(IdMeaning::ReplicaWithAllPartitions, &[&[0], &[1]]), [[10, 11], [12, 13]]);
        assert_eq!(devices(IdMeaning::Flattened, &[&[0, 3], &[1, 2]]), [[10, 13], [11, 12]]);
    }
}
