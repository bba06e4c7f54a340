//! Bulk copies between global and shared memory, and the barriers in shared memory that count their bytes. A copy is
//! complete as soon as it is issued.

use super::code::lanes_of;
use super::lanes::Lanes;

/// PTX leaves the layout of these 8 bytes open.
#[repr(C)]
struct Barrier {
    pending_bytes: i32,
    pending_arrivals: u16,
    /// The arrivals of each phase, below `ODD_PHASE`.
    arrivals_and_phase: u16,
}

const ODD_PHASE: u16 = 1 << 15;

impl Barrier {
    fn count(&mut self, arrivals: u16, bytes: i32) {
        self.pending_arrivals -= arrivals;
        self.pending_bytes += bytes;
        if self.pending_arrivals == 0 && self.pending_bytes == 0 {
            self.pending_arrivals = self.arrivals_and_phase & !ODD_PHASE;
            self.arrivals_and_phase ^= ODD_PHASE;
        }
    }
}

/// Returns false for an instruction that isn't known here.
pub fn execute(lanes: &mut Lanes) -> bool {
    // SAFETY: device memory is this process's memory, so a bad address faults as it would on a GPU. One thread runs all
    // of a block's warps.
    lanes_of(lanes.mask).all(|lane| unsafe { execute_in(lanes, lane) })
}

unsafe fn execute_in(lanes: &mut Lanes, lane: usize) -> bool {
    let is = |start| lanes.instruction.text.starts_with(start);
    let word = |operand| lanes.get(operand, lane) as u32;
    let global = |operand| lanes.get(operand, lane) as *mut u8;
    let shared = |operand| (lanes.shared + u64::from(word(operand))) as *mut u8;
    // SAFETY: see `execute`.
    let barrier = |operand| unsafe { &mut *shared(operand).cast::<Barrier>() };
    // SAFETY: likewise.
    let copy = |to, from| unsafe { std::ptr::copy(from, to, word(2) as usize) };
    if is("cp.async.bulk.global.shared") {
        copy(global(0), shared(1));
    } else if is("cp.async.bulk.shared::cluster.global.mbarrier") {
        copy(shared(0), global(1));
        barrier(3).count(0, -(word(2) as i32));
    } else if is("mbarrier.init") {
        *barrier(0) =
            Barrier { pending_bytes: 0, pending_arrivals: word(1) as u16, arrivals_and_phase: word(1) as u16 };
    } else if is("mbarrier.arrive.expect_tx") {
        barrier(1).count(1, word(2) as i32);
    } else if is("mbarrier.try_wait.parity") {
        let has_passed = (barrier(1).arrivals_and_phase & ODD_PHASE != 0) != (word(2) & 1 != 0);
        lanes.set(0, lane, has_passed.into());
    } else {
        return is("cp.async.bulk.commit_group") || is("cp.async.bulk.wait_group");
    }
    true
}
