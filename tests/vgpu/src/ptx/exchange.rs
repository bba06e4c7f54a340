//! Instructions in which the lanes of a warp read each other's registers.

use super::code::{Modifier, Opcode, lanes_of};
use super::lanes::Lanes;

/// All of `members` have come to the instruction.
pub fn execute(lanes: &mut Lanes, members: u32) {
    let instruction = lanes.instruction;
    // The first operand after the result, which may come with a predicate.
    let input = instruction.results;
    let values: [u64; 32] = std::array::from_fn(|lane| lanes.get(input, lane));
    for lane in lanes_of(members) {
        let (result, predicate) = match instruction.opcode {
            Opcode::Shfl => {
                let source = source_lane(lanes, lane, lanes.get(input + 1, lane), lanes.get(input + 2, lane));
                (values[source.unwrap_or(lane)], source.is_some())
            }
            Opcode::Match if instruction.has(Modifier::Any) => {
                let is_equal = |&other: &usize| instruction.kind.extend(values[other] ^ values[lane]) == 0;
                (lanes_of(members).filter(is_equal).map(|other| 1 << other).sum(), true)
            }
            Opcode::Elect => (members.trailing_zeros().into(), lane as u32 == members.trailing_zeros()),
            _ => lacks!("the instruction {}", instruction.text),
        };
        lanes.set(0, lane, result);
        if input == 2 {
            lanes.set(1, lane, predicate.into());
        }
    }
}

/// None if it is outside the lane's segment. `limits` has the segment's mask above its last lane, or for `up` its first.
fn source_lane(lanes: &Lanes, lane: usize, by: u64, limits: u64) -> Option<usize> {
    let has = |modifier| lanes.instruction.has(modifier);
    let by = by as usize & 31;
    let segment = limits as usize >> 8 & 31;
    let bound = lane & segment | limits as usize & 31 & !segment;
    if has(Modifier::Up) {
        return lane.checked_sub(by).filter(|&source| source >= bound);
    }
    let source = if has(Modifier::Down) {
        lane + by
    } else if has(Modifier::Bfly) {
        lane ^ by
    } else {
        lane & segment | by & !segment
    };
    (source <= bound).then_some(source)
}
