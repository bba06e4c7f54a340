//! PyTorch's `OffsetCalculator` and `TensorInfo`, which say where an element is, given its index.

use super::tensor::Address;

const MAX_DIMENSIONS: usize = 25;
/// Each size comes with two more words, which make dividing by it fast.
const WORDS_PER_SIZE: usize = 3;
/// The words are the number of dimensions, the sizes, and then the strides.
const FIRST_STRIDE: usize = 1 + MAX_DIMENSIONS * WORDS_PER_SIZE;

pub struct Dimension {
    pub size: usize,
    /// One for each operand.
    pub strides: Vec<usize>,
}

/// The dimensions, from the one whose index changes fastest.
pub struct Offsets(pub Vec<Dimension>);

impl Offsets {
    /// Of the C++ object, in bytes.
    pub fn size(operands: usize) -> usize {
        (FIRST_STRIDE + MAX_DIMENSIONS * operands) * size_of::<u32>()
    }

    pub fn read(object: Address, operands: usize) -> Offsets {
        let word = |index| object.element::<u32>(index) as usize;
        let mut dimensions = Vec::new();
        for dimension in 0..word(0) {
            let strides = (0..operands).map(|operand| word(FIRST_STRIDE + dimension * operands + operand)).collect();
            dimensions.push(Dimension { size: word(1 + dimension * WORDS_PER_SIZE), strides });
        }
        Offsets(dimensions)
    }

    pub fn one_dimension(size: usize, strides: Vec<usize>) -> Offsets {
        Offsets(vec![Dimension { size, strides }])
    }

    pub fn get(&self, mut index: usize, operand: usize) -> usize {
        let mut offset = 0;
        for dimension in &self.0 {
            offset += index % dimension.size * dimension.strides[operand];
            index /= dimension.size;
        }
        offset
    }
}

/// A tensor with 32-bit indices. Its strides count elements, and its last dimension changes fastest.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TensorInfo {
    pub address: Address,
    pub sizes: [u32; MAX_DIMENSIONS],
    pub strides: [u32; MAX_DIMENSIONS],
    dimensions: u32,
}

impl TensorInfo {
    pub fn offset(&self, mut index: usize) -> usize {
        let mut offset = 0;
        for dimension in (0..self.dimensions as usize).rev() {
            offset += index % self.sizes[dimension] as usize * self.strides[dimension] as usize;
            index /= self.sizes[dimension] as usize;
        }
        offset
    }
}
