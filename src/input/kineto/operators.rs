//! Each kernel's time, under the operators that launched it. Without kernels, the operators' own time.

use super::event::{Class, TraceSpan};
use super::host::HostSide;
use crate::input::json::Raw;
use crate::input::{kernels, words};
use crate::model::work::{self, Family};
use crate::model::{Interval, Launcher, Launches, LocalTime, Nanos, Operators, Pass};
use rustc_hash::FxHashMap;
use serde_json::Value;
use std::collections::BTreeMap;

const BACKWARD_PREFIX: &str = "autograd::engine::evaluate_function";
/// Our Python hooks put a span with this prefix in each attention of Transformer Engine.
const ANNOTATION_PREFIX: &str = "cclscope: attention ";

/// An operator's place in the [`OperatorTree`].
type NodeIndex = usize;

/// One call of an operator.
struct OperatorNode<'a> {
    span: &'a TraceSpan<'a>,
    /// The span's. Searches are faster with a copy here.
    interval: Interval<LocalTime>,
    outer: Option<NodeIndex>,
    /// The outermost operator whose work is known, among this operator and those around it.
    known: Option<KnownWork>,
    is_backward: bool,
    annotation: Option<&'a str>,
}

#[derive(Clone, Copy)]
struct KnownWork {
    node: NodeIndex,
    family: Family,
}

#[derive(Default)]
struct OperatorTree<'a> {
    nodes: Vec<OperatorNode<'a>>,
    /// Each thread's are in order of their start.
    by_thread: FxHashMap<&'a str, Vec<NodeIndex>>,
    /// Transformer Engine's forward functions, by their sequence number.
    forwards: FxHashMap<u64, NodeIndex>,
}

fn sequence_number(operator: &TraceSpan) -> Option<u64> {
    operator.arguments.member("Sequence number")?.whole()
}

impl<'a> OperatorTree<'a> {
    fn new(spans: &[&'a TraceSpan<'a>]) -> OperatorTree<'a> {
        let mut tree = OperatorTree::default();
        let mut families = FxHashMap::default();
        for &span in spans {
            match span.class {
                Class::Operator => {
                    let family = *families.entry(&*span.name).or_insert_with(|| work::family(&span.name));
                    tree.add_operator(span, family);
                }
                Class::Other => tree.add_annotation(span),
                _ => {}
            }
        }
        tree
    }

    fn add_operator(&mut self, span: &'a TraceSpan<'a>, family: Option<Family>) {
        let index = self.nodes.len();
        let outer = self.innermost_at(span.thread, span.interval.start);
        let outer_node = outer.map(|outer| &self.nodes[outer]);
        let known = outer_node.and_then(|outer| outer.known).or(family.map(|family| KnownWork { node: index, family }));
        let is_backward = outer_node.is_some_and(|outer| outer.is_backward)
            || span.name.starts_with(BACKWARD_PREFIX)
            || span.name.ends_with("_backward")
            || span.name.ends_with("Backward");
        if family.is_some_and(Family::is_transformer_engines)
            && !span.name.ends_with("Backward")
            && let Some(number) = sequence_number(span)
        {
            self.forwards.insert(number, index);
        }
        self.nodes.push(OperatorNode { span, interval: span.interval, outer, known, is_backward, annotation: None });
        self.by_thread.entry(span.thread).or_default().push(index);
    }

    fn add_annotation(&mut self, span: &'a TraceSpan<'a>) {
        if let Some(words) = span.name.strip_prefix(ANNOTATION_PREFIX)
            && let Some(outer) = self.innermost_at(span.thread, span.interval.start)
        {
            self.nodes[outer].annotation = Some(words);
        }
    }

    fn innermost_at(&self, thread: &str, time: LocalTime) -> Option<NodeIndex> {
        let mut index = self.last_begun(self.by_thread.get(thread)?, time)?;
        while self.nodes[index].interval.end <= time {
            index = self.nodes[index].outer?;
        }
        Some(index)
    }

    fn last_begun(&self, of_thread: &[NodeIndex], time: LocalTime) -> Option<NodeIndex> {
        // While the tree is being built, that is always the thread's last operator.
        let last = *of_thread.last()?;
        if self.nodes[last].interval.start <= time {
            return Some(last);
        }
        let begun = of_thread.partition_point(|&index| self.nodes[index].interval.start <= time);
        Some(of_thread[begun.checked_sub(1)?])
    }

    fn signature(&self, index: NodeIndex) -> Signature<'a> {
        let OperatorNode { span, is_backward, annotation, .. } = self.nodes[index];
        let pass = if is_backward { Pass::Backward } else { Pass::Forward };
        let mut signature = Signature { name: &span.name, pass, annotation, ..Signature::default() };
        for (key, value) in span.arguments.members() {
            match key {
                "Input Dims" | "Input dims" => signature.dims = value,
                "Input type" => signature.types = value,
                "Concrete Inputs" => signature.values = value,
                _ => {}
            }
        }
        signature
    }

    /// Links each function of Transformer Engine with its backward pass, both ways. Each has shapes that the other lacks.
    fn partners(&self) -> FxHashMap<NodeIndex, NodeIndex> {
        let mut partners = FxHashMap::default();
        for (backward, node) in self.nodes.iter().enumerate() {
            if let Some(forward) = self.forward_of(node) {
                partners.insert(backward, forward);
                partners.insert(forward, backward);
            }
        }
        partners
    }

    fn forward_of(&self, backward: &OperatorNode) -> Option<NodeIndex> {
        backward.known?;
        let name = backward.span.name.strip_suffix("Backward")?;
        let forward = *self.forwards.get(&sequence_number(backward.span)?)?;
        (self.nodes[forward].span.name == name).then_some(forward)
    }

    /// A backward function takes its inputs from its forward function, and both take the gradient from the backward one.
    fn signature_with_partner(&self, index: NodeIndex, partner: Option<NodeIndex>) -> Signature<'a> {
        let own = self.signature(index);
        let Some(partner) = partner.map(|partner| self.signature(partner)) else { return own };
        if own.name.ends_with("Backward") {
            Signature { name: own.name, pass: Pass::Backward, gradient: own.dims, ..partner }
        } else {
            Signature { gradient: partner.dims, ..own }
        }
    }
}

