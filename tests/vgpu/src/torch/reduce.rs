//! Reductions: sums, means, norms, extremes and variances. The kernel's one argument is a `ReduceOp`.

use super::cxx::{Layout, Object, Type};
use super::functor::{maximum, minimum};
use super::offsets::Offsets;
use super::tensor::{Address, Dtype};
use super::{Call, Work};

/// `ReduceConfig`. Its first words are the size of the accumulator, the inputs of each result, and the results.
const CONFIG: Layout = Layout { size: 64, alignment: 4 };
/// The source, two destinations, and the rest of `ReduceOp`.
const POINTERS: Layout = Layout { size: 64, alignment: 8 };
/// Where the number of destinations is, from the first pointer.
const DESTINATION_COUNT: usize = 60;

/// Computes the result from all its inputs.
type Reduction = Box<dyn Fn(&[f64]) -> f64 + Send + Sync>;

struct Operation {
    accumulator: Layout,
    first: Reduction,
    /// For the second destination, with its type.
    second: Option<(Dtype, Reduction)>,
}

pub fn prepare(call: &Call) -> Option<Work> {
    if call.kernel.name() != "reduce_kernel" {
        return None;
    }
    let whole = call.object(0, 2)?;
    let input_dtype = whole.of.argument(0)?.dtype()?;
    let result_dtype = whole.of.argument(3)?.dtype()?;
    let operations = Object { of: whole.of.argument(1)?, address: whole.address };
    let Operation { accumulator, first, second } = operation(operations)?;

    let mut layout = operations.of.layout()?;
    let mut next_member = |member| whole.address.plus(layout.append(member));
    next_member(accumulator);
    let [accumulator_size, inputs, results] = next_member(CONFIG).read::<[u32; 3]>().map(|word| word as usize);
    if accumulator_size != accumulator.size {
        return None;
    }
    let input_offsets = Offsets::read(next_member(Layout { size: Offsets::size(1), alignment: 4 }), 1);
    // For each result, its own place and that of its first input.
    let result_offsets = Offsets::read(next_member(Layout { size: Offsets::size(2), alignment: 4 }), 2);
    let pointers = next_member(POINTERS);
    let [source, destination, second_destination] = pointers.read::<[Address; 3]>();
    let second = second.filter(|_| pointers.plus(DESTINATION_COUNT).read::<u32>() == 2);

    Some(Box::new(move || {
        for result in 0..results {
            let start = source.plus(result_offsets.get(result, 1));
            let values: Vec<f64> =
                (0..inputs).map(|input| input_dtype.load(start.plus(input_offsets.get(input, 0)))).collect();
            let offset = result_offsets.get(result, 0);
            result_dtype.store(destination.plus(offset), first(&values));
            if let Some((dtype, second)) = &second {
                dtype.store(second_destination.plus(offset / result_dtype.size() * dtype.size()), second(&values));
            }
        }
    }))
}

fn operation(operations: Object) -> Option<Operation> {
    let of = operations.of;
    // The accumulator of the operations that find an index is a pair of a value and an index.
    let pair = Layout { size: 16, alignment: 8 };
    let constants = operations.numbers()?;
    let first: Reduction = match (of.name(), constants.as_slice()) {
        ("func_wrapper_t", []) => return combination(of.argument(1)?),
        ("ArgMaxOps", []) => {
            return Some(Operation { accumulator: pair, first: Box::new(index_of_largest), second: None });
        }
        ("MaxOps", []) => {
            let index: Reduction = Box::new(index_of_largest);
            return Some(Operation { accumulator: pair, first: Box::new(largest), second: Some((Dtype::Long, index)) });
        }
        ("WelfordOps", &[correction, root]) => return variance(of, correction, root != 0.0),
        ("MeanOps", &[factor]) => Box::new(move |values| values.iter().sum::<f64>() * factor),
        ("NormOneOps", []) => Box::new(|values| norm(values, 1.0)),
        ("NormTwoOps", []) => Box::new(|values| norm(values, 2.0)),
        ("NormOps", &[order]) => Box::new(move |values| norm(values, order)),
        _ => return None,
    };
    Some(Operation { accumulator: of.argument(1)?.layout()?, first, second: None })
}

/// A reduction that is a function of two values.
fn combination(function: Type) -> Option<Operation> {
    let first: Reduction = match function.lambda().map_or(function, |lambda| lambda.function).name() {
        "sum_functor" | "ReductionAddOp" => Box::new(|values| values.iter().sum()),
        "MaxNanFunctor" => Box::new(largest),
        "MinNanFunctor" => Box::new(|values| values.iter().copied().fold(f64::INFINITY, minimum)),
        "and_kernel_cuda" => Box::new(|values| values.iter().all(|value| *value != 0.0).into()),
        "or_kernel_cuda" => Box::new(|values| values.iter().any(|value| *value != 0.0).into()),
        _ => return None,
    };
    Some(Operation { accumulator: function.parameter(0)?.layout()?, first, second: None })
}

fn variance(of: Type, correction: f64, take_root: bool) -> Option<Operation> {
    let first = move |values: &[f64]| {
        let mean = mean(values);
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        let variance = squares / (values.len() as f64 - correction);
        if take_root { variance.sqrt() } else { variance }
    };
    // The accumulator has a mean, a sum of squares and the count twice.
    let number = of.argument(1)?.layout()?;
    let accumulator = Layout { size: 4 * number.size, alignment: number.alignment };
    Some(Operation { accumulator, first: Box::new(first), second: Some((of.argument(0)?.dtype()?, Box::new(mean))) })
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn norm(values: &[f64], order: f64) -> f64 {
    values.iter().map(|value| value.abs().powf(order)).sum::<f64>().powf(order.recip())
}

pub fn largest(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::NEG_INFINITY, maximum)
}

fn index_of_largest(values: &[f64]) -> f64 {
    let largest = largest(values);
    values.iter().position(|value| *value == largest || value.is_nan()).unwrap_or_default() as f64
}
