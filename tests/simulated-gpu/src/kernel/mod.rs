//! Runs PTX.
//!
//! Each instruction is translated once, into a closure that does its work for all 32 lanes of a warp in a loop that the
//! compiler vectorises. The cost of calling it is shared between the lanes, so nothing has to be compiled at run time.

mod allocation;
mod async_copies;
mod chain;
mod corruption;
mod decoder;
mod grid;
mod instructions;
mod races;
mod registers;
mod requests;
mod spaces;
mod special;
mod warp;

use std::{
    collections::{BTreeSet, HashMap},
    ops::Range,
    sync::{Arc, Mutex, OnceLock},
};

pub use self::chain::Chain;
use self::{
    allocation::Rows,
    corruption::Corruption,
    decoder::Decoder,
    registers::{Mask, Predicate, Register, Registers},
    spaces::{SHARED_START, Spaces},
    warp::Warp,
};
use crate::{
    card::MAX_THREADS,
    error::{Result, ensure},
    ptx::{Entry, Module, Operand, Space, Variable},
};

pub struct Kernel {
    pub name: String,
    /// Where each parameter lies in the block of arguments.
    pub parameters: Vec<Range<usize>>,
    pub max_threads: u32,
    pub static_shared: u64,
    /// Whether any of its instructions is for FP8.
    pub has_fp8: bool,
    /// Where dynamic shared memory starts, after the static part and its padding.
    dynamic_shared_offset: u64,
    steps: Vec<Step>,
    entry: Arc<Entry>,
    /// Planned from `entry` when the kernel first gives wrong results.
    corruptions: OnceLock<HashMap<usize, Corruption>>,
    rows: Rows,
    /// Kept between launches, since filling in their constants can take longer than a small launch.
    warps: Mutex<Vec<Warp>>,
}

#[derive(Clone)]
pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub geometry: Geometry,
    pub arguments: Vec<u8>,
    /// Whether a card could start it before the kernel ahead of it has ended.
    pub is_programmatic: bool,
}

/// Laid out as the start of `CUlaunchConfig`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Geometry {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: u32,
}

struct Step {
    guard: Option<Predicate>,
    action: Action,
    opcode: String,
}

type Computation = Box<dyn Fn(&mut Registers, Mask) + Send + Sync>;
type Effect = Box<dyn Fn(&mut Warp, &mut Spaces, Mask) -> Result + Send + Sync>;

enum Action {
    /// Touches only registers.
    Compute(Computation),
    /// Touches memory, or may fail.
    Access(Effect),
    /// Waits until the lanes that `members` names are here. With no effect it is `bar.warp.sync`.
    Collective {
        members: Register,
        effect: Option<Effect>,
    },
    /// Waits for the whole block.
    Barrier(Option<Vote>),
    Branch(usize),
    Exit,
}

/// What `bar.red` adds to a barrier.
struct Vote {
    ballot: Predicate,
    result: Register,
    /// From the number of threads in favour, and the number that voted.
    decide: fn(u32, u32) -> u32,
}

impl Kernel {
    /// `globals` has the address of each of the module's variables in global memory.
    pub fn translate(module: &Module, entry: &Arc<Entry>, globals: &HashMap<String, u64>) -> Result<Self> {
        let name = entry.name.clone();
        let is_local = |variable: &Variable| variable.space == Space::Local;
        ensure!(!entry.variables.iter().any(is_local), NotSupported, "{name} has local memory, which is not simulated");

        let mut addresses = globals.clone();
        let mut place = |variable: &Variable, base: u64, used: &mut u64| {
            let offset = used.next_multiple_of(variable.alignment);
            addresses.insert(variable.name.clone(), base + offset);
            *used = offset + variable.bytes;
            offset as usize..*used as usize
        };
        let mut argument_bytes = 0;
        let parameters = entry.variables.iter().filter(|variable| variable.space == Space::Parameter);
        let parameters = parameters.map(|variable| place(variable, 0, &mut argument_bytes)).collect();

        let (dynamic, fixed): (Vec<_>, Vec<_>) = shared_variables(module, entry).partition(|shared| shared.bytes == 0);
        let mut static_shared = 0;
        for variable in fixed {
            place(variable, SHARED_START, &mut static_shared);
        }
        let alignment = dynamic.iter().map(|variable| variable.alignment).max().unwrap_or(1);
        let mut dynamic_shared_offset = static_shared.next_multiple_of(alignment);
        for variable in dynamic {
            place(variable, SHARED_START, &mut dynamic_shared_offset);
        }

        let mut rows = Rows::for_entry(entry);
        let (mut steps, mut unknown) = (Vec::new(), BTreeSet::new());
        for instruction in &entry.body {
            match Decoder::new(instruction, &entry.labels, &addresses, &mut rows).step() {
                Some(step) => steps.push(step),
                None => drop(unknown.insert(&instruction.opcode)),
            }
        }
        ensure!(unknown.is_empty(), NotSupported, "{name} has instructions that are not simulated: {unknown:?}");
        steps.push(Step { guard: None, action: Action::Exit, opcode: "ret".into() });

        let max_threads = entry.max_threads.unwrap_or(MAX_THREADS);
        let (entry, corruptions, warps) = (Arc::clone(entry), OnceLock::new(), Mutex::default());
        Ok(Self {
            name,
            parameters,
            max_threads,
            static_shared,
            has_fp8: steps.iter().any(|step| step.opcode.contains("e4m3")),
            dynamic_shared_offset,
            steps,
            entry,
            corruptions,
            rows,
            warps,
        })
    }
}

/// A kernel pays only for those of the module's shared variables that it names.
fn shared_variables<'a>(module: &'a Module, entry: &'a Entry) -> impl Iterator<Item = &'a Variable> {
    let operands = entry.body.iter().flat_map(|instruction| &instruction.operands).flat_map(Operand::leaves);
    let names: BTreeSet<_> =
        operands.filter_map(|leaf| if let Operand::Name(name) = leaf { Some(name) } else { None }).collect();
    let variables = module.variables.iter().chain(&entry.variables);
    variables.filter(move |variable| variable.space == Space::Shared && names.contains(&variable.name))
}
