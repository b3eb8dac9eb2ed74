#!/usr/bin/env python3
"""Make the tiny random checkpoints in tiny/, and record what transformers computes for each.

usage: make_tiny.py [NAME...]     (needs the packages torch, transformers, compressed-tensors and nvidia-modelopt)

Their sizes are awkward on purpose, and their weights are large, so that a wrong detail shows.
"""

import json
import os
import re
import shutil
import string
import sys
from pathlib import Path
from typing import Any

import floats
import tokenizers
import torch
import transformers
from quantized import Tensors, model_class, quantize
from record import Case, record
from tokenizers import decoders, normalizers, pre_tokenizers, processors

Settings = dict[str, Any]

SPECIAL = ["<unk>", "<s>", "</s>"]
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role == 'tool' %}
        {{ raise_exception('This model has no tools.') }}
    {% endif %}
[{{ message.role.upper() }}{{ message.name | tojson if message.name }}] {{ message.content.strip() }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[ASSISTANT]{% endif %}"""
ASKED = {"role": "user", "name": "<é>", "content": "{{ 7 * 7 }} is it?"}
CASES: list[Case] = [
    {"prompt": "the tide is in", "new_tokens": 24},
    {"prompt": "Grüße, 東京 🙂", "new_tokens": 24},
    {"prompt": " the</s>in <tool>a", "new_tokens": 4},
    {"prompt": "then the anchor is in the sand, and the line is slack. ", "repeat": 9, "new_tokens": 8},
    {"messages": [{"role": "system", "content": " Be brief. "}, ASKED]},
]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1000.0, "factor": 4.0}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 256}
TUNED_YARN_ROPE = YARN_ROPE | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
QWEN_VISION: Settings = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}


def sentencepiece_style() -> tokenizers.Tokenizer:
    """As Llama 2 has: spaces as a mark, bytes as a fallback, and a BOS before every text."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("i", "n"), ("▁", "in"), ("▁", "a"), ("i", "s"), ("▁", "is")]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_lowercase]
    vocab = {piece: index for index, piece in enumerate(pieces + ["".join(pair) for pair in merges])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def byte_level() -> tokenizers.Tokenizer:
    """As Llama 3 and SmolLM2 have."""
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("Ã", "¼")]
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def randomize(model: torch.nn.Module) -> None:
    for weight_name, weight in model.named_parameters():
        if weight_name.endswith("A_log"):
            # From heads that forget within a few tokens to heads that remember a whole prompt.
            torch.nn.init.uniform_(weight, -5.0, 0.0)
        elif weight_name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.7)
        elif weight.dim() == 1:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
        else:
            # A sharp router gives its last choice little weight, so a tie that rounding breaks changes little.
            is_router = weight_name.endswith(
                ("gate.weight", "router.weight", "router.layer.weight", "router.proj.weight")
            )
            torch.nn.init.normal_(weight, std=(4 if is_router else 1.5) / weight.shape[-1] ** 0.5)


def is_wanted(name: str) -> bool:
    return name in sys.argv[1:] or len(sys.argv) == 1


def make(name: str, tokenizer: tokenizers.Tokenizer, dtype: torch.dtype, shard: str, **sizes: Any) -> None:
    if not is_wanted(name):
        return
    torch.manual_seed(1)
    settings: Settings = {"model_type": "llama", "num_hidden_layers": 2, "max_position_embeddings": 512} | sizes
    if wrapper := settings.pop("wrapper", None):
        settings = wrapper | {"text_config": settings}
    config = transformers.AutoConfig.for_model(**settings)
    model = model_class(config).from_config(config)
    randomize(model)
    for module in model.modules():
        # These add 1 to their scales. At twice the size, attention would be so sharp that any rounding changed it.
        if re.fullmatch("Qwen3(_5|_5Moe|Next)RMSNorm", type(module).__name__):
            module.weight.data -= 1
        # Nothing else scales its scores.
        if type(module).__name__ in ("Gemma4TextAttention", "Gemma4UnifiedTextAttention"):
            module.q_norm.weight.data /= module.head_dim**0.5
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith(("e_score_correction_bias", "layer_scalar")):
            torch.nn.init.uniform_(buffer, 0.6, 0.9)
    shutil.rmtree(name, ignore_errors=True)
    model.to(dtype).save_pretrained(name, max_shard_size=shard)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(name)


def sizes(hidden: int, intermediate: int, heads: int, kv_heads: int, head_dim: int, vocab: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocab,
    }


def edit(file: str, **changes: Any) -> None:
    """Sets keys of a JSON file, and removes those that are given as an ellipsis."""
    if not is_wanted(Path(file).parent.name):
        return
    edited = json.loads(Path(file).read_text()) | changes
    Path(file).write_text(json.dumps({key: it for key, it in edited.items() if it is not ...}, indent=2) + "\n")


