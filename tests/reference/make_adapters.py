#!/usr/bin/env python3
"""Make random LoRA adapters in adapters/ for the checkpoints in tiny/, and record what peft computes with each.

usage: make_adapters.py [NAME...]     (needs the packages torch, transformers and peft)
"""

import os
import shutil
from pathlib import Path
from typing import Any

import peft
import torch
from make_tiny import CASES, is_wanted
from quantized import Tensors
from record import load, record_model
from safetensors.torch import load_file

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
RANKS = {"r": 40, "use_rslora": True, "rank_pattern": {"v_proj": 3, r"layers\.1\.mlp\.up_proj": 17}}
RANKS |= {"target_modules": ["q_proj", "v_proj", "up_proj"], "alpha_pattern": {"v_proj": 2}, "lora_alpha": 5}
# Each has its base, and its settings.
ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "all-linear": ("mistral-window", {"target_modules": "all-linear"}),
    "many-ranks": ("mistral-window", RANKS),
    "tables": ("mistral-window", {"target_modules": ["embed_tokens", "lm_head", "down_proj"]}),
    "ragged": ("ragged-f32-sharded", {"target_modules": [*ATTENTION, *MLP, "lm_head"], "r": 5}),
    "on-awq": ("awq", {"target_modules": "all-linear"}),
    "fused": ("phi4-mini", {"target_modules": "all-linear"}),
    "experts": ("qwen3-moe", {"target_modules": ATTENTION}),
    "wrapped": ("gemma3-with-vision", {"target_modules": [*ATTENTION, "embed_tokens"]}),
    "hybrid": ("qwen3_5", {"target_modules": r".*language_model.*_proj(_.*)?"}),
    "interleaved": ("qwen3-next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", *ATTENTION]}),
    "mamba": ("nemotron-h", {"target_modules": ["in_proj", *ATTENTION]}),
    "per-layer": ("gemma4-e", {"target_modules": "all-linear"}),
    "latent": ("deepseek-v3-fp8", {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]}),
}


def adapt(model: torch.nn.Module, folder: Path, **settings: Any) -> peft.PeftModel:
    """Gives `model` a random adapter, which changes each matrix by about a third, and saves that."""
    torch.manual_seed(2)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            spread = 0.1 if "embedding_A" in name else 0.55 / weight.shape[-1] ** 0.5
            weight.data = (torch.randn_like(weight) * spread).bfloat16().float()
    shutil.rmtree(folder, ignore_errors=True)
    adapted.save_pretrained(folder)
    (folder / "README.md").unlink()
    return adapted.eval()


def dequantized(base: str) -> Tensors | None:
    """The weights that a checkpoint in blocks of FP8 stands for."""
    if not base.endswith("fp8"):
        return None
    tensors = load_file(Path(base) / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        scales, weight = tensors.pop(name), name.removesuffix("_scale_inv")
        rows, columns = tensors[weight].shape
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        tensors[weight] = tensors[weight].float() * spread
    return tensors


def main() -> None:
    os.chdir(Path(__file__).parent / "tiny")
    for name, (base, settings) in ADAPTERS.items():
        if is_wanted(name):
            folder = Path("../adapters") / name
            cases = [case | {"model": name, "new_tokens": 8} for case in (CASES[0], CASES[3])]
            record_model(
                adapt(load(base, dequantized(base)), folder, **settings), base, cases, folder.with_suffix(".json")
            )


if __name__ == "__main__":
    main()
