"""Checkpoints in 4 bits: writing each scheme, and giving transformers the weights that they stand for."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]

# The column that each nibble of a word holds, from the lowest up.
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
PLAIN_ORDER = list(range(8))
# The layers' matrices, but for the routers.
QUANTIZED = ("_proj.weight", "w1.weight", "w2.weight", "w3.weight")


def model_class(config: transformers.PretrainedConfig) -> Any:
    has_vision = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM


def pack(levels: torch.Tensor, order: list[int]) -> torch.Tensor:
    eights = levels.long().reshape(len(levels), -1, 8)[:, :, order]
    return (eights << torch.arange(0, 32, 4)).sum(-1).int()


def unpack(words: torch.Tensor, order: list[int]) -> torch.Tensor:
    nibbles = (words[:, :, None] >> torch.arange(0, 32, 4)) & 15
    return nibbles[:, :, torch.tensor(order).argsort()].flatten(1)


def stored(settings: dict[str, Any], levels: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> Tensors:
    """One matrix, given with a row for each output, as the scheme in `settings` stores it."""
    if settings["quant_method"] == "awq":
        return {"qweight": pack(levels.T, AWQ_ORDER), "qzeros": pack(zeros.T, AWQ_ORDER), "scales": scales.T}
    if settings["quant_method"] == "gptq":
        return {
            "qweight": pack(levels, PLAIN_ORDER).T,
            "qzeros": pack(zeros.T - 1, PLAIN_ORDER),
            "scales": scales.T,
            "g_idx": (torch.arange(levels.shape[1]) // settings["group_size"]).int(),
        }
    # The library's own packing, which recording does without.
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    tensors = {
        "weight_packed": pack_to_int32((levels - 8).to(torch.int8), 4),
        "weight_scale": scales,
        "weight_shape": torch.tensor(levels.shape),
    }
    if not settings["config_groups"]["group_0"]["weights"]["symmetric"]:
        tensors["weight_zero_point"] = pack_to_int32((zeros - 8).to(torch.int8), 4, packed_dim=0)
    return tensors


def quantize(folder: Path, settings: dict[str, Any]) -> Tensors:
    """Rewrites the checkpoint in `folder` in 4 bits. Returns the weights that it then stands for."""
    own = settings["config_groups"]["group_0"]["weights"] if "config_groups" in settings else settings
    weights = load_file(folder / "model.safetensors")
    written = {name: weight for name, weight in weights.items() if not name.endswith(QUANTIZED)}
    for name in weights.keys() - written.keys():
        dtype, (outputs, inputs) = weights[name].dtype, weights[name].shape
        groups = weights[name].float().reshape(outputs, -1, own["group_size"] or inputs)
        least, most = groups.aminmax(dim=-1, keepdim=True)
        if own.get("symmetric"):
            least, most = -most.maximum(-least), most.maximum(-least)
        scales = ((most - least) / 15).to(dtype)
        zeros = torch.full_like(least, 8) if own.get("symmetric") else (-least / scales).round().clamp(1, 15)
        levels = ((groups / scales).round() + zeros).clamp(0, 15)
        weights[name] = ((levels - zeros) * scales).flatten(1)
        parts = stored(settings, levels.flatten(1), scales[..., 0], zeros[..., 0])
        written |= {name.removesuffix("weight") + suffix: part.contiguous() for suffix, part in parts.items()}
    save_file(written, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return weights


def dequantize_awq(folder: Path) -> Tensors:
    """The weights that the AWQ checkpoint in `folder` stands for."""
    weights = load_file(folder / "model.safetensors")
    for stem in [name.removesuffix("qweight") for name in weights if name.endswith("qweight")]:
        levels, zeros = (unpack(weights.pop(stem + suffix), AWQ_ORDER) for suffix in ("qweight", "qzeros"))
        group = torch.arange(len(levels)) // (len(levels) // len(zeros))
        weights[stem + "weight"] = ((levels - zeros[group]) * weights.pop(stem + "scales").float()[group]).T
    return weights


def model_with(folder: Path, weights: Tensors) -> transformers.PreTrainedModel:
    """The model of the config in `folder`, with plain `weights` in float32."""
    config = transformers.AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    # By way of a file, since transformers renames and stacks experts as it loads them.
    with tempfile.TemporaryDirectory() as plain:
        save_file({name: it.contiguous() for name, it in weights.items()}, Path(plain, "model.safetensors"))
        config.save_pretrained(plain)
        transformers.GenerationConfig.from_pretrained(folder).save_pretrained(plain)
        return model_class(config).from_pretrained(plain, dtype=torch.float32)