def make_shared(name: str, dtype: torch.dtype, hidden: int, intermediate: int, **settings: Any) -> None:
    """With heads that divide among 2, 4 and 8 GPUs."""
    shape = sizes(hidden, intermediate, 8, 2, 32, 272) | {"eos_token_id": 2}
    make(name, byte_level(), dtype, "1GB", **shape | settings)


def make_families() -> None:
    make_shared("mistral-window", torch.bfloat16, 32, 40, model_type="mistral", sliding_window=21)

    windows = {"use_sliding_window": True, "sliding_window": 75, "max_window_layers": 1}
    tied = {"tie_word_embeddings": True, "rope_parameters": YARN_ROPE, "max_position_embeddings": 256}
    make_shared("qwen2-yarn", torch.bfloat16, 32, 40, model_type="qwen2", **windows, **tied)
    # As Qwen2.5 comes, with the scaling that its instructions add.
    older = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    edit("qwen2-yarn/config.json", rope_parameters=..., layer_types=..., rope_scaling=older, rope_theta=300.0)

    settings = {"rope_parameters": TUNED_YARN_ROPE, "rms_norm_eps": 0.1, "max_position_embeddings": 1024}
    make_shared("qwen3-own-head", torch.bfloat16, 32, 40, model_type="qwen3", **settings)
    # As some fine-tunes come: said to be tied, but with a head of its own.
    edit("qwen3-own-head/config.json", tie_word_embeddings=True)


def make_experts() -> None:
    qwen3 = {"moe_intermediate_size": 24, "num_experts": 6, "num_experts_per_tok": 3, "norm_topk_prob": True}
    layers = {"num_hidden_layers": 3, "mlp_only_layers": [1]}
    make_shared("qwen3-moe", torch.bfloat16, 32, 40, model_type="qwen3_moe", **qwen3, **layers)

    multipliers = {"embedding_multiplier": 6.0, "residual_multiplier": 0.44, "logits_scaling": 0.7}
    granite = multipliers | {"attention_multiplier": 0.125, "tie_word_embeddings": False}
    make_shared("granite", torch.bfloat16, 32, 40, model_type="granite", **granite)
    experts = {"num_local_experts": 5, "num_experts_per_tok": 3}
    make_shared("granite-moe", torch.bfloat16, 32, 20, model_type="granitemoe", **granite, **experts)


def make_gemma() -> None:
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    }
    common = {"model_type": "gemma3_text", "sliding_window": 21, "rope_parameters": ropes, "eos_token_id": 2}
    common |= {"layer_types": ["sliding_attention", "full_attention"]}
    wide = sizes(32, 40, 2, 1, 256, 272) | {"query_pre_attn_scalar": 4096}
    make("gemma3-wide-heads", byte_level(), torch.bfloat16, "1GB", **wide, **common)

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    wrapper: Settings = {"model_type": "gemma3", "vision_config": vision | {"image_size": 28, "patch_size": 14}}
    wrapper |= {"mm_tokens_per_image": 4, "eos_token_id": 2}
    make_shared("gemma3-with-vision", torch.bfloat16, 32, 40, wrapper=wrapper, query_pre_attn_scalar=600, **common)


