//! The tensor cores' instructions.
//!
//! All of them work in 8 x 8 tiles, of which lane `l` holds two neighbours: row `l / 4`, columns `2 (l % 4)` and the next.
//! So a register of 16-bit pairs, read across the lanes, is simply one tile in row-major order.

use super::fp8;
use crate::{
    error::{Result, ensure},
    kernel::{
        Action,
        decoder::{Decoder, collective},
        registers::{ALL_LANES, Lanes, Mask, Register, Registers, lanes},
        requests::Access,
    },
    ptx::Space,
    simd::{Vector, array},
};

pub type Tile<T> = [[T; 8]; 8];
pub type Widen = fn(&Registers, Register) -> Tile<f32>;

#[inline(always)]
pub fn transposed<T: Copy>(tile: Tile<T>) -> Tile<T> {
    array(|row| array(|column| tile[column][row]))
}

#[inline(always)]
fn gather<T: Copy>(pairs: Lanes<[T; 2]>) -> Tile<T> {
    let rows = pairs.as_flattened().as_chunks().0;
    array(|row| rows[row])
}

#[inline(always)]
fn scatter<T: Copy>(tile: Tile<T>) -> Lanes<[T; 2]> {
    let pairs = tile.as_flattened().as_chunks().0;
    lanes(|lane| pairs[lane])
}

pub fn whole_warp(active: Mask) -> Result {
    ensure!(active == ALL_LANES, LaunchFailed, "only lanes {active:#010x} take part, and it needs all");
    Ok(())
}

/// Each run of eight lanes gives the addresses of one tile's rows.
pub fn ldmatrix(d: &mut Decoder) -> Option<Action> {
    d.needs(&["sync", "aligned", "m8n8", "b16"])?;
    d.one_of(&["x1", "x2", "x4"])?;
    let (transposes, space) = (d.has("trans"), d.space().filter(|&space| space == Space::Shared));
    let (results, address) = (d.vector()?, d.address(space, Access::Load)?);
    let addressing = ALL_LANES >> (32 - 8 * results.len());
    collective(d.rows.constant(ALL_LANES.into()), move |warp, spaces, active| {
        whole_warp(active)?;
        let rows = spaces.locate(warp, address, 16, addressing)?;
        for (&result, rows) in results.iter().zip(rows.as_chunks::<8>().0) {
            // SAFETY: `locate` checked 16 bytes at each.
            let tile = array(|row| unsafe { rows[row].cast::<[u16; 8]>().read_unaligned() });
            warp.registers.write(result, ALL_LANES, scatter(if transposes { transposed(tile) } else { tile }));
        }
        Ok(())
    })
}

pub fn movmatrix(d: &mut Decoder) -> Option<Action> {
    d.needs(&["sync", "aligned", "m8n8", "trans", "b16"])?;
    let (result, source) = (d.register()?, d.register()?);
    collective(d.rows.constant(ALL_LANES.into()), move |warp, _, active| {
        whole_warp(active)?;
        warp.registers.write(result, ALL_LANES, scatter(transposed(gather::<u16>(warp.registers.read(source)))));
        Ok(())
    })
}

/// D = A B + C, of 16 x 8 in single precision.
///
/// A's tiles go down and then along k, and B's go along k, transposed. C and D take two registers for each tile.
pub fn mma(d: &mut Decoder) -> Option<Action> {
    d.needs(&["sync", "aligned", "row", "col"])?;
    let shape = d.one_of(&["m16n8k8", "m16n8k16", "m16n8k32"])?;
    let widenings: &[Widen] = match ([d.kind()?, d.kind()?, d.kind()?, d.kind()?], shape == "m16n8k32") {
        (["f32", "f16", "f16", "f32"], false) => &[widen_tile::<false>],
        (["f32", "bf16", "bf16", "f32"], false) => &[widen_tile::<true>],
        // The order along k makes no difference to a sum, so a register of four values can be two tiles.
        (["f32", "e4m3", "e4m3", "f32"], true) => &[widen_fp8::<0>, widen_fp8::<2>],
        _ => return None,
    };
    let depth = if shape == "m16n8k8" { 1 } else { 2 };
    let mut vector = |length| d.vector().filter(|registers| registers.len() == length);
    let (result, a, b, c) = (vector(4)?, vector(2 * depth)?, vector(depth)?, vector(4)?);
    collective(d.rows.constant(ALL_LANES.into()), move |warp, spaces, active| {
        whole_warp(active)?;
        spaces.counts.mma += 1;
        let registers = &mut warp.registers;
        let mut sums = read_sums(registers, &c);
        for (a, &b) in a.chunks(2).zip(&b) {
            for widen in widenings {
                let b = transposed(widen(registers, b));
                for (sum, &a) in sums.iter_mut().zip(a) {
                    multiply_add(&widen(registers, a), &b, sum);
                }
            }
        }
        write_sums(registers, &result, sums);
        Ok(())
    })
}

/// Of 16 x 8, from four registers.
#[inline(always)]
pub fn read_sums(registers: &Registers, from: &[Register]) -> [Tile<f32>; 2] {
    array(|half| {
        let (even, odd) = (registers.read(from[2 * half]), registers.read(from[2 * half + 1]));
        gather(lanes(|lane| [even[lane], odd[lane]]))
    })
}

#[inline(always)]
pub fn write_sums(registers: &mut Registers, to: &[Register], sums: [Tile<f32>; 2]) {
    for (to, sum) in to.chunks(2).zip(sums) {
        let pairs = scatter(sum);
        registers.write(to[0], ALL_LANES, lanes(|lane| pairs[lane][0]));
        registers.write(to[1], ALL_LANES, lanes(|lane| pairs[lane][1]));
    }
}

pub fn widen_tile<const IS_BF16: bool>(registers: &Registers, register: Register) -> Tile<f32> {
    let pairs = registers.read::<[u16; 2]>(register);
    let rows = pairs.as_flattened().as_chunks().0;
    array(|row| Vector::widen::<IS_BF16>(rows[row]).0)
}

pub fn widen_fp8<const FIRST: usize>(registers: &Registers, register: Register) -> Tile<f32> {
    gather(registers.read::<u32>(register).map(|word| [FIRST, FIRST + 1].map(|at| fp8::widen(word.to_le_bytes()[at]))))
}

#[inline(never)]
pub fn multiply_add(a: &Tile<f32>, b: &Tile<f32>, sum: &mut Tile<f32>) {
    for (a, sum) in a.iter().zip(sum) {
        let mut row = Vector(*sum);
        for (&a, &b) in a.iter().zip(b) {
            row.add_product(Vector([a; 8]), Vector(b));
        }
        *sum = row.0;
    }
}
