#!/usr/bin/env python3
"""Record what Hugging Face transformers computes, in float32, for a model and a list of cases.

usage: record.py MODEL CASES.json OUT.json     (needs the packages torch and transformers)

MODEL may be a folder in the AWQ format: transformers then runs the weights that it stands for.
A case has "prompt" or "messages", and optionally "repeat" (copies of the prompt) and "new_tokens".
"margin" is the gap in log probability between the best token and the second best at each step:
where it is small, a correct engine of lower precision may choose the other one.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from quantized import Tensors, dequantize_awq, model_class, model_with

Case = dict[str, Any]


def rounded(values: torch.Tensor) -> list[float]:
    return [round(value, 4) for value in values.tolist()]


def record_case(
    model: transformers.PreTrainedModel, tokenizer: transformers.PreTrainedTokenizerBase, case: Case
) -> Case:
    if "messages" in case:
        text = tokenizer.apply_chat_template(case["messages"], add_generation_prompt=True, tokenize=False)
    else:
        text = case["prompt"] * case.get("repeat", 1)
    prompt = tokenizer(text, add_special_tokens="messages" not in case).input_ids
    ids = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=case.get("new_tokens", 32))
    logprobs = model(ids).logits[0, :-1].log_softmax(-1)
    chosen = logprobs.gather(1, ids[0, 1:, None])[:, 0]
    best = logprobs[len(prompt) - 1 :].topk(2).values
    output = ids[0, len(prompt) :].tolist()
    return case | {
        "prompt_ids": prompt,
        "prompt_logprobs": rounded(chosen[: len(prompt) - 1]),
        "output_ids": output,
        "output_text": tokenizer.decode(output, skip_special_tokens=True),
        "output_logprobs": rounded(chosen[len(prompt) - 1 :]),
        "margin": rounded(best[:, 0] - best[:, 1]),
    }


def load(name: str, dequantized: Tensors | None = None) -> transformers.PreTrainedModel:
    config = transformers.AutoConfig.from_pretrained(name)
    if dequantized is None and hasattr(config, "quantization_config"):
        dequantized = dequantize_awq(Path(name))
    if dequantized is None:
        return model_class(config).from_pretrained(name, dtype=torch.float32)
    return model_with(Path(name), dequantized)


def record(name: str, cases: list[Case], out: Path, dequantized: Tensors | None = None) -> None:
    record_model(load(name, dequantized), name, cases, out)


def record_model(model: transformers.PreTrainedModel, name: str, cases: list[Case], out: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        rows = [json.dumps(record_case(model, tokenizer, case), ensure_ascii=False) for case in cases]
    head = json.dumps({"model": name, "transformers": transformers.__version__})[:-1]
    out.write_text(head + ', "cases": [\n' + ",\n".join(rows) + "\n]}\n")


if __name__ == "__main__":
    model_name, cases_path, out_path = sys.argv[1:]
    record(model_name, json.loads(Path(cases_path).read_text()), Path(out_path))
