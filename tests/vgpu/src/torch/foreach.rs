//! The `_foreach_` kernels, with which optimizers work on lists of tensors. Each block has one chunk of one tensor.

use super::cxx::Type;
use super::functor::{Inputs, MAX_INPUTS};
use super::tensor::{Address, Dtype, Tensor};
use super::{Call, Work};
use std::ops::Range;

const CHUNK: usize = 65536;
const MAX_BLOCKS: usize = 320;
/// How many tensors a launch can have, with 1 to 5 lists.
const MAX_TENSORS: [usize; 5] = [110, 64, 48, 36, 30];
const MAX_TENSORS_WITH_SCALARS: [usize; 5] = [96, 64, 48, 36, 30];
/// The value of `NormType` for the 2-norm.
const EUCLIDEAN: usize = 1;

/// Of an element of each list, and the tensor's own scalar.
type Formula = Box<dyn Fn(Inputs, f64) -> f64 + Send + Sync>;

struct Block {
    /// The tensor in each list.
    addresses: Vec<Address>,
    /// Counted over all launches of the operation.
    tensor: usize,
    chunk: usize,
    elements: Range<usize>,
    scalar: f64,
}

pub fn prepare(call: &Call) -> Option<Work> {
    match call.kernel.name() {
        "multi_tensor_apply_kernel" if call.kernel.argument(1)?.name() == "LpNormFunctor" => norm_of_chunks(call),
        "multi_tensor_apply_kernel" => each_element(call),
        "lpnorm_cleanup" => norm_of_tensors(call),
        _ => None,
    }
}

/// Reads the first argument. Its arrays are the addresses, the sizes, any scalars, and each block's tensor and chunk.
fn blocks(call: &Call) -> Option<Vec<Block>> {
    let of = call.kernel.argument(0)?;
    let lists = of.arguments().last()?.number()?;
    let (capacity, scalar_dtype) = match of.name() {
        "TensorListMetadata" => (MAX_TENSORS[lists - 1], None),
        "TensorListScalarListMetadata" => (MAX_TENSORS_WITH_SCALARS[lists - 1], Some(of.argument(0)?.dtype()?)),
        _ => return None,
    };
    let addresses = call.address(0);
    let sizes = addresses.plus(lists * capacity * size_of::<Address>());
    let scalars = sizes.plus(capacity * size_of::<usize>());
    let tensors = scalars.plus(capacity * scalar_dtype.map_or(0, Dtype::size));
    let chunks = tensors.plus(MAX_BLOCKS);
    let first_tensor = if scalar_dtype.is_none() { chunks.element::<u32>(MAX_BLOCKS) as usize } else { 0 };

    let mut blocks = Vec::new();
    for block in 0..call.grid[0] {
        let tensor = usize::from(tensors.element::<u8>(block));
        let chunk = chunks.element::<u32>(block) as usize;
        blocks.push(Block {
            addresses: (0..lists).map(|list| addresses.element(list * capacity + tensor)).collect(),
            tensor: first_tensor + tensor,
            chunk,
            elements: chunk * CHUNK..sizes.element::<usize>(tensor).min((chunk + 1) * CHUNK),
            scalar: scalar_dtype.map_or(0.0, |dtype| Tensor { address: scalars, dtype }.get(tensor)),
        });
    }
    Some(blocks)
}

/// The functor's template arguments start with its type, and end with the number of inputs and the result's list.
fn each_element(call: &Call) -> Option<Work> {
    let functor = call.kernel.argument(1)?;
    let dtype = functor.argument(0)?.dtype()?;
    let input_dtype = if functor.name() == "CopyFunctor" { functor.argument(1)?.dtype()? } else { dtype };
    let [.., inputs, result] = functor.arguments()[..] else { return None };
    let inputs = inputs.number()?;
    let result = result.number()?;
    let formula = formula(call, functor, dtype)?;
    let blocks = blocks(call)?;
    Some(Box::new(move || {
        for block in &blocks {
            for index in block.elements.clone() {
                let mut values = [0.0; MAX_INPUTS];
                for (value, &address) in values.iter_mut().zip(&block.addresses[..inputs]) {
                    *value = Tensor { address, dtype: input_dtype }.get(index);
                }
                Tensor { address: block.addresses[result], dtype }.set(index, formula(values, block.scalar));
            }
        }
    }))
}

