//! The arithmetic and the memory traffic of PyTorch's and Transformer Engine's operators, from their shapes.
//! docs/report.md has the conventions.

use super::activity::{Launcher, Pass};
use crate::import::words::datatype;

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    /// With whether its first input is added to the product.
    Product(bool),
    /// With how many tensors it reads.
    Elementwise(usize),
    /// With the places of `is_causal` in the forward and in the backward operator.
    Attention([usize; 2]),
    Linear,
    FusedAttention,
}

impl Family {
    pub fn is_transformer_engines(self) -> bool {
        matches!(self, Family::Linear | Family::FusedAttention)
    }
}

pub fn family(name: &str) -> Option<Family> {
    const UNARY: &str = "relu clamp clamp_min clamp_max sigmoid tanh gelu silu neg exp log sqrt rsqrt abs pow copy";
    const BINARY: &str =
        "add sub mul div maximum minimum threshold_backward sigmoid_backward tanh_backward gelu_backward silu_backward";
    let Some(name) = name.strip_prefix("aten::") else {
        return match name.strip_suffix("Backward").unwrap_or(name) {
            "_Linear" | "_LayerNormLinear" => Some(Family::Linear),
            "FusedAttnFunc" => Some(Family::FusedAttention),
            _ => None,
        };
    };
    let is_among = |names: &str| names.split(' ').any(|known| known == name.strip_suffix('_').unwrap_or(name));
    Some(match name.strip_prefix("_scaled_dot_product_").map(|kind| kind.trim_end_matches("_backward")) {
        Some("flash_attention") => Family::Attention([4, 11]),
        Some("flash_attention_for_cpu") => Family::Attention([4, 7]),
        Some("efficient_attention") => Family::Attention([6, 11]),
        Some("cudnn_attention") => Family::Attention([6, 14]),
        _ if is_among("mm bmm _scaled_mm") => Family::Product(false),
        _ if is_among("addmm baddbmm") => Family::Product(true),
        _ if is_among(UNARY) => Family::Elementwise(1),
        _ if is_among(BINARY) => Family::Elementwise(2),
        _ => return None,
    })
}

pub struct Work {
    /// Such as `M=4 N=8 K=2`.
    pub shape: String,
    pub datatype: Option<&'static str>,
    pub flops: f64,
    pub bytes: Option<f64>,
    /// What the trace doesn't say.
    pub assumed: Option<&'static str>,
}

fn product(sizes: &[u64]) -> f64 {
    sizes.iter().map(|&size| size as f64).product()
}

impl Launcher {
    fn datatype(&self, index: usize) -> Option<(&'static str, f64)> {
        datatype(self.types.get(index)?).map(|(name, size)| (name, size as f64))
    }

    fn gemm(&self, [batch, m, n, k]: [f64; 4], has_bias: bool, input: usize) -> Work {
        let (bias, datatype) = (f64::from(u8::from(has_bias)), self.datatype(input));
        let batches = if batch == 1.0 { String::new() } else { format!("B={batch} ") };
        Work {
            shape: format!("{batches}M={m} N={n} K={k}{}", if has_bias { " bias" } else { "" }),
            datatype: datatype.map(|(name, _)| name),
            flops: batch * (2.0 * k + bias) * m * n,
            // A product of 8-bit numbers has 16.
            bytes: datatype.map(|(_, size)| batch * ((m * k + k * n) * size + (m * n + bias * n) * size.max(2.0))),
            assumed: None,
        }
    }

    fn matrix_product(&self, has_bias: bool) -> Option<Work> {
        let first = usize::from(has_bias);
        let ([batch @ .., m, k], [.., n]) = (&self.dims.get(first)?[..], &self.dims.get(first + 1)?[..]) else {
            return None;
        };
        Some(self.gemm([product(batch), *m as f64, *n as f64, *k as f64], has_bias, first))
    }

    /// `_Linear` takes the weight first, and the input after any copies of it. `_LayerNormLinear` takes the input first.
    fn linear(&self) -> Option<Work> {
        let (weight, input) = match self.name.starts_with("_Linear") {
            true => (0, (1..self.dims.len().min(4)).rfind(|&index| self.dims[index].len() >= 2)?),
            false => (3, 0),
        };
        let ([n, k], [rows @ .., _]) = (&self.dims.get(weight)?[..], &self.dims.get(input)?[..]) else { return None };
        // With sequence parallelism a layer gathers its input, or scatters its output.
        let m = product(rows).max(self.gradient.split_last().map_or(0.0, |(_, rows)| product(rows)));
        let (n, k) = (*n as f64, *k as f64);
        let mut work = match self.pass {
            Pass::Forward | Pass::Backward | Pass::OneGradient => self.gemm([1.0, m, n, k], false, input),
            Pass::InputGradient => self.gemm([1.0, m, k, n], false, input),
            Pass::WeightGradient => self.gemm([1.0, n, k, m], false, input),
        };
        if self.pass == Pass::Backward && self.name.ends_with("Backward") {
            (work.flops, work.bytes) = (2.0 * work.flops, work.bytes.map(|bytes| 2.0 * bytes));
        }
        work.assumed = self.gradient.is_empty().then_some("no sequence parallelism");
        Some(work)
    }