/// A [`Launcher`] as the trace writes it, so that equal calls are parsed once.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Signature<'a> {
    name: &'a str,
    dims: Raw<'a>,
    types: Raw<'a>,
    values: Raw<'a>,
    pass: Pass,
    gradient: Raw<'a>,
    annotation: Option<&'a str>,
}

impl Signature<'_> {
    fn launcher(&self) -> Launcher {
        Launcher {
            name: self.name.to_owned(),
            dims: shapes(self.dims),
            types: strings(self.types),
            values: strings(self.values).iter().map(|value| number_or_truth(value)).collect(),
            pass: self.pass,
            gradient: shapes(self.gradient).into_iter().next().unwrap_or_default(),
            annotation: self.annotation.map(str::to_owned),
        }
    }
}

/// An input that is no plain tensor has an empty shape.
fn shapes(list: Raw) -> Vec<Vec<u64>> {
    let inputs: Vec<Value> = serde_json::from_str(list.0).unwrap_or_default();
    inputs.into_iter().map(|shape| serde_json::from_value(shape).unwrap_or_default()).collect()
}

fn strings(list: Raw) -> Vec<String> {
    serde_json::from_str(list.0).unwrap_or_default()
}

fn number_or_truth(text: &str) -> Option<i64> {
    match text {
        "False" => Some(0),
        "True" => Some(1),
        _ => text.parse().ok(),
    }
}

#[derive(Clone, Copy)]
struct KernelTime<'a> {
    /// Empty for an operator's own time.
    name: &'a str,
    nanos: Nanos,
}

/// For each call of an operator, the kernels that count for it.
type KernelsByCall<'a> = BTreeMap<NodeIndex, Vec<KernelTime<'a>>>;

#[derive(Default)]
struct Attribution<'a> {
    innermost: KernelsByCall<'a>,
    with_known_work: KernelsByCall<'a>,
}