/// After the lists and the functor, the arguments are an operator and any scalars that all tensors share.
fn formula(call: &Call, functor: Type, dtype: Dtype) -> Option<Formula> {
    if functor.name() == "ZeroFunctor" {
        return Some(Box::new(|_, _| 0.0));
    }
    let operator: fn(f64, f64) -> f64 = match call.kernel.argument(2)?.name() {
        "plus" => |x, y| x + y,
        "minus" => |x, y| x - y,
        "multiplies" => |x, y| x * y,
        "divides" => |x, y| x / y,
        "negate" => |x, _| -x,
        "Sqrt" => |x, _| x.sqrt(),
        "Copy" => |x, _| x,
        "LerpFunctor" => |x, y| y - x,
        _ => return None,
    };
    let scalar = |argument| dtype.for_arithmetic().load(call.address(argument));
    Some(match functor.name() {
        "UnaryOpFunctor" | "CopyFunctor" => Box::new(move |[x, ..], _| operator(x, 0.0)),
        "BinaryOpScalarListFunctor" => Box::new(move |[x, ..], own| operator(x, own)),
        "PointwiseOpScalarListFunctor" => Box::new(move |[x, y, z], own| x + own * operator(y, z)),
        "BinaryOpScalarFunctor" => {
            let y = scalar(3);
            Box::new(move |[x, ..], _| operator(x, y))
        }
        "BinaryOpScalarTensorFunctor" => {
            let y = call.tensor(3, dtype);
            let alpha = scalar(4);
            Box::new(move |[x, ..], _| operator(x, alpha * y.get(0)))
        }
        "BinaryOpListAlphaFunctor" => {
            let alpha = scalar(3);
            Box::new(move |[x, y, _], _| operator(x, alpha * y))
        }
        "PointwiseOpScalarFunctor" => {
            let alpha = scalar(3);
            Box::new(move |[x, y, z], _| x + alpha * operator(y, z))
        }
        "TernaryOpScalarFunctor" => {
            let weight = scalar(3);
            Box::new(move |[x, y, _], _| x + weight * operator(x, y))
        }
        _ => return None,
    })
}

/// The first half of `_foreach_norm`: each chunk's sum of squares, in a table with one row for each tensor.
fn norm_of_chunks(call: &Call) -> Option<Work> {
    let functor = call.kernel.argument(1)?;
    if functor.argument(1)?.number()? != EUCLIDEAN {
        return None;
    }
    let dtype = functor.argument(0)?.dtype()?;
    let table = call.tensor(2, functor.argument(2)?.dtype()?.for_arithmetic());
    let columns = call.count(3);
    let blocks = blocks(call)?;
    Some(Box::new(move || {
        for block in &blocks {
            let tensor = Tensor { address: block.addresses[0], dtype };
            let squares = block.elements.clone().map(|index| tensor.get(index).powi(2)).sum();
            table.set(block.tensor * columns + block.chunk, squares);
        }
    }))
}

/// The second half: each block sums a row of the table.
fn norm_of_tensors(call: &Call) -> Option<Work> {
    if call.kernel.argument(1)?.number()? != EUCLIDEAN {
        return None;
    }
    let dtype = call.kernel.argument(2)?.dtype()?;
    let table = call.tensor(0, dtype.for_arithmetic());
    let results: Vec<Address> = (0..call.grid[0]).map(|row| call.address(1).element(row)).collect();
    let columns = call.count(2);
    Some(Box::new(move || {
        for (row, &result) in results.iter().enumerate() {
            dtype.store(result, (0..columns).map(|column| table.get(row * columns + column)).sum::<f64>().sqrt());
        }
    }))
}