    fn elementwise(&self, inputs: usize) -> Option<Work> {
        let is_copy = self.name == "aten::copy_";
        let tensors = (0..if is_copy { 2 } else { inputs })
            .filter_map(|index| Some((self.dims.get(index)?, self.datatype(index)?)));
        let tensors: Vec<_> = tensors.collect();
        let rank = tensors.iter().map(|(shape, _)| shape.len()).max()?;
        let size = |back: usize| {
            tensors
                .iter()
                .filter_map(|(shape, _)| shape.iter().rev().nth(back).copied())
                .reduce(|a, b| if a == 1 { b } else { a })
        };
        let shape: Vec<u64> = (0..rank).rev().filter_map(size).collect();
        let widest = tensors
            .iter()
            .filter(|(own, _)| own.len() == rank || !own.is_empty())
            .map(|(_, (_, size))| *size)
            .fold(0.0, f64::max);
        let written = if is_copy {
            0.0
        } else {
            product(&shape) * if self.name.ends_with('_') { tensors[0].1.1 } else { widest }
        };
        Some(Work {
            datatype: Some(tensors[0].1.0),
            flops: if is_copy { 0.0 } else { product(&shape) },
            bytes: Some(written + tensors.iter().map(|(shape, (_, size))| product(shape) * size).sum::<f64>()),
            shape: format!("{shape:?}"),
            assumed: None,
        })
    }

    /// `order` has the places of the batch, the heads and the sequence in a shape.
    fn attention(&self, query: usize, order: [usize; 3], is_causal: bool) -> Option<Work> {
        let sizes = |index: usize| {
            let shape = self.dims.get(index).filter(|shape| shape.len() == 4)?;
            Some([order[0], order[1], order[2], 3].map(|place| shape[place] as f64))
        };
        let ([b, hq, nq, dqk], [_, hkv, nkv, _], [.., dv]) = (sizes(query)?, sizes(query + 1)?, sizes(query + 2)?);
        let scores = 2.0 * b * hq * nq * nkv;
        let (flops, elements) = match self.name.to_ascii_lowercase().ends_with("backward") {
            false => (scores * (dqk + dv), b * (nq * hq + nkv * hkv) * (dqk + dv)),
            true => (
                scores * (3.0 * dqk + 2.0 * dv) + b * nkv * (dqk + dv) * (hq / hkv - 1.0),
                b * (nq * hq * (2.0 * dqk + dv) + 2.0 * nkv * hkv * (dqk + dv)),
            ),
        };
        let (datatype, is_halved) = (self.datatype(query), is_causal && nq == nkv);
        Some(Work {
            shape: format!(
                "B={b} Hq={hq} Hkv={hkv} Nq={nq} Nkv={nkv} dqk={dqk} dv={dv}{}",
                if is_causal { " causal" } else { "" }
            ),
            datatype: datatype.map(|(name, _)| name),
            flops: if is_halved { flops / 2.0 } else { flops },
            bytes: datatype.map(|(_, size)| elements * size),
            assumed: (is_causal && !is_halved).then_some("that the mask saves nothing"),
        })
    }

    /// Its second input is the longest query, and its fourth has one more than the batch. Packed sequences have no known work.
    fn fused_attention(&self) -> Option<Work> {
        let query = self.dims.iter().position(|shape| shape.len() == 4).filter(|&index| index >= 3)?;
        let (shape, annotation) =
            (&self.dims[query], self.annotation.as_deref().and_then(|words| words.split_once(' ')));
        let is_batch_first = match (annotation, self.values.get(1).copied().flatten(), self.dims[3].first()) {
            (Some((_, layout)), ..) => layout.starts_with('b') || layout.contains("kv_b"),
            (_, Some(longest), _) if shape[0] != shape[1] => longest as u64 == shape[1],
            (_, _, Some(&offsets)) => shape[0] != shape[1] && offsets.checked_sub(1) == Some(shape[0]),
            _ => false,
        };
        let order = if is_batch_first { [0, 2, 1] } else { [1, 2, 0] };
        let is_square = self.dims.get(query + 1)?.get(order[2]) == shape.get(order[2]);
        let work = self.attention(query, order, annotation.map_or(is_square, |(mask, _)| mask.contains("causal")))?;
        Some(Work { assumed: work.assumed.or((annotation.is_none() && is_square).then_some("a causal mask")), ..work })
    }

    /// None if the trace lacks its shapes.
    pub fn work(&self) -> Option<Work> {
        match family(&self.name)? {
            Family::Product(has_bias) => self.matrix_product(has_bias),
            Family::Elementwise(inputs) => self.elementwise(inputs),
            Family::Linear => self.linear(),
            Family::FusedAttention => self.fused_attention(),
            Family::Attention(places) => {
                let is_backward = usize::from(self.name.ends_with("_backward"));
                let is_causal = self.values.get(places[is_backward]).copied().flatten();
                let work = self.attention(is_backward, [0, 1, 2], is_causal == Some(1))?;
                Some(Work { assumed: work.assumed.or(is_causal.is_none().then_some("no mask")), ..work })
            }
        }
    }
}
