//! Finds the circles of a directed graph that no edge leaves, by Tarjan's algorithm and without recursion.

/// `edges` has each node's successors. A circle is a strongly connected component of two nodes or more.
pub fn closed(edges: &[Vec<usize>]) -> Vec<Vec<usize>> {
    let mut search =
        Components { edges, visits: vec![None; edges.len()], open: Vec::new(), closed: Vec::new(), count: 0 };
    for node in 0..edges.len() {
        if search.visits[node].is_none() {
            search.explore(node);
        }
    }
    search.closed
}

#[derive(Clone, Copy)]
struct Visit {
    order: usize,
    /// The lowest order of an open node that it is known to reach.
    lowest: usize,
    /// The first node of its component, once that is complete.
    component: Option<usize>,
}

/// A node on the path of the search.
struct Frame {
    node: usize,
    next_edge: usize,
}

struct Components<'a> {
    edges: &'a [Vec<usize>],
    visits: Vec<Option<Visit>>,
    /// The visited nodes whose components are not complete.
    open: Vec<usize>,
    closed: Vec<Vec<usize>>,
    count: usize,
}

impl Components<'_> {
    fn visit(&mut self, node: usize) -> &mut Visit {
        self.visits[node].as_mut().expect("the node was entered")
    }

    fn enter(&mut self, node: usize) -> Frame {
        self.visits[node] = Some(Visit { order: self.count, lowest: self.count, component: None });
        self.count += 1;
        self.open.push(node);
        Frame { node, next_edge: 0 }
    }

    fn explore(&mut self, start: usize) {
        let mut path = vec![self.enter(start)];
        while let Some(frame) = path.last_mut() {
            let node = frame.node;
            let Some(&next) = self.edges[node].get(frame.next_edge) else {
                path.pop();
                self.leave(node);
                continue;
            };
            // An edge to a new node is looked at again when the search returns from there.
            let Some(reached) = self.visits[next] else {
                path.push(self.enter(next));
                continue;
            };
            frame.next_edge += 1;
            if reached.component.is_none() {
                let own = self.visit(node);
                own.lowest = own.lowest.min(reached.lowest);
            }
        }
    }

    fn leave(&mut self, node: usize) {
        let own = *self.visit(node);
        if own.lowest < own.order {
            return;
        }
        let first = self.open.iter().rposition(|&open| open == node).expect("the node is open");
        let members = self.open.split_off(first);
        for &member in &members {
            self.visit(member).component = Some(node);
        }
        let mut successors = members.iter().flat_map(|&member| &self.edges[member]);
        if members.len() > 1
            && successors.all(|&next| self.visits[next].is_some_and(|visit| visit.component == Some(node)))
        {
            self.closed.push(members);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::closed;

    #[test]
    fn a_circle_that_leads_to_another_is_not_closed() {
        let edges = [vec![1], vec![0, 2], vec![3], vec![4], vec![2], vec![2], vec![]];
        assert_eq!(closed(&edges), [[2, 3, 4]]);
    }

    #[test]
    fn a_long_circle_takes_no_stack() {
        let edges = Vec::from_iter((1..=200_000).map(|next| vec![next % 200_000]));
        assert_eq!(closed(&edges)[0].len(), 200_000);
    }
}
