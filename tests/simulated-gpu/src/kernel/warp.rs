//! Runs one warp up to the next barrier.
//!
//! Lanes that branch apart become separate paths. The path that is furthest behind runs first, so that they meet again.

use super::{
    Action, Step,
    async_copies::AsyncCopies,
    instructions::WgmmaReads,
    registers::{ALL_LANES, Mask, Register, Registers, each},
    spaces::Spaces,
};
use crate::error::{Code, Error, Result};

#[derive(Clone, Copy)]
struct Path {
    step: usize,
    lanes: Mask,
}

/// At most one path for each step.
#[derive(Default)]
struct Paths(Vec<Path>);

impl Paths {
    fn add(&mut self, step: usize, lanes: Mask) {
        match self.0.iter_mut().find(|path| path.step == step) {
            Some(path) => path.lanes |= lanes,
            None if lanes != 0 => self.0.push(Path { step, lanes }),
            None => {}
        }
    }

    fn first_step(&self) -> usize {
        self.0.iter().map(|path| path.step).min().unwrap_or(usize::MAX)
    }

    fn take(&mut self, step: usize) -> Mask {
        self.0.iter().position(|path| path.step == step).map_or(0, |index| self.0.swap_remove(index).lanes)
    }
}

pub struct Warp {
    /// Within its block.
    pub index: usize,
    pub registers: Registers,
    pub copies: AsyncCopies,
    pub wgmma: WgmmaReads,
    /// The lanes of a programmatic launch that have not run `griddepcontrol.wait`.
    pub early: Mask,
    alive: Mask,
    ready: Paths,
    at_collective: Paths,
    at_barrier: Paths,
}

impl Warp {
    pub fn new(initial_rows: &[u32]) -> Self {
        Self {
            index: 0,
            wgmma: WgmmaReads::default(),
            registers: Registers::new(initial_rows),
            copies: AsyncCopies::default(),
            early: 0,
            alive: 0,
            ready: Paths::default(),
            at_collective: Paths::default(),
            at_barrier: Paths::default(),
        }
    }

    pub fn start(&mut self, index: usize, lanes: Mask, is_programmatic: bool) {
        (self.index, self.wgmma) = (index, WgmmaReads::default());
        self.early = if is_programmatic { ALL_LANES } else { 0 };
        self.alive = lanes;
        self.copies.clear();
        self.ready.add(0, lanes);
    }

    pub fn is_alive(&self) -> bool {
        self.alive != 0
    }

    pub fn at_barrier(&self) -> impl Iterator<Item = (usize, Mask)> {
        self.at_barrier.0.iter().map(|path| (path.step, path.lanes))
    }

    pub fn pass_barrier(&mut self) {
        for path in self.at_barrier.0.drain(..) {
            self.ready.add(path.step + 1, path.lanes);
        }
    }

    /// Returns once every lane has exited or reached a barrier. `tamper` sees the registers after each computation.
    pub fn run(
        &mut self,
        steps: &[Step],
        spaces: &mut Spaces,
        tamper: impl Fn(&mut Registers, usize, Mask) + Copy,
    ) -> Result {
        spaces.races.synchronise();
        loop {
            while !self.ready.0.is_empty() {
                self.run_path(steps, spaces, tamper)?;
            }
            if self.at_collective.0.is_empty() {
                return Ok(());
            }
            self.unblock(steps)?;
            spaces.races.synchronise();
        }
    }

    fn run_path(
        &mut self,
        steps: &[Step],
        spaces: &mut Spaces,
        tamper: impl Fn(&mut Registers, usize, Mask),
    ) -> Result {
        let mut at = self.ready.first_step();
        let mut lanes = self.ready.take(at);
        let mut next_path = self.ready.first_step();
        while at < next_path && lanes != 0 {
            let step = &steps[at];
            let active = step.guard.map_or(lanes, |guard| lanes & self.registers.test(guard));
            match &step.action {
                _ if active == 0 => {}
                Action::Compute(compute) => {
                    compute(&mut self.registers, active);
                    tamper(&mut self.registers, at, active);
                }
                Action::Access(effect) => effect(self, spaces, active).map_err(|error| blame(step, error))?,
                Action::Branch(target) if active == lanes => {
                    at = *target;
                    continue;
                }
                Action::Branch(target) => {
                    self.ready.add(*target, active);
                    next_path = next_path.min(*target);
                    lanes &= !active;
                }
                Action::Collective { members, effect } => {
                    let here = active | self.at_collective.take(at);
                    if self.missing(*members, here) == 0 {
                        spaces.races.synchronise();
                        if let Some(effect) = effect {
                            effect(self, spaces, here).map_err(|error| blame(step, error))?;
                        }
                        tamper(&mut self.registers, at, here);
                        lanes |= here;
                    } else {
                        self.at_collective.add(at, here);
                        lanes &= !active;
                    }
                }
                Action::Barrier(_) => {
                    self.at_barrier.add(at, active);
                    lanes &= !active;
                }
                Action::Exit => {
                    self.alive &= !active;
                    lanes &= !active;
                }
            }
            at += 1;
        }
        self.ready.add(at, lanes);
        Ok(())
    }

    /// The lanes that those in `here` wait for.
    fn missing(&self, members: Register, here: Mask) -> Mask {
        if here == self.alive {
            return 0;
        }
        let members = self.registers.read::<Mask>(members);
        each(here).fold(0, |all, lane| all | members[lane]) & self.alive & !here
    }

    /// Lanes may wait for others that have since exited, or that are at a different `bar.warp.sync`.
    fn unblock(&mut self, steps: &[Step]) -> Result {
        let waiting = std::mem::take(&mut self.at_collective.0);
        let is_sync = |path: &Path| matches!(steps[path.step].action, Action::Collective { effect: None, .. });
        let synchronised = waiting.iter().filter(|path| is_sync(path)).fold(0, |all, path| all | path.lanes);
        for path in &waiting {
            let Action::Collective { members, .. } = steps[path.step].action else { continue };
            match self.missing(members, path.lanes) {
                0 => self.ready.add(path.step, path.lanes),
                missing if is_sync(path) && missing & !synchronised == 0 => self.ready.add(path.step + 1, path.lanes),
                _ => self.at_collective.add(path.step, path.lanes),
            }
        }
        if self.ready.0.is_empty() {
            let why = format!("lanes {:#010x} wait for others that never come", waiting[0].lanes);
            return Err(blame(&steps[waiting[0].step], Code::LaunchFailed.because(why)));
        }
        Ok(())
    }
}

fn blame(step: &Step, error: Error) -> Error {
    error.code.because(format!("{}: {}", step.opcode, error.why))
}
