"""Writes SmolLM2 or Granite MoE as a GGUF in f16, so that the peers serve the weights that Plimsoll does.

usage: to_gguf.py MODEL_FOLDER FILE
"""

import json
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """numpy has no bf16, so the safetensors package cannot hand these over."""
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
        data = np.fromfile(file, np.uint8)
    header.pop("__metadata__", None)
    for name, tensor in header.items():
        if tensor["dtype"] != "BF16":
            sys.exit(f"{name} is in {tensor['dtype']}, but only BF16 is read")
        halves = data[slice(*tensor["data_offsets"])].view(np.uint16).reshape(tensor["shape"])
        yield name, np.left_shift(halves, 16, dtype=np.uint32).view(np.float32)


def describe_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    for field, add in {
        "num_hidden_layers": writer.add_block_count,
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rope_theta": writer.add_rope_freq_base,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "bos_token_id": writer.add_bos_token_id,
        "eos_token_id": writer.add_eos_token_id,
        "pad_token_id": writer.add_pad_token_id,
        "vocab_size": writer.add_vocab_size,
        "num_local_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
    }.items():
        if field in config:
            add(config[field])
    # OpenVINO needs these too.
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_unk_token_id(0)
    writer.add_chat_template("{{ messages[0].content }}")


def describe_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict[str, Any]) -> None:
    spellings = {token: spelling for spelling, token in tokenizer["model"]["vocab"].items()}
    spellings |= {added["id"]: added["content"] for added in tokenizer["added_tokens"]}
    types = [gguf.TokenType.NORMAL] * len(spellings)
    for added in tokenizer["added_tokens"]:
        types[added["id"]] = gguf.TokenType.CONTROL
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    writer.add_token_list([spellings[token] for token in range(len(spellings))])
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(merge) if isinstance(merge, list) else merge for merge in merges])


def add_weights(writer: gguf.GGUFWriter, config: dict[str, Any], path: Path) -> None:
    names = gguf.get_tensor_name_map(ARCHITECTURES[config["model_type"]], config["num_hidden_layers"])
    # The checkpoint turns a head's first half with its second, and llama.cpp turns neighbours.
    head = config["hidden_size"] // config["num_attention_heads"]
    paired = np.arange(head).reshape(2, -1).T.ravel()
    for name, values in tensors(path):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(-1, head, values.shape[1])[:, paired].reshape(values.shape)
        dtype = np.float32 if values.ndim == 1 or ".router." in name else np.float16
        if name.endswith("input_linear.weight"):
            for role, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                writer.add_tensor(f"blk.{name.split('.')[2]}.ffn_{role}_exps.weight", np.ascontiguousarray(half, dtype))
        else:
            writer.add_tensor(names.get_name(name, (".weight",)), np.ascontiguousarray(values, dtype))


def convert(folder: Path, file: Path) -> None:
    config = read_json(folder / "config.json")
    writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config["model_type"]]])
    describe_shape(writer, config)
    describe_tokenizer(writer, read_json(folder / "tokenizer.json"))
    add_weights(writer, config, folder / "model.safetensors")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    convert(*map(Path, sys.argv[1:]))