fn attribute_kernels<'a>(spans: &[&'a TraceSpan<'a>], host: &HostSide, tree: &OperatorTree) -> Attribution<'a> {
    let mut attribution = Attribution::default();
    let mut is_compute = FxHashMap::default();
    for span in spans.iter().filter(|span| span.class.is_kernel_or_copy()) {
        let Some(launch) = host.launch_of(span) else { continue };
        let Some(operator) = tree.innermost_at(launch.thread, launch.interval.start) else { continue };
        let name = &*span.name;
        if !*is_compute.entry(name).or_insert_with(|| kernels::communication(name).is_none() && !span.is_own_kernel()) {
            continue;
        }
        let kernel = KernelTime { name, nanos: span.interval.nanos() };
        attribution.innermost.entry(operator).or_default().push(kernel);
        // A fused linear layer also normalises and casts, which is no part of its known work.
        if let Some(known) = tree.nodes[operator].known
            && (known.family != Family::Linear || words::is_gemm(name))
        {
            attribution.with_known_work.entry(known.node).or_default().push(kernel);
        }
    }
    attribution
}

/// For a trace without kernels.
fn own_times<'a>(tree: &OperatorTree) -> KernelsByCall<'a> {
    let mut times = KernelsByCall::new();
    for (index, node) in tree.nodes.iter().enumerate() {
        if node.known.is_some_and(|known| known.node == index) {
            times.insert(index, vec![KernelTime { name: "", nanos: node.interval.nanos() }]);
        }
    }
    times
}

#[derive(Default)]
struct CallsBySignature<'a>(FxHashMap<Signature<'a>, Launches>);

impl<'a> CallsBySignature<'a> {
    fn add(&mut self, signature: Signature<'a>, kernels: &[KernelTime]) {
        let launches = self.0.entry(signature).or_default();
        launches.nanos.push(kernels.iter().fold(0, |sum, kernel| kernel.nanos.saturating_add(sum)));
        for kernel in kernels {
            if !kernel.name.is_empty() && !launches.kernels.contains(kernel.name) {
                launches.kernels.insert(kernel.name.into());
            }
        }
    }

    /// A linear layer's backward pass has one product for the input's gradient, and then one for the weight's.
    fn add_with_gradients_apart(&mut self, signature: Signature<'a>, kernels: &[KernelTime]) {
        let is_linear_backward =
            signature.name.ends_with("LinearBackward") && kernels.iter().all(|kernel| !kernel.name.is_empty());
        match *kernels {
            [input, weight] if is_linear_backward => {
                self.add(Signature { pass: Pass::InputGradient, ..signature }, &[input]);
                self.add(Signature { pass: Pass::WeightGradient, ..signature }, &[weight]);
            }
            [_] if is_linear_backward => self.add(Signature { pass: Pass::OneGradient, ..signature }, kernels),
            _ => self.add(signature, kernels),
        }
    }

    fn by_launcher(self) -> BTreeMap<Launcher, Launches> {
        let mut all: BTreeMap<Launcher, Launches> = BTreeMap::new();
        for (signature, launches) in self.0 {
            all.entry(signature.launcher()).or_default().absorb(launches);
        }
        all
    }
}

pub fn gather<'a>(spans: &[&'a TraceSpan<'a>], host: &HostSide) -> Operators {
    let tree = OperatorTree::new(spans);
    let mut attribution = attribute_kernels(spans, host, &tree);
    if !spans.iter().any(|span| span.class == Class::Kernel) {
        attribution.with_known_work.extend(own_times(&tree));
    }

    let mut innermost = CallsBySignature::default();
    for (index, kernels) in attribution.innermost {
        innermost.add(tree.signature(index), &kernels);
    }
    let partners = tree.partners();
    let mut with_known_work = CallsBySignature::default();
    for (index, kernels) in attribution.with_known_work {
        let signature = tree.signature_with_partner(index, partners.get(&index).copied());
        with_known_work.add_with_gradients_apart(signature, &kernels);
    }
    Operators { innermost: innermost.by_launcher(), with_known_work: with_known_work.by_launcher() }
}
