//! Each kernel's time, under the operators that launched it. Without kernels, the operators' own time.

use super::collectives::Host;
use super::parse::{Class, Event, Timed};
use crate::import::words;
use crate::model::activity::{Launcher, Launches, Pass};
use crate::model::job::Job;
use crate::model::work::{self, Family};
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use std::collections::BTreeMap;

const BACKWARD_PREFIX: &str = "autograd::engine::evaluate_function";
/// That of the span which the Python hooks put in an attention of Transformer Engine's.
const ANNOTATION_PREFIX: &str = "cclscope: attention ";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Inputs<'a> {
    #[serde(rename = "Input Dims", alias = "Input dims", borrow)]
    dims: Option<&'a RawValue>,
    #[serde(rename = "Input type", borrow)]
    types: Option<&'a RawValue>,
    #[serde(rename = "Concrete Inputs", borrow)]
    values: Option<&'a RawValue>,
    #[serde(rename = "Sequence number")]
    sequence: Option<i64>,
}

struct Node<'a> {
    span: &'a Timed<'a>,
    outer: Option<usize>,
    /// The outermost operator whose work is known, among it and those around it.
    known: Option<(usize, Family)>,
    is_backward: bool,
    annotation: Option<&'a str>,
}

#[derive(Default)]
struct Tree<'a> {
    nodes: Vec<Node<'a>>,
    /// Each thread's, in order of their start.
    threads: FxHashMap<&'a str, Vec<usize>>,
    /// Transformer Engine's forward functions, by their sequence number.
    forwards: FxHashMap<i64, usize>,
}

/// A call with its inputs as they are written, and the forward call that has them if it is a backward one.
#[derive(PartialEq, Eq, Hash)]
struct Key<'a> {
    name: &'a str,
    inputs: [&'a str; 3],
    pass: Pass,
    gradient: &'a str,
    annotation: Option<&'a str>,
}

fn inputs<'a>(event: &Event<'a>) -> [&'a str; 3] {
    let Inputs { dims, types, values, .. } = event.some();
    [dims, types, values].map(|raw| raw.map_or("", RawValue::get))
}

fn shapes(text: &str) -> Vec<Vec<u64>> {
    let all: Vec<Value> = serde_json::from_str(text).unwrap_or_default();
    all.into_iter().map(|shape| serde_json::from_value(shape).unwrap_or_default()).collect()
}

impl Key<'_> {
    fn launcher(&self) -> Launcher {
        let [types, values]: [Vec<String>; 2] =
            [1, 2].map(|index| serde_json::from_str(self.inputs[index]).unwrap_or_default());
        let value = |text: &String| {
            ["False", "True"].iter().position(|word| word == text).map(|truth| truth as i64).or(text.parse().ok())
        };
        Launcher {
            name: self.name.to_owned(),
            dims: shapes(self.inputs[0]),
            types,
            values: values.iter().map(value).collect(),
            pass: self.pass,
            gradient: shapes(self.gradient).into_iter().next().unwrap_or_default(),
            annotation: self.annotation.map(str::to_owned),
        }
    }
}

impl<'a> Tree<'a> {
    fn new(spans: &'a [Timed<'a>]) -> Tree<'a> {
        let (mut tree, mut families) = (Tree::default(), FxHashMap::default());
        for span in spans.iter().filter(|span| matches!(span.class, Class::Operator | Class::Other)) {
            let (name, thread, index) = (span.event.name(), span.event.thread(), tree.nodes.len());
            if span.class == Class::Other {
                if let Some((words, outer)) = name
                    .strip_prefix(ANNOTATION_PREFIX)
                    .and_then(|words| Some((words, tree.at(thread, span.interval.0)?)))
                {
                    tree.nodes[outer].annotation = Some(words);
                }
                continue;
            }
            let (outer, family) =
                (tree.at(thread, span.interval.0), *families.entry(name).or_insert_with(|| work::family(name)));
            let around = outer.map(|outer| &tree.nodes[outer]);
            let known = around.and_then(|around| around.known).or(family.map(|family| (index, family)));
            let is_backward = around.is_some_and(|around| around.is_backward)
                || name.starts_with(BACKWARD_PREFIX)
                || name.ends_with("_backward")
                || name.ends_with("Backward");
            if family.is_some_and(Family::is_transformer_engines) && !name.ends_with("Backward") {
                tree.forwards.extend(span.event.some::<Inputs>().sequence.map(|number| (number, index)));
            }
            tree.nodes.push(Node { span, outer, known, is_backward, annotation: None });
            tree.threads.entry(thread).or_default().push(index);
        }
        tree
    }

    /// The innermost operator of a thread at a time.
    fn at(&self, thread: &str, time: i64) -> Option<usize> {
        let own = self.threads.get(thread)?;
        let is_begun = |&index: &usize| self.nodes[index].span.interval.0 <= time;
        let latest =
            own.last().filter(|last| is_begun(last)).or_else(|| own.get(own.partition_point(is_begun).checked_sub(1)?));
        std::iter::successors(latest.copied(), |&index| self.nodes[index].outer)
            .find(|&index| time < self.nodes[index].span.interval.1)
    }

    fn key(&self, index: usize) -> Key<'a> {
        let Node { span, is_backward, annotation, .. } = self.nodes[index];
        let pass = if is_backward { Pass::Backward } else { Pass::Forward };
        Key { name: span.event.name(), inputs: inputs(span.event), pass, gradient: "", annotation }
    }

    /// Joins a function of Transformer Engine's and its backward pass, of which each has shapes that the other lacks.
    fn pairs(&self) -> FxHashMap<usize, usize> {
        let forward = |node: &Node| {
            let name = node.span.event.name().strip_suffix("Backward").filter(|_| node.known.is_some())?;
            let index = *self.forwards.get(&node.span.event.some::<Inputs>().sequence?)?;
            (self.nodes[index].span.event.name() == name).then_some(index)
        };
        let pairs = self.nodes.iter().enumerate().filter_map(|(index, node)| Some((index, forward(node)?)));
        pairs.flat_map(|(backward, forward)| [(backward, forward), (forward, backward)]).collect()
    }
}

