//! Instructions that each lane executes by itself: arithmetic and memory.

use super::code::{Instruction, Modifier, Opcode, Row, Type, lanes_of, special};
use std::sync::atomic::{AtomicU32, Ordering, fence};

/// The lanes of a warp that execute one instruction.
pub struct Lanes<'a> {
    pub registers: &'a mut [Row],
    pub instruction: &'a Instruction,
    pub mask: u32,
    /// The address of the block's shared memory.
    pub shared: u64,
    pub device: i32,
}

impl Lanes<'_> {
    #[inline(always)]
    pub fn get(&self, operand: usize, lane: usize) -> u64 {
        let operand = self.instruction.operands[operand];
        self.registers[operand.register as usize][lane].wrapping_add(operand.offset)
    }

    pub fn predicate(&self, operand: usize, lane: usize) -> bool {
        (self.get(operand, lane) & 1 != 0) != self.instruction.operands[operand].negated
    }

    #[inline(always)]
    pub fn set(&mut self, operand: usize, lane: usize, value: u64) {
        self.registers[self.instruction.operands[operand].register as usize][lane] = value;
    }

    /// Sets the first operand from the next `N`.
    #[inline(always)]
    fn map<const N: usize>(&mut self, function: impl Fn([u64; N]) -> u64) {
        let operands = &self.instruction.operands;
        let sources: [_; N] =
            std::array::from_fn(|n| (&self.registers[operands[n + 1].register as usize], operands[n + 1].offset));
        let of_lane = |lane: usize| function(sources.map(|(row, offset)| row[lane].wrapping_add(offset)));
        let target = operands[0].register as usize;
        let mut row = self.registers[target];
        if self.mask == u32::MAX {
            row = std::array::from_fn(of_lane);
        } else {
            lanes_of(self.mask).for_each(|lane| row[lane] = of_lane(lane));
        }
        self.registers[target] = row;
    }

    fn map_f32<const N: usize>(&mut self, function: impl Fn([f32; N]) -> f32) {
        self.map(|bits: [u64; N]| function(bits.map(|bits| f32::from_bits(bits as u32))).to_bits().into());
    }

    /// For single and double precision. One sum or product of two `f32`, made in `f64`, rounds to the same `f32`.
    #[inline(always)]
    fn map_float(&mut self, function: impl Fn(f64, f64) -> f64) {
        if self.instruction.kind.bits == 64 {
            self.map(|[a, b]| function(f64::from_bits(a), f64::from_bits(b)).to_bits());
        } else {
            self.map_f32(|[a, b]| function(a.into(), b.into()) as f32);
        }
    }

    /// Returns false for an instruction that isn't known here.
    pub fn execute(&mut self) -> bool {
        let instruction = self.instruction;
        let kind = instruction.kind;
        let wide = |value| kind.extend(value);
        // Orders signed and unsigned values alike.
        let key = |value| kind.extend(value) ^ (u64::from(kind.signed) << 63);
        let exact = |value| if kind.signed { i128::from(wide(value) as i64) } else { i128::from(wide(value)) };
        let has = |modifier| instruction.has(modifier);
        let product = |a, b| match has(Modifier::Hi) {
            true => (exact(a).wrapping_mul(exact(b)) >> kind.bits) as u64,
            false => wide(a).wrapping_mul(wide(b)),
        };
        match instruction.opcode {
            Opcode::Add if kind.float => self.map_float(|a, b| a + b),
            Opcode::Sub if kind.float => self.map_float(|a, b| a - b),
            Opcode::Mul if kind.float => self.map_float(|a, b| a * b),
            Opcode::Min if kind.float => self.map_float(f64::min),
            Opcode::Max if kind.float => self.map_float(f64::max),
            Opcode::Fma if kind.bits == 64 => self.map(|bits| {
                let [a, b, c] = bits.map(f64::from_bits);
                a.mul_add(b, c).to_bits()
            }),
            Opcode::Fma => self.map_f32(|[a, b, c]| a.mul_add(b, c)),
            Opcode::Add => self.map(|[a, b]| a.wrapping_add(b)),
            Opcode::Sub => self.map(|[a, b]| a.wrapping_sub(b)),
            Opcode::Mul => self.map(|[a, b]| product(a, b)),
            Opcode::Mad => self.map(|[a, b, c]| product(a, b).wrapping_add(c)),
            Opcode::Div => self.map(|[a, b]| exact(a).checked_div(exact(b)).unwrap_or(-1) as u64),
            Opcode::Rem => self.map(|[a, b]| exact(a).checked_rem(exact(b)).unwrap_or(-1) as u64),
            Opcode::Min => self.map(|[a, b]| if key(a) < key(b) { a } else { b }),
            Opcode::Max => self.map(|[a, b]| if key(a) > key(b) { a } else { b }),
            Opcode::Neg => self.map(|[a]| a.wrapping_neg()),
            Opcode::Abs => self.map(|[a]| exact(a).unsigned_abs() as u64),
            Opcode::And => self.map(|[a, b]| a & b),
            Opcode::Or => self.map(|[a, b]| a | b),
            Opcode::Xor => self.map(|[a, b]| a ^ b),
            Opcode::Not => self.map(|[a]| !a),
            Opcode::Lop3 => self.map(|[a, b, c, table]| {
                let term = |row: u64| {
                    [(a, 4), (b, 2), (c, 1)]
                        .iter()
                        .fold(u64::MAX, |all, &(x, bit)| all & if row & bit != 0 { x } else { !x })
                };
                (0..8).filter(|row| table >> row & 1 != 0).fold(0, |any, row| any | term(row))
            }),
            Opcode::Shl => self.map(|[a, by]| a.unbounded_shl(by as u32)),
            Opcode::Shr if kind.signed => self.map(|[a, by]| (wide(a) as i64).unbounded_shr(by as u32) as u64),
            Opcode::Shr => self.map(|[a, by]| wide(a).unbounded_shr(by as u32)),
            Opcode::Shf => self.map(|[low, high, by]| {
                let both = high << 32 | wide(low);
                let by = if has(Modifier::Clamp) { (by as u32).min(32) } else { by as u32 & 31 };
                if has(Modifier::L) { both << by >> 32 } else { both >> by }
            }),
            Opcode::Bfi => self.map(|[field, into, at, length]| {
                let mask = (!u64::MAX.unbounded_shl(length as u32 & 255)).unbounded_shl(at as u32 & 255);
                into & !mask | field.unbounded_shl(at as u32 & 255) & mask
            }),
            Opcode::Bfe => self.map(|[a, at, length]| match length as u32 & 255 {
                0 => 0,
                bits => Type { bits: bits.min(64), ..kind }.extend(wide(a).unbounded_shr(at as u32 & 255)),
            }),
            Opcode::Bfind if !kind.signed => self.map(|[a]| match wide(a).checked_ilog2() {
                Some(bit) => u64::from(if has(Modifier::Shiftamt) { kind.bits - 1 - bit } else { bit }),
                None => u64::MAX,
            }),
            Opcode::Brev => self.map(|[a]| a.reverse_bits() >> (64 - kind.bits)),
            Opcode::Clz => self.map(|[a]| (wide(a).leading_zeros() + kind.bits - 64).into()),
            Opcode::Popc => self.map(|[a]| wide(a).count_ones().into()),
            Opcode::Prmt => self.map(|[low, high, picks]| permute(high << 32 | wide(low), picks)),
            Opcode::Setp if instruction.operands.len() == 3 => {
                let less = has(Modifier::Lt) || has(Modifier::Le) || has(Modifier::Ne);
                let equal = has(Modifier::Eq) || has(Modifier::Le) || has(Modifier::Ge);
                let greater = has(Modifier::Gt) || has(Modifier::Ge) || has(Modifier::Ne);
                self.map(|[a, b]| {
                    (less & (key(a) < key(b)) | equal & (key(a) == key(b)) | greater & (key(a) > key(b))).into()
                });
            }
            Opcode::Selp => self.map(|[a, b, first]| if first & 1 != 0 { a } else { b }),
            Opcode::Mov => self.mov(),
            Opcode::Cvt if has(Modifier::Bf16) => self.map(|[a]| to_bfloat16(a as u32)),
            Opcode::Cvt => self.map(|[a]| wide(instruction.source_kind.extend(a))),
            Opcode::Cvta => {
                let base = if has(Modifier::Shared) { self.shared } else { 0 };
                self.map(|[a]| if has(Modifier::To) { a.wrapping_sub(base) } else { a.wrapping_add(base) });
            }
            Opcode::Ld => self.load(),
            Opcode::St => self.store(),
            Opcode::Atom | Opcode::Red if kind.bits == 32 && (has(Modifier::Add) || has(Modifier::Inc)) => {
                self.atomic()
            }
            Opcode::Atom | Opcode::Red
                if kind.bits == 64 && !kind.float && (has(Modifier::Add) || has(Modifier::Max)) =>
            {
                self.atomic()
            }
            Opcode::Fence | Opcode::Membar => fence(Ordering::SeqCst),
            Opcode::Nanosleep | Opcode::Griddepcontrol => {}
            // libcu++ asks this to keep atomics off local memory, where they work here.
            Opcode::Isspacep if has(Modifier::Local) => self.map(|[]| 0),
            Opcode::Activemask => {
                let mask = self.mask;
                self.map(|[]| mask.into());
            }
            Opcode::Cp | Opcode::Mbarrier => return super::bulk::execute(self),
            _ => return false,
        }
        true
    }

    fn mov(&mut self) {
        let instruction = self.instruction;
        let parts = instruction.operands.len() - 1;
        let part = Type { bits: instruction.kind.bits / parts as u32, ..Type::default() };
        if instruction.operands[1].register == special::TIMER {
            let now = crate::device::timer(self.device);
            return self.map(|[]| now);
        } else if parts == 1 {
            return self.map(|[a]| a);
        }
        for lane in lanes_of(self.mask) {
            if instruction.results > 1 {
                let whole = self.get(parts, lane);
                (0..parts).for_each(|n| self.set(n, lane, whole >> (part.bits * n as u32)));
            } else {
                let whole = (0..parts).map(|n| part.extend(self.get(n + 1, lane)) << (part.bits * n as u32)).sum();
                self.set(0, lane, whole);
            }
        }
    }

    #[inline(always)]
    fn address(&self, operand: usize, lane: usize, size: u64) -> u64 {
        let address = self.get(operand, lane);
        if !address.is_multiple_of(size) {
            lacks!("{} at the misaligned address {address:#x}", self.instruction.text);
        }
        if self.instruction.has(Modifier::Shared) { self.shared + u64::from(address as u32) } else { address }
    }

    // LL and LL128 put a flag after the data that it vouches for. With stores in ascending order and loads in
    // descending order, whoever sees the flag sees the data.
    fn load(&mut self) {
        let (kind, count) = (self.instruction.kind, self.instruction.results);
        let size = u64::from(kind.bits / 8);
        for lane in (0..32).rev() {
            if self.mask >> lane & 1 == 0 {
                continue;
            }
            let first = self.address(count, lane, size * count as u64);
            for n in (0..count).rev() {
                let at = first + size * n as u64;
                // SAFETY: device memory is this process's memory, so a bad address faults as it would on a GPU.
                let value = unsafe {
                    match size {
                        1 => (at as *const u8).read_volatile().into(),
                        2 => (at as *const u16).read_volatile().into(),
                        4 => (at as *const u32).read_volatile().into(),
                        _ => (at as *const u64).read_volatile(),
                    }
                };
                fence(Ordering::Acquire);
                self.set(n, lane, kind.extend(value));
            }
        }
    }

    fn store(&mut self) {
        let (size, count) = (u64::from(self.instruction.kind.bits / 8), self.instruction.operands.len() - 1);
        for lane in lanes_of(self.mask) {
            let first = self.address(0, lane, size * count as u64);
            let mut n = 0;
            while n < count {
                let (at, value) = (first + size * n as u64, self.get(n + 1, lane));
                fence(Ordering::Release);
                // SAFETY: as in `load`.
                unsafe {
                    match size {
                        1 => (at as *mut u8).write_volatile(value as u8),
                        2 => (at as *mut u16).write_volatile(value as u16),
                        4 if count == 1 => (at as *mut u32).write_volatile(value as u32),
                        4 => {
                            // A GPU delivers each 8 bytes of a vector together, and the recorder relies on it.
                            n += 1;
                            (at as *mut u64).write_volatile(self.get(n + 1, lane) << 32 | u64::from(value as u32));
                        }
                        _ => (at as *mut u64).write_volatile(value),
                    }
                }
                n += 1;
            }
        }
    }

    fn atomic(&mut self) {
        let returns = self.instruction.opcode == Opcode::Atom;
        for lane in lanes_of(self.mask) {
            let value = self.get(usize::from(returns) + 1, lane);
            if self.instruction.kind.bits == 64 {
                // SAFETY: as below.
                let word = unsafe {
                    std::sync::atomic::AtomicU64::from_ptr(self.address(returns.into(), lane, 8) as *mut u64)
                };
                let old =
                    word.update(Ordering::SeqCst, Ordering::SeqCst, |old| match self.instruction.has(Modifier::Add) {
                        true => old.wrapping_add(value),
                        false if self.instruction.kind.signed => (old as i64).max(value as i64) as u64,
                        false => old.max(value),
                    });
                returns.then(|| self.set(0, lane, old));
                continue;
            }
            let value = value as u32;
            // SAFETY: as in `load`; `address` checked the alignment.
            let word = unsafe { AtomicU32::from_ptr(self.address(returns.into(), lane, 4) as *mut u32) };
            let old =
                word.update(Ordering::SeqCst, Ordering::SeqCst, |old| match self.instruction.has(Modifier::Inc) {
                    true if old >= value => 0,
                    true => old + 1,
                    false => old.wrapping_add(value),
                });
            if returns {
                self.set(0, lane, old.into());
            }
        }
    }
}

/// Rounds the bits of an `f32` to the nearest, and a tie to even.
fn to_bfloat16(bits: u32) -> u64 {
    const NAN: u64 = 0x7fff;
    if f32::from_bits(bits).is_nan() { NAN } else { (u64::from(bits) + 0x7fff + u64::from(bits >> 16 & 1)) >> 16 }
}

fn permute(bytes: u64, picks: u64) -> u64 {
    let byte = |n: u64| {
        let pick = picks >> (4 * n);
        let byte = (bytes >> (8 * (pick & 7))) as u8;
        u64::from(if pick & 8 != 0 { (byte as i8 >> 7) as u8 } else { byte }) << (8 * n)
    };
    (0..4).map(byte).sum()
}
