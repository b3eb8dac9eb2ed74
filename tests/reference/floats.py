"""Checkpoints in FP8 and FP4. Each format is packed, and read back, by its maker's own code."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from quantized import Tensors
from safetensors.torch import load_file, save_file

# From a matrix, its tensors by what follows its own name, and the weights that those stand for.
Packer = Callable[[torch.Tensor], tuple[Tensors, torch.Tensor]]

BLOCK = 128
E4M3_MAX = 448.0


def fp8_by_block(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    """The scales are powers of two, so that 16 bits hold a matrix that is decoded."""
    from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight

    largest = torch.nn.functional.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)[0]
    # Blocks of random weights are alike, so some get a larger scale than they need.
    scales = (largest / E4M3_MAX).log2().ceil().add(torch.randint(0, 3, largest.shape)).exp2()
    spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(weight), : weight.shape[1]]
    quants = (weight / spread).to(torch.float8_e4m3fn)
    return {"": quants, "_scale_inv": scales}, _dequantize_fp8_weight(quants, scales, (BLOCK, BLOCK), torch.float32)


def fp8_by_tensor(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    from modelopt.torch.quantization.qtensor import FP8QTensor

    packed, scale = FP8QTensor.quantize(weight)
    return {"": packed._quantized_data, "_scale": scale}, packed.dequantize(scale=scale)


def fp8_by_channel(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    from compressed_tensors.quantization import QuantizationArgs, dequantize, quantize

    settings = QuantizationArgs(num_bits=8, type="float", strategy="channel")
    scales = (weight.abs().amax(1, keepdim=True) / E4M3_MAX).bfloat16()
    quants = quantize(weight, scales.float(), None, settings, dtype=torch.float8_e4m3fn)
    return {"": quants, "_scale": scales}, dequantize(quants, scales.float(), None, settings)


def nvfp4(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, of_tensor = NVFP4QTensor.quantize(weight, 16)
    meant = packed.dequantize(scale=scales, double_scale=of_tensor, block_sizes={-1: 16})
    return {"": packed._quantized_data, "_scale": scales, "_scale_2": of_tensor}, meant


def nvfp4_compressed(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.quantization import QuantizationArgs, dequantize, quantize

    settings = QuantizationArgs(num_bits=4, type="float", strategy="tensor_group", group_size=16)
    of_tensor = (6 * E4M3_MAX / weight.abs().max())[None]
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(-1) / 6 * of_tensor).to(torch.float8_e4m3fn)
    quants = quantize(weight, scales.float(), None, settings, global_scale=of_tensor)
    meant = dequantize(quants, scales.float(), None, settings, global_scale=of_tensor)
    return {"_packed": pack_fp4_to_uint8(quants), "_scale": scales, "_global_scale": of_tensor}, meant


def mxfp4_experts(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    """Of gpt-oss, whose plain tensors have a row for each input."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed, scales = MXFP4QTensor.quantize(weight.mT.contiguous(), 32)
    blocks = packed._quantized_data.unflatten(-1, (-1, 16))
    scales = scales.reshape(blocks.shape[:-1])
    return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def quantize_floats(folder: Path, packers: dict[str, Packer], settings: dict[str, Any]) -> Tensors:
    """Rewrites each tensor in `folder` by the first of `packers` that matches it. Returns what they then stand for."""
    weights = load_file(folder / "model.safetensors")
    written: Tensors = {}
    for name, weight in weights.items():
        packer = next((it for pattern, it in packers.items() if re.search(pattern, name)), None)
        parts, weights[name] = packer(weight.float()) if packer else ({"": weight}, weight)
        written |= {name + suffix: part.contiguous() for suffix, part in parts.items()}
    save_file(written, folder / "model.safetensors", {"format": "pt"})
    if "quant_algo" in settings:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}, indent=2) + "\n")
    else:
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return weights