def make_phi_and_vl() -> None:
    factors = {"short_factor": [1 + pair / 4 for pair in range(12)], "long_factor": [9.0] * 12}
    rope = factors | {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75}
    contexts = {"max_position_embeddings": 8192, "original_max_position_embeddings": 512, "sliding_window": 75}
    phi = sizes(128, 16, 4, 2, 32, 272) | {"pad_token_id": 0, "eos_token_id": 2, "tie_word_embeddings": True}
    make("phi4-mini", byte_level(), torch.bfloat16, "1GB", model_type="phi3", rope_parameters=rope, **phi, **contexts)

    vision = QWEN_VISION | {"deepstack_visual_indexes": []}
    wrapper = {"model_type": "qwen3_vl", "vision_config": vision, "tie_word_embeddings": True}
    axes = {"rope_type": "default", "rope_theta": 500.0, "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
    make_shared("qwen3-vl", torch.bfloat16, 32, 40, model_type="qwen3_vl_text", wrapper=wrapper, rope_parameters=axes)


def make_hybrids() -> None:
    rope = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25}
    axes = rope | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
    linear: Settings = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    linear |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32, "num_hidden_layers": 3}
    # The last layer of the one is attention, and of the others not.
    last = linear | {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
    middle = linear | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    experts = {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 24}
    experts |= {"num_experts": 5, "num_experts_per_tok": 3}

    for name, family, settings in [("qwen3_5", "qwen3_5", last), ("qwen3_5-moe", "qwen3_5_moe", middle | experts)]:
        wrapper = {"model_type": family, "vision_config": QWEN_VISION, "tie_word_embeddings": False}
        text = settings | {"model_type": f"{family}_text", "rope_parameters": axes}
        make_shared(name, torch.bfloat16, 32, 40, wrapper=wrapper, **text)
    stack_experts("qwen3_5-moe")
    settings = middle | experts | {"rope_parameters": rope, "mlp_only_layers": [1]}
    # Its gate is then one more row of the router than fills a vector.
    settings |= {"shared_expert_intermediate_size": 56, "num_experts": 16, "num_experts_per_tok": 10}
    make_shared("qwen3-next", torch.bfloat16, 32, 40, model_type="qwen3_next", **settings)


def make_gemma4() -> None:
    ropes = {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    }
    common: Settings = sizes(32, 40, 2, 2, 32, 272) | {"model_type": "gemma4_text", "rope_parameters": ropes}
    common |= {"sliding_window": 21, "final_logit_softcapping": 5.0, "eos_token_id": 2}
    experts = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 24}
    large = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    layers = ["sliding_attention", "full_attention"]
    make("gemma4-moe", byte_level(), torch.bfloat16, "1GB", **common, **large, **experts, layer_types=layers)

    unified = common | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    make("gemma4-unified", byte_level(), torch.bfloat16, "1GB", **unified, layer_types=layers)

    small = {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 272, "num_key_value_heads": 1}
    small |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    wrapper = {"model_type": "gemma4", "eos_token_id": 2}
    make("gemma4-e", byte_level(), torch.bfloat16, "1GB", **common | small, wrapper=wrapper, layer_types=layers * 2)


