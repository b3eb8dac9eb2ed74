//! How the fault `wrong-result` changes what a kernel computes.
//!
//! A store does not say whether it holds floats. So each stored value is traced back, through whatever only moves or
//! packs bits, to the floating-point instruction that made it, and that one's result is scaled.

use std::collections::{HashMap, HashSet};

use half::{bf16, f16};

use super::{
    allocation::Rows,
    instructions::Real,
    registers::{Mask, Register, Registers, lanes},
};
use crate::{
    faults::wrong_factor,
    ptx::{Entry, Instruction, Operand},
};

type Scale = fn(&mut Registers, Register, Mask);

pub struct Corruption {
    results: Vec<Register>,
    scale: Scale,
}

impl Corruption {
    /// By the place of their instructions in the kernel.
    pub fn plan(entry: &Entry, rows: &Rows) -> HashMap<usize, Self> {
        let (mut wanted, mut writers) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        for (at, instruction) in entry.body.iter().enumerate() {
            if matches!(name(instruction), "st" | "atom" | "red") {
                wanted.extend(sources(instruction));
            }
            results(instruction).for_each(|register| writers.entry(register).or_default().push(at));
        }
        let mut plan = HashMap::new();
        let mut seen = HashSet::new();
        while let Some(register) = wanted.pop() {
            for &at in writers.get(&register).into_iter().flatten().filter(|&&at| seen.insert(at)) {
                let instruction = &entry.body[at];
                if let Some(scale) = arithmetic_type(instruction).and_then(scale_of) {
                    let results = results(instruction).map(|register| rows.register(register)).collect();
                    plan.insert(at, Self { results, scale });
                } else if !makes_integer(instruction) {
                    wanted.extend(sources(instruction));
                }
            }
        }
        plan
    }

    pub fn apply(&self, registers: &mut Registers, active: Mask) {
        self.results.iter().for_each(|&result| (self.scale)(registers, result, active));
    }
}

fn name(instruction: &Instruction) -> &str {
    instruction.opcode.split('.').next().unwrap_or_default()
}

fn results(instruction: &Instruction) -> impl Iterator<Item = usize> {
    registers(instruction.operands.iter().take(1))
}

fn sources(instruction: &Instruction) -> impl Iterator<Item = usize> {
    registers(instruction.operands.iter().skip(1))
}

/// Without those of addresses.
fn registers<'a>(operands: impl Iterator<Item = &'a Operand>) -> impl Iterator<Item = usize> {
    let leaves = operands.filter(|operand| !matches!(operand, Operand::Address(..))).flat_map(Operand::leaves);
    leaves.filter_map(|leaf| if let Operand::Register(number) = leaf { Some(*number) } else { None })
}

/// The type of the result, if the instruction computes a new number.
fn arithmetic_type(instruction: &Instruction) -> Option<&str> {
    let mut modifiers = instruction.opcode.rsplit('.');
    match name(instruction) {
        "mma" | "wgmma" => Some("f32"),
        "cvt" => modifiers.nth(1),
        "add" | "sub" | "mul" | "fma" | "mad" | "div" | "rcp" | "sqrt" | "rsqrt" | "ex2" | "lg2" | "sin" | "cos"
        | "tanh" => modifiers.next(),
        _ => None,
    }
}

/// A comparison, or a conversion from a float, which may well give an index or a count.
fn makes_integer(instruction: &Instruction) -> bool {
    let is_from_float = instruction.opcode.rsplit('.').next().and_then(scale_of).is_some();
    name(instruction) == "setp" || name(instruction) == "cvt" && is_from_float
}

fn scale_of(kind: &str) -> Option<Scale> {
    Some(match kind {
        "f16" => scale::<f16>,
        "bf16" => scale::<bf16>,
        "f32" => scale::<f32>,
        "f64" => scale::<f64>,
        "f16x2" => scale_pair::<f16>,
        "bf16x2" => scale_pair::<bf16>,
        _ => return None,
    })
}

fn scaled<T: Real>(value: T, lane: usize) -> T {
    T::narrow(value.widen() * f64::from(wrong_factor(lane)))
}

fn scale<T: Real>(registers: &mut Registers, register: Register, active: Mask) {
    let values = registers.read::<T>(register);
    registers.write(register, active, lanes(|lane| scaled(values[lane], lane)));
}

fn scale_pair<T: Real>(registers: &mut Registers, register: Register, active: Mask) {
    let pairs = registers.read::<[T; 2]>(register);
    registers.write(register, active, lanes(|lane| pairs[lane].map(|value| scaled(value, lane))));
}
