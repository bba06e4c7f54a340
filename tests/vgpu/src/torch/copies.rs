//! Kernels that move elements: `torch.cat`, and FSDP2's copies out of an all-gather and into a reduce-scatter.

use super::offsets::{Dimension, Offsets};
use super::tensor::{Address, Tensor};
use super::{Call, Work};

/// The sizes and strides of a tensor in `torch.cat`, in elements.
#[derive(Clone, Copy)]
#[repr(C)]
struct Shape {
    sizes: [u32; 4],
    strides: [u32; 4],
}

/// One input of `torch.cat`.
struct Piece {
    count: usize,
    source: Address,
    source_offsets: Offsets,
    destination: Address,
    destination_offsets: Offsets,
}

pub fn prepare(call: &Call) -> Option<Work> {
    match call.kernel.name() {
        name if name.starts_with("CatArrayBatchedCopy") => concatenate(call),
        "split_with_sizes_copy_out_contiguous_no_cast_kernel" => Some(split(call)),
        "chunk_cat_cuda_kernel" => concatenate_chunks(call),
        _ => None,
    }
}

impl Shape {
    /// Of the part that is `length` long in dimension `along`.
    fn offsets(mut self, dimensions: usize, along: usize, length: usize) -> Offsets {
        self.sizes[along] = length as u32;
        let dimension =
            |at: usize| Dimension { size: self.sizes[at] as usize, strides: vec![self.strides[at] as usize] };
        Offsets((0..dimensions).rev().map(dimension).collect())
    }
}

/// The arguments are the result, the inputs, the result's shape, the dimension, and the stride of that dimension.
fn concatenate(call: &Call) -> Option<Work> {
    let template_number = |index| call.kernel.argument(index)?.number();
    let dimensions = template_number(2)?;
    let capacity = template_number(3)?;
    let has_input_shapes = template_number(4)? > 1;
    // One form moves vectors of elements. It takes all dimensions from the concatenated one on as a single one.
    let vectorized = call.kernel.name().ends_with("_vectorized");
    let width = if vectorized { template_number(5)? } else { call.kernel.argument(0)?.argument(0)?.number()? };
    let per_vector = if vectorized { template_number(6)? } else { 1 };
    let along = call.count(3);
    let stride = call.count(4);

    // The inputs are arrays: of addresses, starts and lengths along the dimension, counts, flags and shapes.
    let inputs = call.address(1);
    let words = inputs.plus(capacity * size_of::<Address>());
    let contiguous = words.plus(3 * capacity * size_of::<u32>());
    let shapes = contiguous.plus(capacity);
    let mut pieces = Vec::new();
    for input in 0..call.grid[1] {
        let [start, length, count] = [0, 1, 2].map(|array| words.element::<u32>(array * capacity + input) as usize);
        let length = if vectorized { length * stride / per_vector } else { length };
        let source_offsets = match has_input_shapes && !contiguous.element::<bool>(input) {
            true => shapes.element::<Shape>(input).offsets(dimensions, along, length),
            false => Offsets::one_dimension(count, vec![1]),
        };
        pieces.push(Piece {
            count: count / per_vector,
            source: inputs.element(input),
            source_offsets,
            destination: call.argument::<Address>(0).plus(start * stride / per_vector * width),
            destination_offsets: call.argument::<Shape>(2).offsets(dimensions, along, length),
        });
    }
    Some(Box::new(move || {
        for piece in &pieces {
            for index in 0..piece.count {
                let source = piece.source.plus(piece.source_offsets.get(index, 0) * width);
                piece.destination.plus(piece.destination_offsets.get(index, 0) * width).copy_from(source, width);
            }
        }
    }))
}

/// Copies each tensor's part of each rank's chunk. The tables are in device memory, and so are read on the stream.
fn split(call: &Call) -> Work {
    let [destinations, sources, sizes, tensor_of_block] = [0, 1, 2, 3].map(|index| call.argument::<Address>(index));
    let source_stride: usize = call.argument(5);
    let chunks: usize = call.argument(6);
    let last_block = call.grid[0] - 1;
    Box::new(move || {
        for tensor in 0..=tensor_of_block.element(last_block) {
            let size: usize = sizes.element(tensor);
            for chunk in 0..chunks {
                let source = sources.element::<Address>(tensor).plus(chunk * source_stride);
                destinations.element::<Address>(tensor).plus(chunk * size).copy_from(source, size);
            }
        }
    })
}

/// Cuts each tensor into one padded chunk for each rank, and puts each rank's chunks together. The result's type may be
/// wider than the tensors'. Sizes and strides are in bytes.
fn concatenate_chunks(call: &Call) -> Option<Work> {
    let dtype = call.kernel.argument(0)?.dtype()?;
    let source_dtype = call.kernel.argument(1)?.dtype()?;
    let result = call.tensor(1, dtype);
    let [sources, tensor_of_block, starts, sizes, padded_sizes] =
        [0, 2, 3, 5, 6].map(|index| call.argument::<Address>(index));
    let [slice_stride, chunk_stride] = [8, 9].map(|index| call.argument::<usize>(index) / dtype.size());
    let [blocks, chunks, slices] = call.grid;
    Some(Box::new(move || {
        for tensor in 0..=tensor_of_block.element(blocks - 1) {
            let source = Tensor { address: sources.element(tensor), dtype: source_dtype };
            let size = sizes.element::<usize>(tensor) / source_dtype.size();
            let [start, padded] = [starts, padded_sizes].map(|table| table.element::<usize>(tensor) / dtype.size());
            for slice in 0..slices {
                for index in 0..chunks * padded {
                    let value = if index < size { source.get(slice * size + index) } else { 0.0 };
                    result.set(slice * slice_stride + index / padded * chunk_stride + start + index % padded, value);
                }
            }
        }
    }))
}
