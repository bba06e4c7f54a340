//! The arithmetic and the memory traffic of PyTorch's and Transformer Engine's operators, from their shapes.
//! docs/report.md has the conventions.

use super::activity::{Launcher, Pass};
use super::datatype::{self, Datatype};

#[rustfmt::skip]
const UNARY: [&str; 16] = [
    "relu", "clamp", "clamp_min", "clamp_max", "sigmoid", "tanh", "gelu", "silu", "neg", "exp", "log", "sqrt", "rsqrt",
    "abs", "pow", "copy",
];
#[rustfmt::skip]
const BINARY: [&str; 11] = [
    "add", "sub", "mul", "div", "maximum", "minimum", "threshold_backward", "sigmoid_backward", "tanh_backward",
    "gelu_backward", "silu_backward",
];
/// A product of 8-bit numbers is written as 16-bit ones.
const LEAST_PRODUCT_BYTES: f64 = 2.0;

/// Operators whose work follows from their shapes in the same way.
#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    /// With a bias, the first input is added to the product of the next two.
    Product {
        has_bias: bool,
    },
    /// It reads so many tensors.
    Elementwise {
        inputs: usize,
    },
    /// With the places of `is_causal` among the inputs of the forward and of the backward operator.
    Attention {
        forward_causal: usize,
        backward_causal: usize,
    },
    Linear,
    FusedAttention,
}

impl Family {
    pub fn is_transformer_engines(self) -> bool {
        matches!(self, Family::Linear | Family::FusedAttention)
    }
}

pub fn family(name: &str) -> Option<Family> {
    let Some(name) = name.strip_prefix("aten::") else {
        return match name.strip_suffix("Backward").unwrap_or(name) {
            "_Linear" | "_LayerNormLinear" => Some(Family::Linear),
            "FusedAttnFunc" => Some(Family::FusedAttention),
            _ => None,
        };
    };
    if let Some(kind) = name.strip_prefix("_scaled_dot_product_") {
        return match kind.trim_end_matches("_backward") {
            "flash_attention" => Some(Family::Attention { forward_causal: 4, backward_causal: 11 }),
            "flash_attention_for_cpu" => Some(Family::Attention { forward_causal: 4, backward_causal: 7 }),
            "efficient_attention" => Some(Family::Attention { forward_causal: 6, backward_causal: 11 }),
            "cudnn_attention" => Some(Family::Attention { forward_causal: 6, backward_causal: 14 }),
            _ => None,
        };
    }
    // An operator that works in place ends in an underscore.
    match name.strip_suffix('_').unwrap_or(name) {
        "mm" | "bmm" | "_scaled_mm" => Some(Family::Product { has_bias: false }),
        "addmm" | "baddbmm" => Some(Family::Product { has_bias: true }),
        name if UNARY.contains(&name) => Some(Family::Elementwise { inputs: 1 }),
        name if BINARY.contains(&name) => Some(Family::Elementwise { inputs: 2 }),
        _ => None,
    }
}

/// The work of one call.
pub struct Work {
    /// Such as `M=4 N=8 K=2`.
    pub shape: String,
    pub datatype: Option<&'static str>,
    pub flops: f64,
    pub bytes: Option<f64>,
    /// What the trace doesn't say.
    pub assumed: Option<&'static str>,
}

impl Work {
    /// Adds an assumption that was `needed`, unless it has one already.
    fn assuming(self, assumption: &'static str, needed: bool) -> Work {
        Work { assumed: self.assumed.or(needed.then_some(assumption)), ..self }
    }
}

fn product(sizes: &[u64]) -> f64 {
    sizes.iter().map(|&size| size as f64).product()
}

/// A batch of products of an M×K and a K×N matrix.
struct Gemm {
    batch: f64,
    m: f64,
    n: f64,
    k: f64,
    has_bias: bool,
}

impl Gemm {
    fn single(m: f64, n: f64, k: f64) -> Gemm {
        Gemm { batch: 1.0, m, n, k, has_bias: false }
    }

    fn work(self, datatype: Option<&'static Datatype>) -> Work {
        let Gemm { batch, m, n, k, has_bias } = self;
        let bias = f64::from(has_bias);
        let batches = if batch == 1.0 { String::new() } else { format!("B={batch} ") };
        let element = datatype.map(|datatype| datatype.bytes as f64);
        Work {
            shape: format!("{batches}M={m} N={n} K={k}{}", if has_bias { " bias" } else { "" }),
            datatype: datatype.map(|datatype| datatype.name),
            flops: batch * (2.0 * k + bias) * m * n,
            bytes: element
                .map(|size| batch * ((m * k + k * n) * size + (m * n + bias * n) * size.max(LEAST_PRODUCT_BYTES))),
            assumed: None,
        }
    }
}

/// An input of an elementwise operator.
struct Tensor<'a> {
    shape: &'a [u64],
    datatype: &'static Datatype,
}

