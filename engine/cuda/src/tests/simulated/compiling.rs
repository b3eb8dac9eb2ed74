use std::collections::BTreeMap;
use std::fs;

use plimsoll_model::{Model, ModelShape, Program};
use plimsoll_packed::float::Float;
use plimsoll_plan::{Bytes, ComputeCapability, Dtype};

use crate::compile::{self, Formats, Unit, cache, nvrtc};
use crate::gemm::Tiling;
use crate::step::attention::{prefill_shared_bytes, wgmma_prefill_shared_bytes};
use crate::step::batch::tile_heads;
use crate::tests::checkpoint::Checkpoint;
use crate::tests::{
    INT8, INT8_SHAPES, PACKED_SHAPES, RAGGED, bert, deepseek, formats, gemma, gemma4, gpt_oss, in_floats,
    minimax_in_fp8, models, nemotron, qwen3_5, qwen3_5_with, settings, simulate, with_experts,
};
use crate::{Gpu, Settings, capabilities_to_precompile, precompile};

const CAPABILITIES: [ComputeCapability; 5] =
    [ComputeCapability(75), ComputeCapability(80), ComputeCapability(86), ComputeCapability(89), ComputeCapability(90)];
const LLAMA: ModelShape = ModelShape { heads: 32, kv_heads: 8, head_dim: 128, ..RAGGED };
/// It takes the most registers and the most shared memory.
const WIDEST: ModelShape = ModelShape { kv_heads: 2, ..LLAMA };

/// In 16 bits and in int8, where a model is not in 4 bits. Each comes once, with a program that needs it.
fn needed(models: &[(Model, Dtype)], capabilities: &[ComputeCapability]) -> Vec<(Unit, Program)> {
    let mut all = BTreeMap::new();
    for (&on, (model, cached)) in capabilities.iter().flat_map(|on| models.iter().map(move |model| (on, model))) {
        for quantize in [None, INT8].into_iter().take(if model.is_quantized() { 1 } else { 2 }) {
            let program = &model.program();
            let units = Unit::needed(program, Formats { quantize, ..formats(model, *cached, on) }, on);
            all.extend(units.map(|unit| (unit.file_name(), (unit, program.clone()))));
        }
    }
    all.into_values().collect()
}

/// The threads and the dynamic shared memory that `kernel` is launched with, and the blocks that must be resident.
fn demands(kernel: &str, program: &Program, on: ComputeCapability) -> (usize, usize, usize) {
    if let Some(tiling) =
        [None, INT8].into_iter().flat_map(|it| Tiling::all(program, it, on)).find(|it| it.to_string() == kernel)
    {
        return (32 * tiling.warps, tiling.shared_bytes(), tiling.resident);
    }
    let roomy = |least: u64, blocks| if on.shared_memory() >= Bytes::kib(least) { blocks } else { 1 };
    let head_dim = tile_heads(&program.cache).head_dim;
    match kernel {
        "embed" | "route" | "rms_norm" | "sample" => (1024, 0, 1),
        "attend_decode" | "attend_decode_rope" => (128, 0, roomy(100, 2)),
        "attend_prefill" => {
            (128, prefill_shared_bytes(head_dim, false), roomy(if head_dim > 128 { 164 } else { 100 }, 2))
        }
        "attend_prefill_large" => (128, prefill_shared_bytes(head_dim, true), roomy(164, 2)),
        "attend_prefill_wgmma" => (384, wgmma_prefill_shared_bytes(head_dim, on).unwrap(), 1),
        "recur_chunked" | "wide_prefill" => (256, 0, 1),
        "recur_step" if program.cache.state.is_some_and(|it| it.heads.value_dim > 64) => (256, 0, 2),
        "recur_step" => (128, 0, 4),
        "recur_prepare" => (128, 0, if (80..100).contains(&on.0) { 4 } else { 2 }),
        "wide_decode" => (128, 0, roomy(100, 2)),
        "group_norm" => (256, 0, 4),
        "project_heads" | "lora_shrink" | "lora_expand" => (128, 0, 4),
        "unpack" => (256, 0, 4),
        _ => (128, 0, 8),
    }
}

