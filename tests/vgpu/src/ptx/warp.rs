//! Control flow in a warp: branches, calls, barriers and votes. The lanes that are furthest behind run first, so
//! that lanes which parted meet again.

use super::code::{Function, Instruction, Modifier, Opcode, Row, lanes_of, special};
use super::count::Counter;
use super::lanes::Lanes;
use super::link::Callee;
use std::cell::RefCell;
use std::collections::HashMap;

/// What the warps of a block share.
pub struct Block {
    pub shared: u64,
    pub device: i32,
    pub live_threads: u32,
    pub barriers: [Barrier; 16],
    /// For a block that `VGPU_SLOW_BLOCKS` names: whether one of its warps is about to store data.
    pub wants_rest: Option<bool>,
    pub rests_until: Option<std::time::Instant>,
}

#[derive(Clone, Copy, Default)]
pub struct Barrier {
    arrived: u32,
    /// None: every thread that hasn't exited.
    expected: Option<u32>,
    /// How often it has opened.
    round: u64,
}

/// A warp's registers and locals in one function. Device code doesn't recurse, so one is enough.
struct Frame {
    registers: Vec<Row>,
    locals: Vec<u128>,
}

thread_local! {
    /// Frames of finished warps, by function: NCCL's take megabytes.
    static SPARE_FRAMES: RefCell<HashMap<usize, Vec<Frame>>> = RefCell::default();
}

#[derive(Clone, Copy)]
struct Place {
    function: &'static Function,
    next: usize,
}

pub struct Warp {
    specials: [Row; special::COUNT as usize],
    frames: HashMap<usize, Frame>,
    places: [Place; 32],
    callers: [Vec<Place>; 32],
    live: u32,
    /// Lanes at a barrier, and for each the barrier and the round.
    at_barrier: u32,
    awaited: [(usize, u64); 32],
    /// Lanes at a vote or a warp barrier.
    at_vote: u32,
    /// In a slow block: it has had the rest before its next store.
    has_rested: bool,
    pub counter: Option<Box<Counter>>,
}

/// Flags, counters and probes are stored by a few lanes.
fn stores_data(instruction: &Instruction, mask: u32) -> bool {
    mask.count_ones() >= 16 && instruction.has(Modifier::Global)
}

impl Block {
    fn open_full_barriers(&mut self) {
        for barrier in &mut self.barriers {
            if barrier.arrived > 0 && barrier.arrived >= barrier.expected.unwrap_or(self.live_threads) {
                *barrier = Barrier { round: barrier.round + 1, ..Barrier::default() };
            }
        }
    }
}

impl Warp {
    pub fn new(kernel: &'static Function, specials: [Row; special::COUNT as usize], live: u32) -> Warp {
        let (places, callers) = ([Place { function: kernel, next: 0 }; 32], Default::default());
        Warp {
            specials,
            frames: HashMap::new(),
            places,
            callers,
            live,
            at_barrier: 0,
            awaited: [(0, 0); 32],
            at_vote: 0,
            has_rested: false,
            counter: Counter::if_wanted(),
        }
    }

    fn frame(&mut self, function: &Function) -> &mut Frame {
        self.frames.entry(function.index).or_insert_with(|| {
            let spare = SPARE_FRAMES.with_borrow_mut(|spare| spare.get_mut(&function.index).and_then(Vec::pop));
            let mut frame = spare.unwrap_or_else(|| Frame {
                registers: vec![[0; 32]; function.registers as usize],
                locals: vec![0; 2 * function.locals_size],
            });
            frame.registers[..self.specials.len()].copy_from_slice(&self.specials);
            let locals = frame.locals.as_mut_ptr() as usize;
            frame.registers[special::LOCALS as usize] =
                std::array::from_fn(|lane| (locals + lane * function.locals_size) as u64);
            frame
        })
    }