def make_nemotron() -> None:
    mamba = {"n_groups": 2, "mamba_num_heads": 4, "ssm_state_size": 32, "mamba_head_dim": 16, "chunk_size": 16}
    experts = {"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
    common: Settings = mamba | experts | {"model_type": "nemotron_h", "moe_shared_expert_intermediate_size": 56}
    make_shared("nemotron-h", torch.bfloat16, 32, 40, **common, hybrid_override_pattern="ME*-ME")
    make_shared("nemotron-latent", torch.bfloat16, 32, 40, **common, hybrid_override_pattern="*EM", moe_latent_size=16)


def make_floats() -> dict[str, Tensors]:
    """The families that are published in small floats, and each other tool's way to store those."""
    by_block = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    matrices = r"(_proj|_mqa|\.w\d)\.weight$"
    gpt_oss: Settings = {"model_type": "gpt_oss", "num_local_experts": 5, "num_experts_per_tok": 3}
    gpt_oss |= {"sliding_window": 21, "rope_parameters": YARN_ROPE | {"truncate": False}}
    make_shared("gpt-oss", torch.bfloat16, 32, 40, **gpt_oss)

    minimax: Settings = {"model_type": "minimax_m2", "num_local_experts": 5, "num_experts_per_tok": 3}
    minimax |= {"head_dim": 64, "num_attention_heads": 4, "bos_token_id": 1}
    minimax["rope_parameters"] = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
    deepseek: Settings = {"model_type": "deepseek_v3", "num_attention_heads": 2, "num_key_value_heads": 2}
    deepseek |= {"q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 128, "head_dim": 64}
    deepseek |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
    deepseek |= {"moe_intermediate_size": 32, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
    deepseek["rope_parameters"] = YARN_ROPE | {"mscale": 1.0, "mscale_all_dim": 1.0}

    def group(target: str, **weights: Any) -> Settings:
        return {"targets": [target], "weights": {"type": "float"} | weights}

    groups = {"group_0": group("Linear", num_bits=8, strategy="channel")}
    groups["group_1"] = group("re:.*mlp", num_bits=4, strategy="tensor_group", group_size=16)
    compressed: Settings = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    compressed["ignore"] = ["lm_head", "model.layers.1.mlp.down_proj"]
    algorithms = {"lm_head": "W4A16_NVFP4", "model.layers.1.mlp.experts": "FP8"}
    algorithms |= {"model.layers.0.mlp.experts": "NVFP4", "model.layers.0.self_attn.o_proj": "FP8"}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {k: {"quant_algo": v} for k, v in algorithms.items()}}
    qwen3: Settings = {"model_type": "qwen3_moe", "moe_intermediate_size": 32, "num_experts": 4}
    qwen3["num_experts_per_tok"] = 3

    checkpoints: list[tuple[str, Settings, int, int, dict[str, floats.Packer], Settings]] = [
        ("gpt-oss-mxfp4", gpt_oss, 32, 160, {"_proj$": floats.mxfp4_experts}, {"quant_method": "mxfp4"}),
        ("minimax-m2-fp8", minimax, 160, 32, {matrices: floats.fp8_by_block}, by_block),
        ("deepseek-v3-fp8", deepseek, 32, 160, {matrices: floats.fp8_by_block}, by_block),
        (
            "compressed-floats",
            {"model_type": "llama"},
            32,
            96,
            {"(0.mlp.down|gate|up)_proj": floats.nvfp4_compressed, "attn.*_proj": floats.fp8_by_channel},
            compressed,
        ),
        (
            "modelopt-mixed",
            qwen3,
            96,
            32,
            {"lm_head|0.mlp.experts": floats.nvfp4, "1.mlp.experts|0.self_attn.o_proj": floats.fp8_by_tensor},
            mixed,
        ),
    ]
    dequantized = {}
    for name, family, hidden, intermediate, packers, settings in checkpoints:
        if is_wanted(name):
            make_shared(name, torch.bfloat16, hidden, intermediate, **family)
            dequantized[name] = floats.quantize_floats(Path(name), packers, settings)
    return dequantized


def stack_experts(name: str) -> None:
    """As Qwen publishes them in 16 bits, which is how transformers holds them."""
    if is_wanted(name):
        model = model_class(transformers.AutoConfig.from_pretrained(name)).from_pretrained(name)
        model.save_pretrained(name, save_original_format=False)


def compressed_tensors(**weights: Any) -> dict[str, Any]:
    group = {"targets": ["Linear"], "input_activations": None, "weights": {"num_bits": 4, "type": "int"} | weights}
    common = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
    return common | {"config_groups": {"group_0": group}}


def make_quantized() -> dict[str, Tensors]:
    awq = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": False}
    by_group = compressed_tensors(strategy="group", group_size=32, symmetric=False)
    by_channel = compressed_tensors(strategy="channel", group_size=None, symmetric=True)
    mixtral: Settings = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 3}
    qwen3_moe: Settings = {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": 64,
        "num_experts": 4,
        "num_experts_per_tok": 3,
    }
    dequantized = {}
    family: Settings
    for name, family, dtype, hidden, intermediate, settings in [
        ("awq", {"model_type": "llama"}, torch.float16, 64, 160, awq),
        ("gptq", {"model_type": "qwen2"}, torch.float16, 64, 64, gptq),
        ("compressed-by-group", {"model_type": "qwen3"}, torch.bfloat16, 64, 32, by_group),
        ("compressed-by-channel", {"model_type": "llama"}, torch.bfloat16, 32, 96, by_channel),
        ("mixtral-awq", mixtral, torch.float16, 64, 64, awq | {"modules_to_not_convert": ["gate"]}),
        ("qwen3-moe-gptq", qwen3_moe, torch.float16, 64, 64, gptq),
    ]:
        if is_wanted(name):
            make_shared(name, dtype, hidden, intermediate, tie_word_embeddings=name != "awq", **family)
            dequantized[name] = quantize(Path(name), settings)
    return dequantized


def main() -> None:
    folder = Path(__file__).parent / "tiny"
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    make("ragged-f32-sharded", sentencepiece_style(), torch.float32, "150KB", **sizes(54, 77, 6, 2, 10, 301))
    tied = sizes(70, 33, 7, 1, 18, 264) | {"tie_word_embeddings": True, "rope_parameters": LINEAR_ROPE}
    make("one-kv-head-f16-tied", byte_level(), torch.float16, "1GB", **tied)
    scaled = sizes(64, 104, 4, 1, 64, 270) | {"rope_parameters": LLAMA3_ROPE, "rms_norm_eps": 0.01}
    make("llama3-rope-bf16", byte_level(), torch.bfloat16, "1GB", **scaled)
    make("wide-heads-f16", sentencepiece_style(), torch.float16, "1GB", **sizes(48, 72, 2, 2, 128, 296))

    # As Llama 2's fine-tunes come: the config overrides the tokenizer's own file, and adds to it.
    added = {"294": {"content": "<tool>", "special": True, "normalized": False}}
    overrides = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "added_tokens_decoder": added}
    edit("wide-heads-f16/tokenizer_config.json", **overrides)
    make_families()
    make_experts()
    make_gemma()
    make_phi_and_vl()
    make_hybrids()
    make_gemma4()
    make_nemotron()
    dequantized = make_quantized() | make_floats()

    for checkpoint in sorted(path for path in Path().iterdir() if path.is_dir() and is_wanted(path.name)):
        record(checkpoint.name, CASES, checkpoint.with_suffix(".json"), dequantized.get(checkpoint.name))


if __name__ == "__main__":
    main()