/// The shape of the result, by PyTorch's rules of broadcasting.
fn broadcast(tensors: &[Tensor]) -> Vec<u64> {
    let mut reversed: Vec<u64> = Vec::new();
    for tensor in tensors {
        for (place, &size) in tensor.shape.iter().rev().enumerate() {
            match reversed.get_mut(place) {
                None => reversed.push(size),
                Some(known @ 1) => *known = size,
                Some(_) => {}
            }
        }
    }
    reversed.reverse();
    reversed
}

/// The places of the sizes in the shape of a query, a key or a value. The last size is always that of a head.
#[derive(Clone, Copy)]
struct AttentionLayout {
    batch: usize,
    heads: usize,
    sequence: usize,
}

impl AttentionLayout {
    const BHSD: AttentionLayout = AttentionLayout { batch: 0, heads: 1, sequence: 2 };
    const BSHD: AttentionLayout = AttentionLayout { batch: 0, sequence: 1, heads: 2 };
    const SBHD: AttentionLayout = AttentionLayout { sequence: 0, batch: 1, heads: 2 };

    fn sizes(self, shape: &[u64]) -> Option<AttentionSizes> {
        let &[_, _, _, head_size] = shape else { return None };
        Some(AttentionSizes {
            batch: shape[self.batch] as f64,
            heads: shape[self.heads] as f64,
            sequence: shape[self.sequence] as f64,
            head_size: head_size as f64,
        })
    }
}

struct AttentionSizes {
    batch: f64,
    heads: f64,
    sequence: f64,
    head_size: f64,
}

impl Launcher {
    /// None if the trace lacks its shapes.
    pub fn work(&self) -> Option<Work> {
        match family(&self.name)? {
            Family::Product { has_bias } => self.matrix_product(has_bias),
            Family::Elementwise { inputs } => self.elementwise(inputs),
            Family::Linear => self.linear(),
            Family::FusedAttention => self.fused_attention(),
            // The backward operator takes the output's gradient before the query.
            Family::Attention { backward_causal, .. } if self.is_backward() => self.torch_attention(1, backward_causal),
            Family::Attention { forward_causal, .. } => self.torch_attention(0, forward_causal),
        }
    }

    fn is_backward(&self) -> bool {
        self.name.ends_with("Backward") || self.name.ends_with("_backward")
    }

    fn shape(&self, input: usize) -> Option<&[u64]> {
        self.dims.get(input).map(Vec::as_slice)
    }