    fn lanes<'a>(
        &'a mut self,
        function: &Function,
        instruction: &'a Instruction,
        mask: u32,
        block: &Block,
    ) -> Lanes<'a> {
        Lanes {
            registers: &mut self.frame(function).registers,
            instruction,
            mask,
            shared: block.shared,
            device: block.device,
        }
    }

    /// Runs until every lane waits or polls, and says whether any did more than poll.
    pub fn run(&mut self, block: &mut Block) -> bool {
        let (mut progress, mut polling, mut yielded) = (false, 0, 0);
        let waiting = self.at_barrier;
        for lane in lanes_of(self.at_barrier) {
            let (barrier, round) = self.awaited[lane];
            self.at_barrier &= !(u32::from(block.barriers[barrier].round != round) << lane);
        }
        let released = waiting & !self.at_barrier;
        let is_slow = block.wants_rest.is_some();
        let mut has_rested = self.has_rested;
        while let Some((group, meet_at)) = self.hindmost(self.live & !self.at_barrier & !self.at_vote & !yielded) {
            let Place { function, mut next } = self.places[group.trailing_zeros() as usize];
            let first = next;
            let mut lanes = self.lanes(function, &function.code[next], group, block);
            let stop = loop {
                let instruction = &function.code[next];
                next += 1;
                (lanes.instruction, lanes.mask) = (instruction, guarded(instruction, group, lanes.registers));
                if lanes.mask != 0 {
                    match instruction.opcode {
                        // Warps leave a barrier together. NCCL before 2.22 counts on the others' reads coming before this.
                        Opcode::St if released & lanes.mask != 0 && !instruction.has(Modifier::Local) => {
                            (next, progress, yielded) = (next - 1, true, yielded | released);
                            break None;
                        }
                        Opcode::St if is_slow && !has_rested && stores_data(instruction, lanes.mask) => {
                            (next, yielded, has_rested) = (next - 1, u32::MAX, true);
                            block.wants_rest = Some(true);
                            break None;
                        }
                        Opcode::St if !instruction.has(Modifier::Local) => {
                            has_rested = false;
                            (progress, polling) = (true, polling & !lanes.mask)
                        }
                        Opcode::Ld if instruction.polls() => polling |= lanes.mask,
                        Opcode::Mbarrier if instruction.has(Modifier::Try_wait) => polling |= lanes.mask,
                        _ => {}
                    }
                    if !lanes.execute() {
                        break Some((instruction, lanes.mask));
                    }
                }
                if Some(next) == meet_at {
                    break None;
                }
            };
            lanes_of(group).for_each(|lane| self.places[lane].next = next);
            if let Some(counter) = &mut self.counter {
                counter.add(function, first..next, group);
            }
            let Some((instruction, mask)) = stop else { continue };
            match instruction.opcode {
                Opcode::Bra => {
                    let target = instruction.operands[0].offset as usize;
                    lanes_of(mask).for_each(|lane| self.places[lane].next = target);
                    if target < next && mask & polling != 0 {
                        yielded |= mask;
                    }
                    continue;
                }
                Opcode::Vote | Opcode::Shfl | Opcode::Match | Opcode::Elect => {
                    self.vote(function, instruction, mask, block);
                    continue;
                }
                Opcode::Bar if instruction.has(Modifier::Warp) => self.vote(function, instruction, mask, block),
                Opcode::Bar | Opcode::Barrier => self.barrier(function, instruction, mask, block),
                Opcode::Call => self.call(function, instruction, mask, block),
                Opcode::Ret | Opcode::Exit => self.leave(function, instruction, mask, block),
                _ => lacks!("the instruction {} in {}", instruction.text, function.name),
            }
            progress = true;
        }
        self.has_rested = has_rested;
        progress
    }

    /// The lanes of `ready` that are furthest behind, and the next place in their function where others wait.
    fn hindmost(&self, ready: u32) -> Option<(u32, Option<usize>)> {
        let order = |lane: usize| {
            (usize::MAX - self.callers[lane].len(), self.places[lane].function.index, self.places[lane].next)
        };
        let least = lanes_of(ready).map(order).min()?;
        let group = lanes_of(ready).filter(|&lane| order(lane) == least).map(|lane| 1 << lane).sum::<u32>();
        let others = lanes_of(ready & !group).map(order).filter(|other| other.1 == least.1);
        Some((group, others.map(|other| other.2).min()))
    }

    fn call(&mut self, caller: &Function, instruction: &Instruction, mask: u32, block: &Block) {
        for lane in lanes_of(mask) {
            let lanes = self.lanes(caller, instruction, mask, block);
            let values: Vec<u64> =
                (instruction.results..instruction.operands.len()).map(|n| lanes.get(n, lane)).collect();
            // SAFETY: the linker makes every function pointer the address of a leaked `Callee`.
            let callee = unsafe { (values[0] as *const Callee).as_ref() };
            let function = callee.unwrap_or_else(|| lacks!("{} calls a null pointer", caller.name)).function();
            let locals = self.frame(function).registers[special::LOCALS as usize][lane] as usize;
            for (slot, &from) in function.parameters.iter().zip(&values[1..]) {
                // SAFETY: both are parameters of this size, in live frames.
                unsafe { std::ptr::copy(from as *const u8, (locals + slot.offset) as *mut u8, slot.size) };
            }
            self.callers[lane].push(std::mem::replace(&mut self.places[lane], Place { function, next: 0 }));
        }
    }

    fn leave(&mut self, function: &Function, instruction: &Instruction, mask: u32, block: &mut Block) {
        for lane in lanes_of(mask) {
            let Some(caller) = self.callers[lane].pop().filter(|_| instruction.opcode == Opcode::Ret) else {
                self.live &= !(1 << lane);
                block.live_threads -= 1;
                continue;
            };
            self.places[lane] = caller;
            if let Some(slot) = function.result {
                let from = self.frame(function).registers[special::LOCALS as usize][lane] as usize + slot.offset;
                let to = self.lanes(caller.function, &caller.function.code[caller.next - 1], mask, block).get(0, lane);
                // SAFETY: as in `call`.
                unsafe { std::ptr::copy(from as *const u8, to as *mut u8, slot.size) };
            }
        }
        block.open_full_barriers();
    }

    fn barrier(&mut self, function: &Function, instruction: &Instruction, mask: u32, block: &mut Block) {
        // `barrier.red`, with `or` or `popc`, has a result before the barrier's name, and a vote at the end.
        let reduces = instruction.has(Modifier::Red);
        for lane in lanes_of(mask) {
            let mut lanes = self.lanes(function, instruction, mask, block);
            let (first, count) = (usize::from(reduces), instruction.operands.len());
            if reduces {
                if !(instruction.has(Modifier::Or) || instruction.has(Modifier::Popc))
                    || lanes.predicate(count - 1, lane)
                {
                    lacks!("{} with a vote that counts, in {}", instruction.text, function.name);
                }
                lanes.set(0, lane, 0);
            }
            let name = lanes.get(first, lane) as usize & 15;
            let barrier = &mut block.barriers[name];
            barrier.expected = (count - 2 * first > 1).then(|| lanes.get(first + 1, lane) as u32);
            barrier.arrived += 1;
            self.awaited[lane] = (name, barrier.round);
        }
        if !instruction.has(Modifier::Arrive) {
            self.at_barrier |= mask;
        }
        block.open_full_barriers();
    }

    /// Parks lanes at a vote or a warp barrier, and releases them when all that its mask names have come.
    fn vote(&mut self, function: &Function, instruction: &Instruction, mask: u32, block: &Block) {
        self.at_vote |= mask;
        let (parked, live) = (self.at_vote, self.live);
        let mut lanes = self.lanes(function, instruction, mask, block);
        let members = lanes.get(instruction.operands.len() - 1, mask.trailing_zeros() as usize) as u32 & live;
        if members & !parked != 0 {
            return;
        }
        if instruction.opcode == Opcode::Vote {
            let ayes: u32 = lanes_of(members).map(|lane| u32::from(lanes.predicate(1, lane)) << lane).sum();
            let outcome = match instruction.has(Modifier::Ballot) {
                true => ayes,
                false => u32::from(if instruction.has(Modifier::Any) { ayes != 0 } else { ayes == members }),
            };
            lanes_of(members).for_each(|lane| lanes.set(0, lane, outcome.into()));
        } else if instruction.opcode != Opcode::Bar {
            super::exchange::execute(&mut lanes, members);
        }
        self.at_vote &= !members;
    }
}

impl Drop for Warp {
    fn drop(&mut self) {
        SPARE_FRAMES.with_borrow_mut(|spare| {
            self.frames.drain().for_each(|(index, frame)| spare.entry(index).or_default().push(frame))
        });
    }
}

#[inline(always)]
fn guarded(instruction: &Instruction, group: u32, registers: &[Row]) -> u32 {
    let Some(guard) = instruction.guard else { return group };
    let row = &registers[guard.register as usize];
    let set: u32 = (0..32).map(|lane| (row[lane] as u32 & 1) << lane).sum();
    group & if guard.negated { !set } else { set }
}