/// The blocks that a multiprocessor has the registers and the shared memory for.
fn occupancy(threads: usize, registers: usize, shared: usize, on: ComputeCapability) -> usize {
    let reserved = if on >= ComputeCapability(80) { 1024 } else { 0 };
    let by_memory = on.shared_memory().as_usize() / (shared + reserved).next_multiple_of(256).max(1);
    by_memory.min(65_536 / (threads * registers.next_multiple_of(8)))
}

fn assert_lean(models: &[(Model, Dtype)], capabilities: &[ComputeCapability]) {
    assert_each_is_lean(needed(models, capabilities));
}

fn newer_models() -> impl Iterator<Item = Model> {
    [gemma4(), deepseek(16), deepseek(20), nemotron(), gpt_oss(), minimax_in_fp8(), bert(32), bert(64).with_adapters()]
        .into_iter()
        .chain(Float::ALL.map(in_floats))
}

fn assert_each_is_lean(units: impl IntoIterator<Item = (Unit, Program)>) {
    // A file's name does not say which NVRTC made it.
    let (own, is_usual) = (tempfile::tempdir().unwrap(), nvrtc::version().unwrap().major == 12);
    let folder = settings().kernel_cache.filter(|_| is_usual).unwrap_or(own.path().into());
    for (unit, program) in units {
        compile::keep(&folder, &unit).unwrap();
        let [image, log] = [unit.file_name(), unit.log_name()].map(|name| cache::read(&folder, &name).unwrap());
        let log = String::from_utf8(log).unwrap();
        assert!(image.starts_with(b"\x7fELF") && !log.contains("warning"), "{unit}: {log}");
        assert!(!log.contains("Performance Loss"), "ptxas has serialised the wgmma of {unit}: {log}");
        // Any function but a kernel would be one that is called.
        let [kernels, functions, lean] =
            ["entry function", "Function properties", " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill"]
                .map(|words| log.matches(words).count());
        assert!(kernels > 0 && (functions, lean) == (kernels, kernels) && !log.contains("lmem"), "{unit}: {log}");

        for (kernel, report) in log.split("entry function '").skip(1).map(|it| it.split_once('\'').unwrap()) {
            let before = |unit| report.split_once(unit)?.0.rsplit(' ').next()?.parse::<usize>().ok();
            let (registers, fixed) = (before(" registers").unwrap(), before(" bytes smem").unwrap_or(0));
            let (threads, dynamic, wanted) = demands(kernel, &program, unit.capability);
            let resident = occupancy(threads, registers, fixed + dynamic, unit.capability);
            assert!(resident >= wanted, "{kernel} of {unit} fits {resident} blocks, not {wanted}: {report}");
        }
    }
}

#[test]
fn every_kernel_compiles_for_every_architecture_with_its_occupancy_and_no_spills_and_no_local_memory() {
    simulate("--cuda 12", || {
        let models = [RAGGED.model().with_adapters(), LLAMA.model(), WIDEST.model()];
        assert_lean(&models.map(|model| (model, Dtype::Bf16)), &CAPABILITIES)
    });
}

#[test]
fn so_do_those_for_4_bit_weights_and_an_8_bit_cache() {
    let shape = ModelShape { quantization_group: Some(128), ..WIDEST };
    simulate("--cuda 12", || {
        assert_lean(
            &[(with_experts(ModelShape { hidden: 128, intermediate: 128, ..shape }, 8, 2), Dtype::Fp8)],
            &[75, 89, 90].map(ComputeCapability),
        )
    });
}

#[test]
fn decode_attention_with_heads_of_256_compiles_lean_for_blackwell() {
    let in_groups = |heads| ModelShape { heads, kv_heads: 1, head_dim: 256, ..RAGGED }.model();
    let models = [2, 4, 6, 8].map(|group| (in_groups(group), Dtype::Bf16));
    let units = needed(&models, &[100, 120].map(ComputeCapability));
    simulate("--cuda 12", || assert_each_is_lean(units.into_iter().filter(|(unit, _)| unit.source.0 == "decode.cu")));
}

#[test]
fn so_do_those_for_experts_for_heads_of_256_and_for_states() {
    let models = [with_experts(RAGGED, 8, 2), gemma(256), qwen3_5(128, 128)].map(|model| (model, Dtype::Bf16));
    simulate("--cuda 12", || assert_lean(&models, &[75, 90].map(ComputeCapability)));
}

