//! Kernels that apply a functor to each element of their operands. Operand 0 is the result.

use super::cxx::Object;
use super::functor::{Functor, MAX_INPUTS};
use super::offsets::Offsets;
use super::tensor::{Address, Dtype};
use super::{Call, Work};

struct Loop {
    count: usize,
    /// Its types are those of the operands in memory.
    functor: Functor,
    operands: Vec<Address>,
    offsets: Offsets,
}

pub fn prepare(call: &Call) -> Option<Work> {
    let each = match call.kernel.name() {
        "vectorized_elementwise_kernel" => dense(call, 1, None)?,
        "unrolled_elementwise_kernel" => dense(call, 0, Some(call.object(5, 5)?))?,
        "elementwise_kernel" => strided(call)?,
        "elementwise_kernel_with_index" => return from_index(call),
        _ => return None,
    };
    Some(Box::new(move || each.run()))
}

fn addresses(array: Object) -> Option<Vec<Address>> {
    Some(array.members()?.iter().map(|member| member.address.read()).collect())
}

/// The arguments are the count, the functor and the operands. The functor's type is template argument `functor`.
fn dense(call: &Call, functor: usize, loader: Option<Object>) -> Option<Loop> {
    let operands = addresses(call.object(2, functor + 1)?)?;
    let mut functor = Functor::read(call.object(1, functor)?, operands.len() - 1)?;
    if let Some(loader) = loader.filter(|loader| loader.of.name() == "LoadWithCast") {
        // The loader starts with the inputs' types, and the storer, which is the next argument, with the result's.
        functor.dtypes[0] = Dtype::from_code(call.argument(6))?;
        for (input, dtype) in functor.dtypes[1..].iter_mut().enumerate() {
            *dtype = Dtype::from_code(loader.address.element(input))?;
        }
    }
    let count = call.count(0);
    let offsets = Offsets::one_dimension(count, functor.dtypes.iter().map(|dtype| dtype.size()).collect());
    Some(Loop { count, functor, operands, offsets })
}

/// The arguments are the count and a lambda, which holds the offsets, the operands, the functor and, if they need
/// converting, the operands' types.
fn strided(call: &Call) -> Option<Loop> {
    let lambda = call.object(1, 2)?;
    let converts = match lambda.of.lambda()?.function.name() {
        "gpu_kernel_impl_nocast" => false,
        "gpu_kernel_impl" => true,
        _ => return None,
    };
    let captures = lambda.members()?;
    let operands = addresses(captures[1])?;
    let mut functor = Functor::read(captures[2], operands.len() - 1)?;
    if converts {
        for (operand, dtype) in functor.dtypes.iter_mut().enumerate() {
            *dtype = Dtype::from_code(captures[3].address.element(operand))?;
        }
    }
    let offsets = Offsets::read(captures[0].address, operands.len());
    Some(Loop { count: call.count(0), functor, operands, offsets })
}

/// The functor's input is the element's index.
fn from_index(call: &Call) -> Option<Work> {
    let count = call.object(0, 0)?.numbers()?[0] as usize;
    let functor = Functor::read(call.object(1, 1)?, 1)?;
    let result = call.tensor(2, functor.dtypes[0]);
    Some(Box::new(move || {
        for index in 0..count {
            result.set(index, (functor.formula)([index as f64, 0.0, 0.0]));
        }
    }))
}

impl Loop {
    fn address(&self, index: usize, operand: usize) -> Address {
        self.operands[operand].plus(self.offsets.get(index, operand))
    }

    fn run(&self) {
        let dtypes = &self.functor.dtypes;
        // A 64-bit integer wouldn't survive the way through a double.
        let copies_bytes = self.functor.is_copy && dtypes[0] == dtypes[1];
        for index in 0..self.count {
            if copies_bytes {
                self.address(index, 0).copy_from(self.address(index, 1), dtypes[0].size());
                continue;
            }
            let mut inputs = [0.0; MAX_INPUTS];
            for (input, dtype) in dtypes[1..].iter().enumerate() {
                inputs[input] = dtype.load(self.address(index, input + 1));
            }
            dtypes[0].store(self.address(index, 0), (self.functor.formula)(inputs));
        }
    }
}
