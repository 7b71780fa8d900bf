//! Checks of each inline PTX instruction alone, against the layouts that `kernels/ptx.cuh` states.

use std::array::from_fn;

use half::{bf16, f16};

use super::driver::Address;
use super::{Cuda, WARP};
use crate::Result;

/// Four registers of each lane.
type Registers = [[u32; 4]; WARP];

/// What every probe's kernel takes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ProbeArgs {
    pub inputs: Address,
    pub out: Address,
    pub primitive: u32,
}

fn registers(value: impl Fn(usize, usize) -> u32) -> Registers {
    from_fn(|lane| from_fn(|i| value(lane, i)))
}

/// Registers of two bf16 values each, from `element(g, 2t + half, register)`.
fn pairs(element: impl Fn(usize, usize, usize) -> f32) -> Registers {
    let bits = |lane: usize, half, i| u32::from(bf16::from_f32(element(lane / 4, lane % 4 * 2 + half, i)).to_bits());
    registers(|lane, i| bits(lane, 0, i) | bits(lane, 1, i) << 16)
}

/// The inputs and the right result of an integer `mma`, where `widen` gives the value of a byte of `a`.
fn integer_mma(widen: fn(u8) -> i32) -> ([Registers; 3], Registers) {
    let a = |m: usize, k: usize| ((m * 32 + k) * 37 % 257) as u8;
    let b = |n: usize, k: usize| ((n * 32 + k) * 53 % 256) as u8;
    let bytes = |first: usize, byte: &dyn Fn(usize) -> u8| u32::from_le_bytes(from_fn(|j| byte(first + j)));
    let sums = |depth: usize| {
        registers(|lane, i| {
            let (m, n) = (lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2);
            let start = (8 * m + n) as i32 * 1_000_003 - (1 << 26);
            (0..depth).fold(start, |sum, k| sum + widen(a(m, k)) * i32::from(b(n, k) as i8)) as u32
        })
    };
    let wide = registers(|lane, i| bytes(lane % 4 * 4 + i / 2 * 16, &|k| a(lane / 4 + i % 2 * 8, k)));
    let narrow = registers(|lane, i| bytes(lane % 4 * 4 + i % 2 * 16, &|k| b(lane / 4, k)));
    ([wide, narrow, sums(0)], sums(32))
}

/// The name, the three inputs and the right result of each of the kernel's `Primitive`s, in order.
fn probes() -> [(&'static str, [Registers; 3], Registers); 10] {
    let numbered = |row: usize, col: usize| (8 * row + col) as f32;
    let rows = pairs(|g, col, i| numbered(4 * g + col / 2, 2 * i + col % 2));
    let loaded = pairs(|g, col, i| numbered(8 * i + g, col));

    // Small integers, whose sums are exact on any tensor core.
    let a = |m: usize, k: usize| ((m * 16 + k) * 37 % 251) as f32 - 125.0;
    let b = |n: usize, k: usize| ((n * 16 + k) * 53 % 127) as f32 - 63.0;
    let sums = |depth: usize| {
        registers(|lane, i| {
            let (m, n) = (lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2);
            (0..depth).fold(numbered(m, n), |sum, k| sum + a(m, k) * b(n, k)).to_bits()
        })
    };
    let mma = [pairs(|g, k, i| a(g + i % 2 * 8, k + i / 2 * 8)), pairs(|g, k, i| b(g, k + i % 2 * 8)), sums(0)];

    // Ties, their neighbours, and numbers that round to infinity.
    let unrounded = |lane: usize, i: usize| {
        let high = [0x3f80, 0x3f81, 0xbf7f, 0x7f7f][i] - lane as u32 / 4;
        f32::from_bits(high << 16 | [0x8000, 0x7fff, 0x8001, 0xffff][lane % 4])
    };
    let rounded = pairs(|g, col, i| if i < 2 { unrounded(4 * g + col / 2, 2 * i + col % 2) } else { 0.0 });
    let (signed, unsigned) = (integer_mma(|byte| (byte as i8).into()), integer_mma(i32::from));
    // Zeros, subnormals, ordinary numbers and infinities, of both signs.
    let half =
        |lane: usize, i: usize| (lane % 2 * 0x8000 + [lane / 2, 977 * (lane / 2), 0x7bff - lane, 0x7c00][i]) as u16;
    let widened = registers(|lane, i| f16::from_bits(half(lane, i)).to_f32().to_bits());
    [
        ("ld.global.nc", [loaded, rows, loaded], rows),
        (
            "cp.async",
            [rows, loaded, rows],
            from_fn(|lane| [loaded, Registers::default(), rows, loaded][(lane ^ 1) % 4][lane ^ 1]),
        ),
        ("ldmatrix.x2", [rows; 3], registers(|lane, i| if i < 2 { loaded[lane][i] } else { 0 })),
        ("ldmatrix.x4", [rows; 3], loaded),
        ("ldmatrix.x4.trans", [rows; 3], pairs(|g, row, i| numbered(8 * i + row, g))),
        ("mma.m16n8k16", mma, sums(16)),
        ("cvt.rn.bf16x2", [registers(|lane, i| unrounded(lane, i).to_bits()); 3], rounded),
        ("mma.m16n8k32.s8.s8", signed.0, signed.1),
        ("mma.m16n8k32.u8.s8", unsigned.0, unsigned.1),
        ("cvt.f32.f16", [registers(|lane, i| half(lane, i).into()); 3], widened),
    ]
}

impl Cuda {
    /// For each instruction, what it got wrong, if anything.
    pub fn probe(&mut self) -> Result<Vec<Option<String>>> {
        let [inputs, out] = self.scratch([size_of::<[Registers; 3]>(), size_of::<Registers>()])?;
        let check = |(primitive, (name, given, expected)): (u32, (&str, [Registers; 3], Registers))| {
            self.stream.upload(inputs, &given)?;
            self.launch("probe", 1, WARP, ProbeArgs { inputs, out, primitive })?;
            let mut got = Registers::default();
            self.stream.download(out, &mut got)?;
            let wrong = (0..WARP).find(|&lane| got[lane] != expected[lane]);
            Ok(wrong.map(|lane| format!("{name} gives lane {lane} {:08x?}, not {:08x?}", got[lane], expected[lane])))
        };
        let found: Vec<_> = (0..).zip(probes()).map(check).collect::<Result<_>>()?;
        Ok([found, self.probe_wgmma()?].concat())
    }
}