type Kernels<'a> = Vec<(i64, &'a str)>;

fn add<'a>(all: &mut FxHashMap<Key<'a>, Launches>, key: Key<'a>, kernels: &[(i64, &str)]) {
    let launches = all.entry(key).or_default();
    launches.nanos.push(kernels.iter().fold(0, |sum, kernel| kernel.0.saturating_add(sum)));
    for &(_, name) in kernels {
        if !name.is_empty() && !launches.kernels.contains(name) {
            launches.kernels.insert(name.into());
        }
    }
}

pub fn gather<'a>(spans: &'a [Timed<'a>], host: &Host, job: &mut Job) {
    let (tree, mut is_compute) = (Tree::new(spans), FxHashMap::default());
    let (mut launched, mut known): (BTreeMap<usize, Kernels>, BTreeMap<usize, Kernels>) = Default::default();
    for Timed { event, interval, .. } in spans.iter().filter(|span| matches!(span.class, Class::Kernel | Class::Memory))
    {
        let Some(index) = host.launch(&event.ids()).and_then(|(thread, (start, _))| tree.at(thread, start)) else {
            continue;
        };
        let kernel = (interval.1 - interval.0, event.name());
        if *is_compute.entry(kernel.1).or_insert_with(|| !words::is_communication(kernel.1) && !event.is_own_kernel()) {
            launched.entry(index).or_default().push(kernel);
            // A fused layer also normalises and casts.
            let counts = |&(_, family): &(usize, Family)| family != Family::Linear || words::is_gemm(kernel.1);
            tree.nodes[index]
                .known
                .filter(counts)
                .into_iter()
                .for_each(|(outer, _)| known.entry(outer).or_default().push(kernel));
        }
    }
    if !spans.iter().any(|span| span.class == Class::Kernel) {
        let outermost =
            tree.nodes.iter().enumerate().filter(|(index, node)| node.known.is_some_and(|known| known.0 == *index));
        known.extend(outermost.map(|(index, node)| (index, vec![(node.span.interval.1 - node.span.interval.0, "")])));
    }

    let (mut launchers, mut operators, pairs) = (FxHashMap::default(), FxHashMap::default(), tree.pairs());
    launched.iter().for_each(|(&index, kernels)| add(&mut launchers, tree.key(index), kernels));
    for (index, kernels) in known {
        let (own, partner) = (tree.key(index), pairs.get(&index).map(|&other| tree.key(other)));
        let key = match partner {
            Some(forward) if own.name.ends_with("Backward") => {
                Key { name: own.name, pass: Pass::Backward, gradient: own.inputs[0], ..forward }
            }
            Some(backward) => Key { gradient: backward.inputs[0], ..own },
            None => own,
        };
        let is_linear_backward =
            key.name.ends_with("LinearBackward") && kernels.iter().all(|kernel| !kernel.1.is_empty());
        match kernels[..] {
            [input, weight] if is_linear_backward => {
                add(&mut operators, Key { pass: Pass::InputGradient, ..key }, &[input]);
                add(&mut operators, Key { pass: Pass::WeightGradient, ..key }, &[weight]);
            }
            [_] if is_linear_backward => add(&mut operators, Key { pass: Pass::OneGradient, ..key }, &kernels),
            _ => add(&mut operators, key, &kernels),
        }
    }
    for (all, own) in [(&mut job.launchers, launchers), (&mut job.operators, operators)] {
        own.into_iter().for_each(|(key, launches)| all.entry(key.launcher()).or_default().absorb(launches));
    }
}
