//! Finds where a function spins, from its code alone, so that counts of instructions don't depend on timing.
//!
//! A wait begins after a branch on a polled value, and ends where the branch's two ways meet again. Between those
//! places the code must loop, poll, and do nothing that another block could see. So every wait costs what it would if
//! the value were there at once: one pass of a `do` loop, and only the test of a `while` loop.

use super::code::{Function, Instruction, Modifier, Opcode};
use std::collections::BTreeSet;

/// For each instruction, the place where the wait that it begins ends.
pub fn wait_ends(function: &Function) -> Vec<Option<usize>> {
    let code = &function.code;
    let polled = polled_registers(function);
    let meetings = post_dominators(code);
    let end_of_wait = |at: usize| {
        let is_on_polled = code[at].opcode == Opcode::Bra && polled[code[at].guard?.register as usize];
        meetings[at].filter(|&end| is_on_polled && only_spins(code, at, end))
    };
    (0..code.len()).map(end_of_wait).collect()
}

fn computes_registers(instruction: &Instruction) -> bool {
    use Opcode::*;
    !matches!(instruction.opcode, Ld | St | Atom | Red | Bra | Call | Bar | Barrier | Nanosleep)
}

/// Whether each register may hold a polled value, or one that was computed from it.
fn polled_registers(function: &Function) -> Vec<bool> {
    let mut polled = vec![false; function.registers as usize];
    let mut has_grown = true;
    while std::mem::take(&mut has_grown) {
        for instruction in &function.code {
            let (results, sources) = instruction.operands.split_at(instruction.results);
            let passes_on =
                computes_registers(instruction) && sources.iter().any(|source| polled[source.register as usize]);
            if instruction.polls() || passes_on {
                for result in results {
                    has_grown |= !std::mem::replace(&mut polled[result.register as usize], true);
                }
            }
        }
    }
    polled
}

/// The places that can follow an instruction. `code.len()` stands for leaving the function.
fn successors(code: &[Instruction], at: usize) -> impl Iterator<Item = usize> {
    let instruction = &code[at];
    let jump = match instruction.opcode {
        Opcode::Bra => Some(instruction.operands[0].offset as usize),
        Opcode::Ret | Opcode::Exit => Some(code.len()),
        _ => None,
    };
    let next = (jump.is_none() || instruction.guard.is_some()).then_some(at + 1);
    jump.into_iter().chain(next)
}

/// The places from which the function can be left, each after one of its successors.
fn backwards_from_exit(code: &[Instruction]) -> Vec<usize> {
    let mut predecessors = vec![Vec::new(); code.len() + 1];
    for at in 0..code.len() {
        for next in successors(code, at) {
            predecessors[next].push(at);
        }
    }
    let mut order = Vec::new();
    let mut is_seen = vec![false; code.len() + 1];
    let mut pending = vec![code.len()];
    while let Some(at) = pending.pop() {
        if !std::mem::replace(&mut is_seen[at], true) {
            order.push(at);
            pending.extend(&predecessors[at]);
        }
    }
    order
}

/// For each instruction, the nearest place that every way out of the function passes, by the iteration of Cooper,
/// Harvey and Kennedy.
fn post_dominators(code: &[Instruction]) -> Vec<Option<usize>> {
    let order = backwards_from_exit(code);
    let mut position = vec![0; code.len() + 1];
    for (index, &at) in order.iter().enumerate() {
        position[at] = index;
    }
    let mut nearest = vec![None; code.len() + 1];
    nearest[code.len()] = Some(code.len());
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        for &at in &order[1..] {
            let known = successors(code, at).filter(|&next| nearest[next].is_some());
            let common = known.reduce(|mut one, mut other| {
                while one != other {
                    let later = if position[one] > position[other] { &mut one } else { &mut other };
                    *later = nearest[*later].expect("a known place leads to known places");
                }
                one
            });
            has_changed |= std::mem::replace(&mut nearest[at], common) != common;
        }
    }
    nearest
}

/// A store to shared memory is not work, since NCCL's waits note an abort there.
fn is_work(instruction: &Instruction) -> bool {
    match instruction.opcode {
        Opcode::St => !instruction.has(Modifier::Shared) && !instruction.has(Modifier::Local),
        Opcode::Bar | Opcode::Barrier => !instruction.has(Modifier::Warp),
        Opcode::Atom | Opcode::Red | Opcode::Call | Opcode::Ret | Opcode::Exit => true,
        _ => false,
    }
}

fn only_spins(code: &[Instruction], branch: usize, end: usize) -> bool {
    let mut between = BTreeSet::new();
    let mut pending: Vec<usize> = successors(code, branch).collect();
    while let Some(at) = pending.pop() {
        if at != end && between.insert(at) {
            if is_work(&code[at]) {
                return false;
            }
            pending.extend(successors(code, at));
        }
    }
    let loops = between.iter().any(|&at| successors(code, at).any(|next| next <= at && next != end));
    loops && between.iter().any(|&at| code[at].polls())
}
