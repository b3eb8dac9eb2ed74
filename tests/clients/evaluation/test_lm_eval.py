"""lm-eval must score the server as it scores transformers. The questions in facts.jsonl are model-written."""

from pathlib import Path

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

FACTS = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": str(Path(__file__).with_name("facts.jsonl"))}},
    "test_split": "test",
    "doc_to_text": "{{start}}",
}
CHOOSE = {
    "task": "choose",
    "output_type": "multiple_choice",
    "doc_to_choice": "endings",
    "doc_to_target": "right",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}
WRITE = {
    "task": "write",
    "output_type": "generate_until",
    "doc_to_target": " {{endings[right]}}",
    "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 6, "do_sample": False, "temperature": 0},
    "metric_list": [{"metric": "exact_match"}],
}


def evaluate(kind, **arguments):
    """The scores, each ending's log likelihood and whether it is the greedy one, and what was written."""
    tasks, manager = [FACTS | CHOOSE, FACTS | WRITE], TaskManager(include_defaults=False)
    run = lm_eval.simple_evaluate(kind, arguments, tasks, batch_size=4, device="cpu", task_manager=manager)
    results = run["results"]["choose"] | run["results"]["write"]
    scores = {name: results[f"{name},none"] for name in ("acc", "acc_norm", "exact_match")}
    chosen, written = (
        [one for doc in run["samples"][task] for one in doc["filtered_resps"]] for task in ("choose", "write")
    )
    return scores, chosen, written


def test_local_completions_gets_the_scores_that_transformers_gets(smollm2, smollm2_folder):
    url = f"{smollm2}/v1/completions"
    scores, chosen, written = evaluate("local-completions", base_url=url, model="small", tokenizer=smollm2_folder)
    wanted_scores, wanted_chosen, wanted_written = evaluate("hf", pretrained=smollm2_folder, dtype="float32")

    gap = max(abs(ours[0] - theirs[0]) for ours, theirs in zip(chosen, wanted_chosen, strict=True))
    print(
        f"\nplimsoll {scores}\ntransformers {wanted_scores}\n{len(chosen)} log likelihoods differ by at most {gap:.4f}"
    )
    assert scores == pytest.approx(wanted_scores) and written == wanted_written
    assert gap < 0.05 and [greedy for _, greedy in chosen] == [greedy for _, greedy in wanted_chosen]
