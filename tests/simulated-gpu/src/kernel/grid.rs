//! Runs a grid: its blocks one after another, and each warp alone up to the next barrier.
//!
//! That is the least friendly schedule that CUDA allows. With its reverse, it shows a missing barrier either way round.

use std::sync::PoisonError;

use super::{
    Action, Chain, Geometry, Kernel, Launch,
    corruption::Corruption,
    registers::{ALL_LANES, LANES, Mask, Registers},
    spaces::Spaces,
    special::{Special, position},
    warp::Warp,
};
use crate::{
    error::{Result, ensure},
    memory::Memory,
    settings::SETTINGS,
};

/// `0..count`, in the order that the settings ask for.
pub fn in_order(count: usize) -> impl Iterator<Item = usize> {
    let reverse = SETTINGS.reverse;
    (0..count).map(move |index| if reverse { count - 1 - index } else { index })
}

impl Launch {
    pub fn run(&self, memory: &Memory, device: usize, chain: &mut Chain, is_wrong: bool) -> Result {
        let Self { kernel, geometry, is_programmatic, .. } = self;
        let (name, threads) = (&kernel.name, geometry.block.iter().product::<u32>() as usize);
        let mut warps = kernel.warps.lock().unwrap_or_else(PoisonError::into_inner);
        warps.resize_with(threads.div_ceil(LANES), || Warp::new(&kernel.rows.initial));
        kernel.set_specials(&mut warps, geometry, [0; 3], |_| true);

        let mut spaces = Spaces::new(memory, device, self, chain);
        let mut has_waited = false;
        for index in in_order(geometry.grid.iter().map(|&size| size as usize).product()) {
            let block = position(index as u64, geometry.grid);
            kernel.set_specials(&mut warps, geometry, block, |special| matches!(special, Special::Block(_)));
            for (index, warp) in warps.iter_mut().enumerate() {
                warp.start(index, ALL_LANES >> (LANES - LANES.min(threads - index * LANES)), *is_programmatic);
            }
            spaces.poison_shared();
            let read_before = spaces.counts.bytes_read;
            kernel
                .run_block(&mut warps, &mut spaces, is_wrong)
                .map_err(|error| error.code.because(format!("kernel {name}, block {block:?}, {}", error.why)))?;
            let counts = &mut spaces.counts;
            counts.most_block_bytes = counts.most_block_bytes.max(counts.bytes_read - read_before);
            has_waited |= warps.iter().any(|warp| warp.early != ALL_LANES);
        }
        // It could end before the kernel ahead of it, and then the one after it would not wait for that either.
        ensure!(has_waited, LaunchFailed, "kernel {name} is a programmatic launch, and never runs griddepcontrol.wait");
        if SETTINGS.count {
            spaces.counts.publish(name, geometry.grid, threads as u32);
        }
        Ok(())
    }
}

impl Kernel {
    fn set_specials(&self, warps: &mut [Warp], geometry: &Geometry, block: [u32; 3], wanted: fn(Special) -> bool) {
        for &(special, register) in self.rows.specials.iter().filter(|(special, _)| wanted(*special)) {
            for (index, warp) in warps.iter_mut().enumerate() {
                warp.registers.write(register, ALL_LANES, special.value(geometry, block, index));
            }
        }
    }

    fn run_block(&self, warps: &mut [Warp], spaces: &mut Spaces, is_wrong: bool) -> Result {
        while warps.iter().any(Warp::is_alive) {
            for index in in_order(warps.len()) {
                let outcome = match is_wrong {
                    true => warps[index]
                        .run(&self.steps, spaces, |registers, step, active| self.corrupt(registers, step, active)),
                    false => warps[index].run(&self.steps, spaces, |_, _, _| {}),
                };
                outcome.map_err(|error| error.code.because(format!("warp {index}, {}", error.why)))?;
            }
            self.count_votes(warps);
            warps.iter_mut().for_each(Warp::pass_barrier);
        }
        Ok(())
    }

    fn corrupt(&self, registers: &mut Registers, step: usize, active: Mask) {
        if let Some(corruption) = self.corruptions.get_or_init(|| Corruption::plan(&self.entry, &self.rows)).get(&step)
        {
            corruption.apply(registers, active);
        }
    }

    fn count_votes(&self, warps: &mut [Warp]) {
        let votes = |warp: &Warp| -> Vec<_> {
            let vote = |(step, lanes): (usize, _)| match &self.steps[step].action {
                Action::Barrier(Some(vote)) => Some((vote, lanes)),
                _ => None,
            };
            warp.at_barrier().filter_map(vote).collect()
        };
        let (mut in_favour, mut voters) = (0, 0);
        for warp in &*warps {
            for (vote, lanes) in votes(warp) {
                in_favour += (warp.registers.test(vote.ballot) & lanes).count_ones();
                voters += lanes.count_ones();
            }
        }
        for warp in warps {
            for (vote, lanes) in votes(warp) {
                warp.registers.write(vote.result, lanes, [(vote.decide)(in_favour, voters); LANES]);
            }
        }
    }
}
