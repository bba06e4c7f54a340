//! What the runtime learns by polling events that it has put on the job's streams.

use crate::HostNanos;
use serde::{Deserialize, Serialize};

/// The `kind` of the [`Batch::Extra`](crate::Batch::Extra) that holds [`Edges`].
pub const BATCH_KIND: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum EdgeKind {
    Begin,
    End,
    /// The event can no longer be queried, so nothing is known of when its stream reached it.
    Abandoned,
}

/// A stream reached the event before or after a launch, at some time from `not_before` to `not_after`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Edge {
    pub tag: u32,
    pub kind: EdgeKind,
    pub not_before: HostNanos,
    pub not_after: HostNanos,
}

/// Those of one device, in order on each stream.
#[derive(Clone, Debug, PartialEq)]
pub struct Edges {
    pub device: u32,
    pub edges: Vec<Edge>,
}

/// An edge as its difference from the one before it, which takes few bytes.
#[derive(Serialize, Deserialize)]
struct StoredEdge {
    tag_change: i32,
    kind: EdgeKind,
    not_before_change: i64,
    width: u64,
}

#[derive(Serialize, Deserialize)]
struct StoredEdges {
    device: u32,
    edges: Vec<StoredEdge>,
}

impl Edges {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut tag = 0;
        let mut time = 0;
        let mut edges = Vec::with_capacity(self.edges.len());
        for edge in &self.edges {
            edges.push(StoredEdge {
                tag_change: edge.tag.wrapping_sub(tag) as i32,
                kind: edge.kind,
                not_before_change: edge.not_before.0.wrapping_sub(time),
                width: edge.not_after.0.saturating_sub(edge.not_before.0).max(0) as u64,
            });
            tag = edge.tag;
            time = edge.not_before.0;
        }
        postcard::to_extend(&StoredEdges { device: self.device, edges }, Vec::new()).expect("a Vec has room")
    }

    pub fn decode(bytes: &[u8]) -> postcard::Result<Edges> {
        let stored: StoredEdges = postcard::from_bytes(bytes)?;
        let mut tag = 0u32;
        let mut time = 0i64;
        let mut edges = Vec::with_capacity(stored.edges.len());
        for edge in stored.edges {
            tag = tag.wrapping_add_signed(edge.tag_change);
            time = time.wrapping_add(edge.not_before_change);
            let not_after = HostNanos(time.saturating_add_unsigned(edge.width));
            edges.push(Edge { tag, kind: edge.kind, not_before: HostNanos(time), not_after });
        }
        Ok(Edges { device: stored.device, edges })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn edges_read_back_as_written_in_any_order_of_tags_and_times() {
        let edge = |tag, kind, from, to| Edge { tag, kind, not_before: HostNanos(from), not_after: HostNanos(to) };
        let edges = vec![
            edge(u32::MAX >> 1, EdgeKind::Begin, 1 << 50, (1 << 50) + 999),
            edge(0, EdgeKind::End, 7, 7),
            edge(5, EdgeKind::Abandoned, 3, 1 << 40),
        ];
        let written = Edges { device: 3, edges };
        assert_eq!(Edges::decode(&written.encode()), Ok(written));
    }
}
