//! Random numbers and dropout. They follow from PyTorch's seed, but are not the numbers that a GPU would draw.

use super::offsets::{Offsets, TensorInfo};
use super::tensor::{Address, Dtype};
use super::{Call, Work};
use std::f64::consts::TAU;

/// `PhiloxCudaState`. In a graph the seed and the offset are pointers, since they change between replays.
#[derive(Clone, Copy)]
#[repr(C)]
struct State {
    seed: u64,
    offset: u64,
    offset_in_graph: u64,
    captured: bool,
}

/// SplitMix64.
struct Generator(u64);

type Distribution = Box<dyn Fn(&mut Generator) -> f64 + Send + Sync>;

impl Generator {
    fn new(state: State) -> Generator {
        // SAFETY: PyTorch keeps both numbers for as long as the graph.
        let value = |word: u64| if state.captured { unsafe { Address::new(word as usize) }.read() } else { word };
        let seed = Generator(value(state.seed)).bits();
        Generator(Generator(seed ^ (value(state.offset) + state.offset_in_graph)).bits())
    }

    fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// From 0 to below 1, also once it is rounded to a float.
    fn uniform(&mut self) -> f64 {
        (self.bits() >> (u64::BITS - f32::MANTISSA_DIGITS)) as f64 / f64::from(1 << f32::MANTISSA_DIGITS)
    }

    /// By the method of Box and Muller.
    fn normal(&mut self) -> f64 {
        (-2.0 * (1.0 - self.uniform()).ln()).sqrt() * (TAU * self.uniform()).cos()
    }
}

pub fn prepare(call: &Call) -> Option<Work> {
    match call.kernel.name() {
        "distribution_elementwise_grid_stride_kernel" => draw(call),
        "fused_dropout_kernel" | "fused_dropout_kernel_vec" => dropout(call),
        _ => None,
    }
}

/// The last argument is a lambda. It holds the result and its stride, or the offsets and the result, and then the
/// lambda that shapes the distribution.
fn draw(call: &Call) -> Option<Work> {
    let count: usize = call.argument(0);
    let state = call.argument(1);
    let store = call.object(3, 3)?;
    let dtype = store.of.lambda()?.function.argument(0)?.dtype()?;
    let [first, second, shape] = store.members()?[..] else { return None };
    let (result, offsets): (Address, Offsets) = match first.of.name() {
        "OffsetCalculator" => (second.address.read(), Offsets::read(first.address, 1)),
        _ => (first.address.read(), Offsets::one_dimension(count, vec![second.address.read::<u32>() as usize])),
    };
    let distribution: Distribution = match (shape.of.lambda()?.function.name(), shape.numbers()?.as_slice()) {
        ("normal_kernel", &[mean, deviation]) => Box::new(move |generator| mean + deviation * generator.normal()),
        ("uniform_kernel", &[range, from, _]) => Box::new(move |generator| from + range * generator.uniform()),
        ("random_from_to_kernel", &[range, from]) => {
            Box::new(move |generator| from + (generator.bits() % range as u64) as f64)
        }
        _ => return None,
    };
    Some(Box::new(move || {
        let mut generator = Generator::new(state);
        for index in 0..count {
            dtype.store(result.plus(offsets.get(index, 0)), distribution(&mut generator));
        }
    }))
}

/// The first three arguments are the input, the result and the mask, which has the result's shape.
fn dropout(call: &Call) -> Option<Work> {
    let dtype = call.kernel.argument(0)?.dtype()?;
    let input = call.tensor(0, dtype);
    let result = call.tensor(1, dtype);
    let mask = call.tensor(2, Dtype::Bool);
    let [input_shape, result_shape] = [0, 1].map(|index| call.argument::<TensorInfo>(index));
    let count = call.count(3);
    let kept_share = dtype.for_arithmetic().load(call.address(4));
    let state = call.argument(5);
    Some(Box::new(move || {
        let mut generator = Generator::new(state);
        for index in 0..count {
            let kept = f64::from(generator.uniform() < kept_share);
            mask.set(result_shape.offset(index), kept);
            result.set(result_shape.offset(index), input.get(input_shape.offset(index)) * kept / kept_share);
        }
    }))
}