    fn datatype(&self, input: usize) -> Option<&'static Datatype> {
        datatype::named(self.types.get(input)?)
    }

    fn value(&self, input: usize) -> Option<i64> {
        *self.values.get(input)?
    }

    fn matrix_product(&self, has_bias: bool) -> Option<Work> {
        let left = usize::from(has_bias);
        let [batch @ .., m, k] = self.shape(left)? else { return None };
        let n = self.shape(left + 1)?.last()?;
        let gemm = Gemm { batch: product(batch), m: *m as f64, n: *n as f64, k: *k as f64, has_bias };
        Some(gemm.work(self.datatype(left)))
    }

    /// `_Linear` takes the weight first, and the input after any copies of it. `_LayerNormLinear` takes the input
    /// first, and the weight after the two of its norm.
    fn linear(&self) -> Option<Work> {
        let is_plain = self.name.starts_with("_Linear");
        let weight = if is_plain { 0 } else { 3 };
        let input =
            if is_plain { (1..self.dims.len().min(4)).rfind(|&index| self.dims[index].len() >= 2)? } else { 0 };
        let &[n, k] = self.shape(weight)? else { return None };
        let (_, rows) = self.shape(input)?.split_last()?;
        // With sequence parallelism a layer gathers its input, or scatters its output.
        let m = product(rows).max(self.gradient.split_last().map_or(0.0, |(_, rows)| product(rows)));
        let gemm = match self.pass {
            Pass::Forward | Pass::Backward | Pass::OneGradient => Gemm::single(m, n as f64, k as f64),
            Pass::InputGradient => Gemm::single(m, k as f64, n as f64),
            Pass::WeightGradient => Gemm::single(n as f64, k as f64, m),
        };
        let mut work = gemm.work(self.datatype(input));
        if self.pass == Pass::Backward && self.is_backward() {
            // It makes the gradients of both the input and the weight.
            work.flops *= 2.0;
            work.bytes = work.bytes.map(|bytes| 2.0 * bytes);
        }
        Some(work.assuming("no sequence parallelism", self.gradient.is_empty()))
    }

    fn tensor(&self, input: usize) -> Option<Tensor<'_>> {
        Some(Tensor { shape: self.shape(input)?, datatype: self.datatype(input)? })
    }

    fn elementwise(&self, inputs: usize) -> Option<Work> {
        // A copy has its destination among its inputs, and computes nothing.
        let is_copy = self.name == "aten::copy_";
        let tensors: Vec<Tensor> =
            (0..if is_copy { 2 } else { inputs }).filter_map(|input| self.tensor(input)).collect();
        let first = tensors.first()?.datatype;
        let shape = broadcast(&tensors);
        // A scalar doesn't widen the type of a result that has dimensions.
        let deciding = tensors.iter().filter(|tensor| shape.is_empty() || !tensor.shape.is_empty());
        let widest = deciding.map(|tensor| tensor.datatype.bytes).max()?;
        let result_bytes = if self.name.ends_with('_') { first.bytes } else { widest };
        let results = if is_copy { 0.0 } else { product(&shape) };
        let input_bytes: f64 = tensors.iter().map(|tensor| product(tensor.shape) * tensor.datatype.bytes as f64).sum();
        Some(Work {
            shape: format!("{shape:?}"),
            datatype: Some(first.name),
            flops: results,
            bytes: Some(results * result_bytes as f64 + input_bytes),
            assumed: None,
        })
    }

    /// The key and the value follow the input `query`.
    fn attention(&self, query: usize, layout: AttentionLayout, is_causal: bool) -> Option<Work> {
        let AttentionSizes { batch: b, heads: hq, sequence: nq, head_size: dqk } = layout.sizes(self.shape(query)?)?;
        let AttentionSizes { heads: hkv, sequence: nkv, .. } = layout.sizes(self.shape(query + 1)?)?;
        let dv = layout.sizes(self.shape(query + 2)?)?.head_size;
        let scores = 2.0 * b * hq * nq * nkv;
        let flops;
        let elements;
        if self.is_backward() {
            let sums_over_groups = b * nkv * (dqk + dv) * (hq / hkv - 1.0);
            flops = scores * (3.0 * dqk + 2.0 * dv) + sums_over_groups;
            elements = b * (nq * hq * (2.0 * dqk + dv) + 2.0 * nkv * hkv * (dqk + dv));
        } else {
            flops = scores * (dqk + dv);
            elements = b * (nq * hq + nkv * hkv) * (dqk + dv);
        }
        let datatype = self.datatype(query);
        let is_halved = is_causal && nq == nkv;
        let mask = if is_causal { " causal" } else { "" };
        Some(Work {
            shape: format!("B={b} Hq={hq} Hkv={hkv} Nq={nq} Nkv={nkv} dqk={dqk} dv={dv}{mask}"),
            datatype: datatype.map(|datatype| datatype.name),
            flops: if is_halved { flops / 2.0 } else { flops },
            bytes: datatype.map(|datatype| elements * datatype.bytes as f64),
            assumed: (is_causal && !is_halved).then_some("that the mask saves nothing"),
        })
    }

    /// `query` and `causal` are places among the inputs.
    fn torch_attention(&self, query: usize, causal: usize) -> Option<Work> {
        let is_causal = self.value(causal);
        Some(
            self.attention(query, AttentionLayout::BHSD, is_causal == Some(1))?
                .assuming("no mask", is_causal.is_none()),
        )
    }

    /// Packed sequences have no query of four dimensions, and so no known work.
    fn fused_attention(&self) -> Option<Work> {
        const LEAST_QUERY: usize = 3;
        let query = self.dims.iter().position(|shape| shape.len() == 4).filter(|&index| index >= LEAST_QUERY)?;
        let shape = self.shape(query)?;
        let annotation = self.annotation.as_deref().and_then(|words| words.split_once(' '));
        let is_batch_first = match annotation {
            Some((_, layout)) => layout.starts_with('b') || layout.contains("kv_b"),
            None => self.seems_batch_first(shape[0], shape[1]),
        };
        let layout = if is_batch_first { AttentionLayout::BSHD } else { AttentionLayout::SBHD };
        let is_square = self.shape(query + 1)?.get(layout.sequence) == shape.get(layout.sequence);
        let is_causal = annotation.map_or(is_square, |(mask, _)| mask.contains("causal"));
        Some(self.attention(query, layout, is_causal)?.assuming("a causal mask", annotation.is_none() && is_square))
    }

    /// Tells which of the query's first two sizes is the batch, from `FusedAttnFunc`'s other inputs.
    fn seems_batch_first(&self, first: u64, second: u64) -> bool {
        const LONGEST_QUERY: usize = 1;
        /// These are one more than the batch.
        const SEQUENCE_OFFSETS: usize = 3;
        let offsets = self.shape(SEQUENCE_OFFSETS).and_then(<[u64]>::first);
        match (self.value(LONGEST_QUERY), offsets) {
            _ if first == second => false,
            (Some(longest), _) => longest as u64 == second,
            (None, Some(offsets)) => offsets.checked_sub(1) == Some(first),
            (None, None) => false,
        }
    }
}