#[test]
fn so_do_those_of_the_newer_families_and_for_small_floats() {
    simulate("--cuda 12", || {
        let is_new = |unit: &Unit| match unit.source.0 {
            "gemm.cu" => unit.options.iter().any(|it| it.contains("fp")),
            "prefill.cu" => unit.options.contains(&"-DENCODER=1".into()),
            other => !["sampler.cu", "decode.cu"].contains(&other),
        };
        let models = newer_models().map(|model| (model, Dtype::Bf16)).collect::<Vec<_>>();
        assert_each_is_lean(needed(&models, &[ComputeCapability(90)]).into_iter().filter(|(unit, _)| is_new(unit)));
    });
}

#[test]
fn cuda_13_compiles_the_kernels_and_serves() {
    simulate("--cuda 13 --arch sm_120", || {
        assert_eq!(nvrtc::version().unwrap().major, 13);
        assert_lean(&[(WIDEST.model(), Dtype::Bf16)], &[75, 100].map(ComputeCapability));
        Checkpoint::new().load(&Gpu::open().unwrap(), &Settings { kernel_cache: None, ..settings() }).unwrap();
    });
}

#[test]
fn a_card_that_is_newer_than_nvrtc_gets_ptx() {
    simulate("--cuda 12", || {
        let sampler = Unit::sampler(ComputeCapability(990));
        let image = nvrtc::compile(&sampler, None).unwrap().image;
        assert!(image.ends_with(&[0]) && String::from_utf8(image).unwrap().contains(".target sm_90"));
    });
}

#[test]
fn precompiled_kernels_need_no_nvrtc() {
    let is_loaded = |library| fs::read_to_string("/proc/self/maps").unwrap().contains(library);
    simulate("--gpus 0", || {
        precompile(&settings().kernel_cache.unwrap(), &[RAGGED.model()], &[ComputeCapability(86)]).unwrap();
        assert!(!is_loaded("libcuda"));
    });
    simulate("--arch sm_86", || {
        let settings = Settings { precompiled: settings().kernel_cache, kernel_cache: None, ..settings() };
        Checkpoint::in_int8().load(&Gpu::open().unwrap(), &settings).unwrap();
        assert!(is_loaded("libcuda") && !is_loaded("libnvrtc"));
    });
}

#[test]
fn a_cache_that_is_damaged_or_cannot_be_written_is_no_obstacle() {
    simulate("--arch sm_80", || {
        let (gpu, folder) = (Gpu::open().unwrap(), tempfile::tempdir().unwrap());
        let unit = Unit::pointwise(&RAGGED.model().program(), Dtype::Bf16, gpu.card().capability);
        let within = |folder: &std::path::Path| Settings { kernel_cache: Some(folder.into()), ..settings() };
        let load = |folder| compile::load(&gpu, &unit, &within(folder)).unwrap().function("embed").map(drop).unwrap();
        load(folder.path());
        let file = folder.path().join(unit.file_name());
        let whole = fs::read(&file).unwrap();
        fs::write(&file, &whole[..whole.len() / 2]).unwrap();
        load(folder.path());
        assert_eq!(fs::read(&file).unwrap().len(), whole.len());
        load(&file);
    });
}

#[test]
#[ignore = "fills PLIMSOLL_KERNEL_CACHE, so that the tests can run on a real card with no NVRTC"]
fn precompile_for_a_real_card() {
    simulate("--cuda 12", || {
        let folder = settings().kernel_cache.unwrap();
        // The tests over HTTP make SmolLM2 in AWQ for themselves, so there is no folder to compile its kernels from.
        let smollm2_in_awq = ModelShape { dtype: Dtype::F16, quantization_group: Some(64), ..RAGGED };
        let others = PACKED_SHAPES.into_iter().chain(INT8_SHAPES).chain([smollm2_in_awq]).map(|shape| shape.model());
        let experts = [RAGGED, PACKED_SHAPES[1]].map(|shape| with_experts(shape, 4, 2));
        let models: Vec<_> = others
            .chain(experts)
            .chain([qwen3_5(128, 128), qwen3_5_with(48, 16, 5, 2)])
            .chain(newer_models())
            .map(|model| (model.clone(), model.dtype))
            .chain(models())
            .collect();
        needed(&models, &capabilities_to_precompile().unwrap())
            .iter()
            .for_each(|(unit, _)| compile::keep(&folder, unit).unwrap());
    });
}
