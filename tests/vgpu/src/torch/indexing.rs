//! Indexing with tensors, embeddings, and `nonzero`, without which PyTorch can't print a tensor.

use super::offsets::{Offsets, TensorInfo};
use super::tensor::{Address, Dtype, Tensor};
use super::{Call, Work};

pub fn prepare(call: &Call) -> Option<Work> {
    match call.kernel.name() {
        "index_elementwise_kernel" => index(call),
        "indexSelectSmallIndex" => select_few_rows(call),
        "vectorized_gather_kernel" => select_rows(call),
        "embedding_backward_feature_kernel" => embedding_backward(call),
        "DeviceReduceSingleTileKernel" => count_nonzero(call),
        // It prepares the state that the blocks of the next kernel share.
        "DeviceCompactInitKernel" => Some(Box::new(|| {})),
        "DeviceSelectSweepKernel" => find_nonzero(call),
        "write_indices" => Some(unravel(call)),
        _ => None,
    }
}

/// A negative index counts from the end. On a GPU, one that is out of range fails an assertion in the kernel.
fn position(index: f64, size: usize) -> usize {
    let position = if index < 0.0 { index + size as f64 } else { index };
    if !(0.0..size as f64).contains(&position) {
        lacks!("the index {index} is out of range for a size of {size}");
    }
    position as usize
}

/// `x[indices]` and `x[indices] = y`. The three operands of the offsets are the destination, source and indices.
fn index(call: &Call) -> Option<Work> {
    let count: usize = call.argument(0);
    let [offsets, destination, source, dimensions, indices, sizes, strides, action] = call.object(1, 2)?.members()?[..]
    else {
        return None;
    };
    let function = action.of.lambda()?.function;
    let stores = match function.name() {
        "index_kernel_impl" => false,
        "index_put_kernel_impl" => true,
        _ => return None,
    };
    let width = function.argument(0)?.argument(0)?.number()?;
    let offsets = Offsets::read(offsets.address, 3);
    let destination: Address = destination.address.read();
    let source: Address = source.address.read();

    struct Indexed {
        indices: Address,
        size: usize,
        stride: usize,
    }
    let mut indexed = Vec::new();
    for at in 0..dimensions.address.read() {
        let indices = indices.address.element(at);
        indexed.push(Indexed { indices, size: sizes.address.element(at), stride: strides.address.element(at) });
    }
    Some(Box::new(move || {
        for element in 0..count {
            let mut chosen = 0;
            for Indexed { indices, size, stride } in &indexed {
                chosen += position(Dtype::Long.load(indices.plus(offsets.get(element, 2))), *size) * stride;
            }
            let to = destination.plus(offsets.get(element, 0) + if stores { chosen } else { 0 });
            to.copy_from(source.plus(offsets.get(element, 1) + if stores { 0 } else { chosen }), width);
        }
    }))
}

/// In the result's and the source's shapes, the selected dimension has the size 1.
fn select_few_rows(call: &Call) -> Option<Work> {
    let width = call.kernel.argument(0)?.dtype()?.size();
    let index_dtype = call.kernel.argument(1)?.dtype()?;
    let [result, source, indices] = [0, 1, 2].map(|index| call.argument::<TensorInfo>(index));
    let result_stride = result.strides[call.count(3)] as usize;
    let source_stride = source.strides[call.count(4)] as usize;
    let row_length = call.count(5);
    let rows: usize = call.argument(6);
    Some(Box::new(move || {
        for at in 0..indices.sizes[0] as usize {
            let row = position(Tensor { address: indices.address, dtype: index_dtype }.get(indices.offset(at)), rows);
            for column in 0..row_length {
                let from = source.address.plus((row * source_stride + source.offset(column)) * width);
                result.address.plus((at * result_stride + result.offset(column)) * width).copy_from(from, width);
            }
        }
    }))
}

/// Lengths and strides are in bytes.
fn select_rows(call: &Call) -> Option<Work> {
    let [result, source] = [0, 1].map(|index| call.argument::<Address>(index));
    let indices = call.tensor(2, call.kernel.argument(1)?.dtype()?);
    let count = call.count(3);
    let [row_length, rows, source_stride, result_stride] = [4, 5, 6, 7].map(|index| call.argument::<usize>(index));
    Some(Box::new(move || {
        for at in 0..count {
            let row = position(indices.get(at), rows);
            result.plus(at * result_stride).copy_from(source.plus(row * source_stride), row_length);
        }
    }))
}

fn embedding_backward(call: &Call) -> Option<Work> {
    let dtype = call.kernel.argument(0)?.dtype()?;
    let indices = call.tensor(0, call.kernel.argument(2)?.dtype()?);
    let [gradient, result] = [1, 2].map(|index| call.tensor(index, dtype));
    let count = call.count(3);
    let width: usize = call.argument(4);
    let padding = f64::from(call.argument::<i32>(5));
    Some(Box::new(move || {
        for at in (0..count).filter(|at| indices.get(*at) != padding) {
            for column in 0..width {
                let place = indices.get(at) as usize * width + column;
                result.set(place, result.get(place) + gradient.get(at * width + column));
            }
        }
    }))
}

/// The tensor behind an argument of CUB's that tells of each element whether it is not zero.
fn tested_for_zero(call: &Call, index: usize, template_argument: usize) -> Option<Tensor> {
    let test = call.kernel.argument(template_argument)?.argument(1).filter(|test| test.name() == "NonZeroOp")?;
    // The iterator holds the test, and then the tensor's address.
    Some(Tensor { address: call.address(index).element(1), dtype: test.argument(0)?.dtype()? })
}

fn count_nonzero(call: &Call) -> Option<Work> {
    let input = tested_for_zero(call, 0, 1)?;
    let result = call.tensor(1, Dtype::Int);
    let count = call.count(2);
    Some(Box::new(move || result.set(0, (0..count).filter(|at| input.get(*at) != 0.0).count() as f64)))
}

fn find_nonzero(call: &Call) -> Option<Work> {
    let input = tested_for_zero(call, 1, 2)?;
    let result = call.tensor(2, Dtype::Long);
    let result_count = call.tensor(3, Dtype::Int);
    let count = call.count(7);
    Some(Box::new(move || {
        let mut found = 0;
        for at in (0..count).filter(|at| input.get(*at) != 0.0) {
            result.set(found, at as f64);
            found += 1;
        }
        result_count.set(0, found as f64);
    }))
}

/// Turns a row of flat indices into one row for each dimension.
fn unravel(call: &Call) -> Work {
    let indices = call.tensor(0, Dtype::Long);
    let sizes: Vec<usize> = (0..call.count(2)).map(|dimension| call.address(1).element(dimension)).collect();
    let count: usize = call.argument(3);
    Box::new(move || {
        for at in 0..count {
            let mut flat = indices.get(at) as usize;
            for (dimension, size) in sizes.iter().enumerate().rev() {
                indices.set(dimension * count + at, (flat % size) as f64);
                flat /= size;
            }
        }
    })
}
