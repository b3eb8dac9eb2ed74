//! Every buffer that a back end holds, with its size and its place.

use plimsoll_model::{
    CacheGroup, CacheSpec, Heads, Linear, LinearHeads, MAX_LORA_SECTIONS, Operand, ParamSpec, Program, Projection,
    SLOT_RANK, Value, ValueSpec, WeightFormat,
};

use crate::{
    BLOCK_TOKENS, Buffer, BufferKind, Bytes, Dtype, GuideBudget, Item, Limits, MAX_LOGIT_BIASES, MAX_STOP_TOKENS,
    MAX_TOP_LOGPROBS, Quantization, format_of, output_parts, padded,
};

/// A GPU splits the keys of a step's longest sequences, into at most this many parts in all.
pub const SPLIT_ROWS: usize = 256;

/// Quantised weights are unpacked a multiple of this many outputs at a time, which keeps the parts of the result aligned.
pub const UNPACKED_ROWS: usize = 128;

/// The rows of the smallest tile of a GPU's grouped GEMM.
pub const LEAST_EXPERT_TILE: usize = 8;

/// The rows with one adapter that a back end takes at a time.
pub const LORA_TILE: usize = 16;

/// Enough outputs of the widest models that a GEMM keeps every multiprocessor busy.
const UNPACKED_TILE: Bytes = Bytes::mib(64);

const LORA_SPLIT_ROWS: usize = 256;

/// What NVIDIA recommends for Hopper, and more than older cards need.
const GEMM_WORKSPACE: Bytes = Bytes::mib(32);

/// The kind of processor that a layout is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Processor {
    /// Activations in `f32`.
    Cpu,
    /// Activations in 16 bits, but for those that need 32.
    Gpu,
}

/// The contents of a back end's arena.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The format of the KV cache.
    pub kv_dtype: Dtype,
    /// What the matrices are rounded to as they load: all but the routers on the CPU, and only the layers' on a GPU.
    pub quantize: Option<Quantization>,
    /// Whether the CPU multiplies weights of 4 and 16 bits in floats, even where integers are faster.
    pub float_matmuls: bool,
    processor: Processor,
    cache: CacheSpec,
    buffers: Vec<Buffer>,
}

/// A buffer's kind, copies, rows, width and value size.
type Entry = (BufferKind, usize, usize, usize, Bytes);

const HALF: Bytes = Dtype::F16.size();
const WORD: Bytes = Dtype::F32.size();

impl Layout {
    /// Lays out the buffers that `program` needs to serve `limits`. With `quantize`, it must not be quantised.
    pub fn new(
        program: &Program,
        limits: &Limits,
        processor: Processor,
        kv_dtype: Dtype,
        quantize: Option<Quantization>,
    ) -> Self {
        // Integer matmuls lose about as much as a 16-bit cache does, so they would waste a 32-bit one.
        let float_matmuls = kv_dtype == Dtype::F32;
        let mut layout =
            Self { kv_dtype, quantize, float_matmuls, processor, cache: program.cache, buffers: Vec::new() };
        let step = limits.max_step_tokens.0;
        layout.extend(program.params.iter().map(|spec| weights(spec, processor, quantize)));
        layout.extend(adapters(program, limits, processor));
        layout.extend(activations(program, limits, processor));
        layout.extend(experts(program, step, processor));
        if processor == Processor::Gpu {
            let logits = program.output_layer().map(|_| layout.buffer(Value::Logits).width);
            layout.extend(gpu_only(program, logits, limits));
            layout.extend(unpacked(program, quantize));
            layout.extend(program.cache.state.map(|state| prepared(state.heads, step)));
        }
        layout.with_cache(limits)
    }

    /// The same, with the KV cache of other `limits`. The cache comes last, so nothing else moves.
    pub fn with_cache(&self, limits: &Limits) -> Self {
        use BufferKind::{CachedTokens, Keys, States, Values};
        let cached = self.kv_dtype.size();
        let mut layout = self.clone();
        layout.buffers.retain(|buffer| !buffer.kind.is_cache());
        for (group, layers, Heads { kv_heads, head_dim, .. }) in self.cache.groups() {
            let window = limits.window.filter(|_| group == CacheGroup::Window);
            let pages = kv_heads * window.map_or(limits.kv_tokens, |window| window.kv_tokens).blocks().0;
            layout.extend([(Keys(group), layers, pages, BLOCK_TOKENS * head_dim, cached)]);
            // The CPU has its keys transposed, so it keeps latent ones a second time as the values.
            let has_values = self.cache.latent.is_none() || self.processor == Processor::Cpu;
            layout.extend(has_values.then_some((
                Values(group),
                layers,
                pages,
                BLOCK_TOKENS * padded(head_dim),
                cached,
            )));
        }
        layout.extend(self.cache.state.map(|state| (States, state.layers, limits.state_slots, state.width(), WORD)));
        layout.extend([(CachedTokens, 1, limits.kv_tokens.blocks().0, BLOCK_TOKENS, WORD)]);
        layout
    }

