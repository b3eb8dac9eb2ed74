//! Hopper's warpgroup MMA, with operands in the 128-byte swizzle. Each warp works out its own 16 rows.
//!
//! The sums come at once, since it is ptxas that keeps a thread from its registers until the wait. What has been read of
//! shared memory must stay as it is until then.

use super::fp8;
use super::tensor::{Tile, Widen, multiply_add, read_sums, transposed, whole_warp, widen_fp8, widen_tile, write_sums};
use crate::{
    error::{Result, ensure},
    kernel::{
        Action,
        decoder::{Decoder, collective, compute},
        registers::{ALL_LANES, Register},
        spaces::Spaces,
        warp::Warp,
    },
    ptx::Operand,
    simd::{Vector, array},
};

type Chunk = [u8; 16];

/// What a warp's `wgmma` have read and not yet been waited for: the group, the address and the contents.
#[derive(Default)]
pub struct WgmmaReads {
    in_flight: Vec<(u64, u64, Chunk)>,
    committed: u64,
}

#[derive(Clone, Copy)]
struct Descriptor {
    start: u64,
    /// From 64 columns to the next.
    leading: u64,
    /// From 8 rows to the next.
    stride: u64,
}

impl Descriptor {
    fn read(warp: &Warp, register: Register) -> Result<Self> {
        let lanes = warp.registers.read::<u64>(register);
        let (bits, field) = (lanes[0], |at: u32| (lanes[0] >> at & 0x3fff) << 4);
        ensure!(lanes == [bits; _], LaunchFailed, "the lanes have different descriptors");
        ensure!(bits >> 46 == 1 << 16, NotSupported, "the descriptor {bits:#x} is not of the 128-byte swizzle");
        Ok(Self { start: field(0), leading: field(16), stride: field(32) })
    }

    /// Eight rows of 16 bytes, at a place that is counted in such tiles.
    fn tile(self, warp: &mut Warp, spaces: &mut Spaces, [down, across]: [usize; 2]) -> Result<[Chunk; 8]> {
        let (down, across, mut rows) = (down as u64, across as u64, [Chunk::default(); 8]);
        let first = self.start + down * self.stride + across / 8 * self.leading + across % 8 * 16;
        for (row, address) in rows.iter_mut().zip((first..).step_by(128)) {
            let swizzled = address ^ (address >> 3 & 0x70);
            *row = spaces.read_shared(swizzled)?;
            warp.wgmma.in_flight.push((warp.wgmma.committed, swizzled, *row));
        }
        Ok(rows)
    }
}

pub fn translate(d: &mut Decoder) -> Option<Action> {
    d.needs(&["sync", "aligned"])?;
    let everyone = d.rows.constant(ALL_LANES.into());
    match d.one_of(&["fence", "commit_group", "wait_group", "mma_async"])? {
        "fence" => compute(|_, _| {}),
        "commit_group" => collective(everyone, |warp, _, active| {
            warp.wgmma.committed += 1;
            whole_warp(active)
        }),
        "wait_group" => {
            let pending = d.immediate()?;
            collective(everyone, move |warp, spaces, active| {
                let WgmmaReads { in_flight, committed } = &mut warp.wgmma;
                let due = in_flight.partition_point(|(group, ..)| group + pending < *committed);
                for (_, address, contents) in in_flight.drain(..due) {
                    let is_same = spaces.read_shared(address)? == contents;
                    ensure!(is_same, LaunchFailed, "shared memory at {address:#x} was written while a wgmma read it");
                }
                whole_warp(active)
            })
        }
        _ => mma_async(d, everyone),
    }
}

/// The part of a tile in shared memory that goes with one of [`Widen`]'s from a register.
type WidenRow = fn(Chunk) -> [f32; 8];

fn widen_row<const IS_BF16: bool>(row: Chunk) -> [f32; 8] {
    Vector::widen::<IS_BF16>(array(|n| u16::from_le_bytes([row[2 * n], row[2 * n + 1]]))).0
}

fn widen_fp8_row<const FIRST: usize>(row: Chunk) -> [f32; 8] {
    array(|n| fp8::widen(row[n / 2 * 4 + FIRST + n % 2]))
}

fn mma_async(d: &mut Decoder, everyone: Register) -> Option<Action> {
    let types = [d.kind()?, d.kind()?, d.kind()?];
    let (columns, depth) = d.kind()?.strip_prefix("m64n")?.split_once('k')?;
    let widenings: &[(Widen, WidenRow)] = match (types, depth) {
        (["f16", "f16", "f32"], "16") => &[(widen_tile::<false>, widen_row::<false>)],
        (["bf16", "bf16", "f32"], "16") => &[(widen_tile::<true>, widen_row::<true>)],
        (["e4m3", "e4m3", "f32"], "32") => {
            &[(widen_fp8::<0>, widen_fp8_row::<0>), (widen_fp8::<2>, widen_fp8_row::<2>)]
        }
        _ => return None,
    };
    let sums = d.vector().filter(|sums| columns.parse() == Ok(2 * sums.len()))?;
    let is_in_registers = matches!(d.peek()?, Operand::List(_));
    let (a, b, adds) = (d.vector()?, d.register()?, d.immediate()? != 0);
    // Neither operand is negated, and only b is transposed.
    let flags: Vec<u64> = std::iter::from_fn(|| d.immediate()).collect();
    let is_transposed = match (&flags[..], is_in_registers) {
        ([1, 1] | [1, 1, 0] | [1, 1, 0, 0], _) => false,
        ([1, 1, 1], true) | ([1, 1, 0, 1], false) => true,
        _ => return None,
    };
    collective(everyone, move |warp, spaces, active| {
        whole_warp(active)?;
        spaces.counts.mma += sums.len() as u64 / 4;
        // By half of k, by widening, and then by half of the rows.
        let mut left = [[[Tile::default(); 2]; 2]; 2];
        for (k, half) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let place = [warp.index % 4 * 2 + half, k];
            let shared = (!is_in_registers).then(|| Descriptor::read(warp, a[0])?.tile(warp, spaces, place));
            let shared = shared.transpose()?;
            for (left, (widen, widen_row)) in left[k].iter_mut().zip(widenings) {
                left[half] = shared.map_or_else(|| widen(&warp.registers, a[2 * k + half]), |rows| rows.map(widen_row));
            }
        }
        let b = Descriptor::read(warp, b)?;
        for (n, registers) in sums.chunks(4).enumerate() {
            let mut sums = if adds { read_sums(&warp.registers, registers) } else { Default::default() };
            for (k, left) in left.iter().enumerate() {
                let rows = b.tile(warp, spaces, if is_transposed { [k, n] } else { [n, k] })?;
                for (left, (_, widen_row)) in left.iter().zip(widenings) {
                    let right = if is_transposed { rows.map(widen_row) } else { transposed(rows.map(widen_row)) };
                    sums.iter_mut().zip(left).for_each(|(sum, left)| multiply_add(left, &right, sum));
                }
            }
            write_sums(&mut warp.registers, registers, sums);
        }
        Ok(())
    })
}
