//! Runs a kernel. All its blocks are resident at once, and their warps take turns on the stream's thread.

use super::code::{Function, special};
use super::count::Tally;
use super::link::DYNAMIC_SHARED;
use super::warp::{Block, Warp};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// How long a kernel that only polls leaves the core to its peers.
const IDLE: Duration = Duration::from_micros(100);
/// After so many it seldom rests, since NCCL looks for an abort only once in a million polls.
const PATIENT_PASSES: u64 = 25_000;
/// Shared memory starts as rubbish, as it does on a GPU.
const RUBBISH: u128 = u128::from_ne_bytes([0xcd; 16]);

/// A bit for each block that rests before its warps store data, and how many microseconds it rests.
static SLOW_BLOCKS: LazyLock<i32> = LazyLock::new(|| crate::device::setting("VGPU_SLOW_BLOCKS", 0));
static REST_MICROS: LazyLock<i32> = LazyLock::new(|| crate::device::setting("VGPU_SLOW_US", 100_000));

pub struct Shape {
    blocks: u32,
    threads: u32,
    shared_bytes: usize,
}

impl Shape {
    pub fn new(grid: [u32; 3], block: [u32; 3], shared_bytes: usize) -> Shape {
        if grid[1..] != [1, 1] || block[1..] != [1, 1] {
            lacks!("launches with more than one dimension");
        }
        Shape { blocks: grid[0], threads: block[0], shared_bytes }
    }
}

pub enum Arguments<'a> {
    /// A pointer to each.
    Each(*const *const u8),
    Packed(&'a [u8]),
}

pub struct Launch {
    kernel: &'static Function,
    shape: Shape,
    arguments: Vec<u128>,
}

impl Launch {
    pub unsafe fn new(kernel: &'static Function, shape: Shape, given: Arguments) -> Launch {
        let size = kernel.parameters.last().map_or(0, |slot| slot.offset + slot.size);
        let mut arguments = vec![0u128; size.div_ceil(16)];
        let buffer = arguments.as_mut_ptr().cast::<u8>();
        // SAFETY: the buffer holds every parameter, and the caller passed one value of the right size for each.
        unsafe {
            match given {
                Arguments::Packed(bytes) => std::ptr::copy(bytes.as_ptr(), buffer, bytes.len().min(size)),
                Arguments::Each(each) => {
                    for (n, slot) in kernel.parameters.iter().enumerate() {
                        std::ptr::copy(*each.add(n), buffer.add(slot.offset), slot.size);
                    }
                }
            }
        }
        Launch { kernel, shape, arguments }
    }

    pub fn run(&self, device: i32) {
        let Shape { blocks, threads, shared_bytes } = self.shape;
        let mut memories = vec![vec![RUBBISH; (DYNAMIC_SHARED + shared_bytes).div_ceil(16)]; blocks as usize];
        let mut resident = Vec::new();
        let mut grid_barrier = [0u32; 2];
        let grid = grid_barrier.as_mut_ptr() as u64;
        for (index, memory) in memories.iter_mut().enumerate() {
            let warps: Vec<Warp> = (0..threads).step_by(32).map(|first| self.warp(grid, index as u64, first)).collect();
            let shared = memory.as_mut_ptr() as u64;
            let wants_rest = (SLOW_BLOCKS.unbounded_shr(index as u32) & 1 != 0).then_some(false);
            let barriers = Default::default();
            resident.push((
                Block { shared, device, live_threads: threads, barriers, wants_rest, rests_until: None },
                warps,
            ));
        }
        let mut idle_passes = 0u64;
        let mut tally = Tally::default();
        while !resident.is_empty() {
            let mut progress = false;
            for (block, warps) in &mut resident {
                if block.rests_until.is_some_and(|until| Instant::now() < until) {
                    continue;
                }
                warps.iter_mut().for_each(|warp| progress |= warp.run(block));
                if block.wants_rest == Some(true) {
                    block.wants_rest = Some(false);
                    block.rests_until = Some(Instant::now() + Duration::from_micros(*REST_MICROS as u64));
                }
            }
            for (_, warps) in resident.extract_if(.., |(block, _)| block.live_threads == 0) {
                warps.iter().filter_map(|warp| warp.counter.as_deref()).for_each(|counter| tally.add(counter));
            }
            idle_passes = if progress { 0 } else { idle_passes + 1 };
            if !progress && (idle_passes < PATIENT_PASSES || idle_passes.is_multiple_of(200)) {
                std::thread::sleep(IDLE);
            }
        }
        tally.write(device, self.kernel.name);
    }

    fn warp(&self, grid: u64, block: u64, first_thread: u32) -> Warp {
        let mut specials = [[0; 32]; special::COUNT as usize];
        specials[special::THREAD as usize] = std::array::from_fn(|lane| u64::from(first_thread) + lane as u64);
        specials[special::THREADS as usize] = [self.shape.threads.into(); 32];
        specials[special::BLOCK as usize] = [block; 32];
        specials[special::BLOCKS as usize] = [self.shape.blocks.into(); 32];
        specials[special::LANE as usize] = std::array::from_fn(|lane| lane as u64);
        specials[special::LOWER_LANES as usize] = std::array::from_fn(|lane| (1 << lane) - 1);
        specials[special::GRID_HIGH as usize] = [grid >> 32; 32];
        specials[special::GRID_LOW as usize] = [grid & u64::from(u32::MAX); 32];
        specials[special::ARGUMENTS as usize] = [self.arguments.as_ptr() as u64; 32];
        Warp::new(self.kernel, specials, !u32::MAX.unbounded_shl(self.shape.threads - first_thread))
    }
}