    fn extend(&mut self, entries: impl IntoIterator<Item = Entry>) {
        for (kind, copies, rows, width, value_size) in entries {
            self.buffers.push(Buffer { kind, copies, rows, width, value_size, offset: self.total() });
        }
    }

    /// The buffer of `kind`, which must be one that this program has on this processor.
    pub fn buffer(&self, kind: impl Into<BufferKind>) -> &Buffer {
        let kind = kind.into();
        self.buffers.iter().find(|buffer| buffer.kind == kind).expect("a back end asks only for its own buffers")
    }

    /// Every buffer, in the order of their offsets.
    pub fn buffers(&self) -> &[Buffer] {
        &self.buffers
    }

    /// Those of the weights, which come first.
    pub fn weight_buffers(&self) -> impl Iterator<Item = &Buffer> + Clone {
        self.buffers.iter().take_while(|buffer| matches!(buffer.kind, BufferKind::Param(_)))
    }

    /// The size of the arena.
    pub fn total(&self) -> Bytes {
        self.buffers.last().map_or(Bytes(0), |last| last.offset + last.total())
    }

    pub(crate) fn items(&self) -> impl Iterator<Item = (Item, Bytes)> {
        self.buffers.iter().map(|buffer| (buffer.kind.item(), buffer.total()))
    }
}

fn weights(spec: &ParamSpec, processor: Processor, quantize: Option<Quantization>) -> Entry {
    let &ParamSpec { kind, copies, rows, width, .. } = spec;
    let (width, value_size) = match format_of(spec, quantize, processor) {
        _ if kind.role.is_vector() => (width, WORD),
        // The CPU's panels run across the outputs. A GPU loads whole vectors of inputs.
        WeightFormat::Dense => (if processor == Processor::Gpu { padded(width) } else { width }, HALF),
        format => (format.words(width), WORD),
    };
    (kind.into(), copies, rows, width, value_size)
}

/// A small model's tile is no larger than its last such matrix. Experts are never unpacked.
fn unpacked(program: &Program, quantize: Option<Quantization>) -> Option<Entry> {
    let is_quantized = |it: &&Linear| format_of(program.spec(it.weights.kind), quantize, Processor::Gpu).is_quantized();
    let inputs = || program.linears().filter(is_quantized).map(|it| (it.kind.projection, it.inputs));
    let least = UNPACKED_ROWS * padded(inputs().map(|(_, inputs)| inputs).max()?);
    let down = inputs().find(|(projection, _)| *projection == Projection::Down).or(inputs().last())?.1;
    let values = (UNPACKED_TILE.as_usize() / HALF.as_usize()).min(program.hidden * down).max(least);
    Some((BufferKind::Unpacked, 1, 1, values, HALF))
}

/// A row's q, k and v, and for each value head the `Mixing` of the CUDA kernels.
fn prepared(heads: LinearHeads, step: usize) -> Entry {
    const MIXING: usize = 40;
    (BufferKind::Prepared, 1, step, heads.convolved_width() + heads.value_heads * MIXING, HALF)
}

/// How many thread blocks of a GPU share the inputs of an adapter's `A`, in a step of `rows`. A small one needs them
/// to fill the card.
pub const fn lora_splits(rows: usize) -> usize {
    if rows <= LORA_SPLIT_ROWS { 8 } else { 1 }
}

fn adapters(program: &Program, limits: &Limits, processor: Processor) -> Vec<Entry> {
    let (slots, step) = (limits.adapter_slots, limits.max_step_tokens.0);
    let rows = match processor {
        Processor::Cpu => step,
        Processor::Gpu => step.max(lora_splits(1) * step.min(LORA_SPLIT_ROWS)),
    };
    let shrunk = (BufferKind::Shrunk, 1, rows, slots * MAX_LORA_SECTIONS * SLOT_RANK, WORD);
    if slots == 0 {
        Vec::new()
    } else {
        vec![(BufferKind::Adapters, 1, slots, program.adapted.slot_values(), HALF), shrunk]
    }
}

fn activations(program: &Program, limits: &Limits, processor: Processor) -> impl Iterator<Item = Entry> {
    let (step, sequences) = (limits.max_step_tokens.0, limits.max_sequences);
    // The tile has enough rows that multiplying by the head is bound by arithmetic, not by reading it.
    let (narrow, tile, sampler_rows) = match processor {
        Processor::Cpu => (WORD, step.min(24), 2),
        Processor::Gpu => (HALF, step.min(256), 1),
    };
    let values =
        program.values.iter().flat_map(move |&ValueSpec { operand: operand @ Operand { value, .. }, width }| {
            let (is_tile, value_size) = (value == Value::Logits, if value.is_f32() { WORD } else { narrow });
            let sampler = is_tile.then_some((BufferKind::Sampler, 1, tile, sampler_rows * width, WORD));
            let rows = match value {
                Value::Logits => tile,
                Value::Pooled | Value::Dense => sequences.min(step),
                _ => step,
            };
            [(operand.into(), 1, rows, width, value_size)].into_iter().chain(sampler)
        });
    values.chain([(BufferKind::Rotation, 1, program.ropes.len() * step, program.rotation_width(), WORD)])
}

/// Every row may go to the same experts. The CPU takes one expert at a time, and a GPU all at once.
fn experts(program: &Program, step: usize, processor: Processor) -> Vec<Entry> {
    use BufferKind::{ExpertHidden, ExpertOutput, ExpertTiles, Routes};
    let Some(experts) = program.experts().next() else { return Vec::new() };
    let (routes, inner, hidden) = (step * experts.top_k, padded(experts.intermediate), padded(experts.width));
    let own = match processor {
        Processor::Cpu => {
            vec![(ExpertHidden, 1, step, program.gate.inputs() * inner, WORD), (ExpertOutput, 1, step, hidden, WORD)]
        }
        Processor::Gpu => vec![
            (ExpertHidden, 1, routes, inner, HALF),
            (ExpertOutput, 1, routes, hidden, WORD),
            (ExpertTiles, 1, experts.count + routes / LEAST_EXPERT_TILE, 4, WORD),
        ],
    };
    [vec![(Routes, 1, routes, 4, WORD)], own].concat()
}

fn gpu_only(program: &Program, logits: Option<usize>, limits: &Limits) -> [Entry; 8] {
    use BufferKind::*;
    let (step, CacheSpec { layers, heads, state, .. }) = (limits.max_step_tokens.0, program.cache);
    // A row, its sample request, and its share of the attention kernels' work lists, which grows with the group.
    // Then the further splits of long sequences.
    let records = Bytes(112 + heads[0].group().max(heads[1].group()) as u64) * step + Bytes(32) * (SPLIT_ROWS / 2);
    let records = records + Bytes(32) * state.map_or(0, |_| step);
    // The tiles of rows that have one adapter, for the step and for its sample requests.
    let lora_tiles = if limits.adapter_slots == 0 { 0 } else { 2 * (step / LORA_TILE + limits.adapter_slots) };
    let records = records + WORD * (4 + LORA_TILE) * lora_tiles;
    let block_tables = WORD * limits.max_sequences.min(step) * limits.table_blocks();
    // For each sequence, a mask, its biases and its banned stop tokens.
    let biases = Bytes(8) * (MAX_LOGIT_BIASES + MAX_STOP_TOKENS);
    let logits_processor =
        logits.map_or(Bytes(0), |logits| GuideBudget::mask(logits) + biases) * limits.max_sequences.min(step);
    let (address, scored) = (Bytes(8), Bytes(8));
    let of_groups = heads.map(|heads| (heads.heads, output_parts(&program.cache, heads)));
    let [parts, part_dim] = of_groups
        .iter()
        .fold([0; 2], |[all, widest], &(heads, (parts, dim))| [all.max(heads * parts), widest.max(dim)]);
    [
        (Frequencies, 1, program.ropes.len(), program.rotation_width() / 2, WORD),
        (StepInputs, 1, 1, (records + block_tables + logits_processor).as_usize(), Bytes(1)),
        (Partials, 1, if layers == 0 { 0 } else { SPLIT_ROWS * parts }, part_dim + 4, WORD),
        (Arrivals, 1, SPLIT_ROWS, parts, WORD),
        (GemmWorkspace, 1, 1, GEMM_WORKSPACE.as_usize(), Bytes(1)),
        (CacheAddresses, 1, layers + 1 + state.map_or(0, |state| state.layers), 2, address),
        (Sampled, 1, step, 1, scored),
        (Alternatives, 1, logits.map_or(0, |_| step), MAX_TOP_LOGPROBS, scored),
    ]
}
