#!/usr/bin/env python3
"""Make the tiny embedders and rerankers in retrieval/, and record what sentence-transformers gives for them and for
three real ones.

usage: make_retrieval.py [NAME...]     (needs the packages torch, transformers, sentence-transformers and peft)
"""

import json
import os
import shutil
import string
from pathlib import Path
from typing import Any

import sentence_transformers
import tokenizers
import torch
import transformers
from make_adapters import adapt
from make_tiny import byte_level, is_wanted, randomize, sizes
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors

QUERY = "How deep may a loaded ship sit?"
TEXTS = [
    "The load line on a hull shows how deep the ship may sit when it is loaded.",
    "Grüße aus 東京 🙂",
    "a",
    "  Bread needs flour, water and time.\n",
    "The harbour master walks the quay at six, and writes each ship's depth in a green notebook. " * 2,
    "then the anchor is in the sand, and the line is slack. " * 60,
]
POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n<Query>: {}\n"
    "<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
PAIR_TEMPLATE = "{% for it in messages %}<|im_start|>{{ it.role }} {{ it.content }}<|im_end|>{% endfor %}Answer:"


def word_pieces() -> transformers.PreTrainedTokenizerBase:
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "is", "ship", "line", *",.?:'"]
    pieces += [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    return transformers.BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)})


def unigrams() -> transformers.PreTrainedTokenizerBase:
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁the", "▁is", "▁ship", *string.ascii_letters, *",.?", "<mask>"]
    return transformers.XLMRobertaTokenizer(vocab=[(piece, -3.0) for piece in pieces])


def qwen_like(ends_text: bool = False) -> transformers.PreTrainedTokenizerBase:
    tokenizer = json.loads(byte_level().to_str())
    vocab = tokenizer["model"]["vocab"]
    vocab |= {word: len(vocab) + index for index, word in enumerate(["no", "yes"])}
    backend = tokenizers.Tokenizer.from_str(json.dumps(tokenizer))
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    if ends_text:
        backend.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="</s>", padding_side="left")


def make(name: str, kind: Any, tokenizer: transformers.PreTrainedTokenizerBase, dtype: str, **settings: Any) -> None:
    torch.manual_seed(1)
    settings = {"num_hidden_layers": 2, "vocab_size": len(tokenizer), "max_position_embeddings": 160} | settings
    model = kind(kind.config_class(**settings))
    randomize(model)
    shutil.rmtree(name, ignore_errors=True)
    model.to(getattr(torch, dtype)).save_pretrained(name)
    tokenizer.save_pretrained(name)


def encoder(hidden: int, heads: int) -> dict[str, int]:
    return {"hidden_size": hidden, "num_attention_heads": heads, "intermediate_size": 45}


def save(model: Any, name: str) -> None:
    model.save(name, create_model_card=False)


def make_embedders() -> None:
    if is_wanted("bert-dense"):
        make("bert-dense", transformers.BertModel, word_pieces(), "float32", **encoder(64, 2))
        dense = [modules.Dense(6 * 64, 21), modules.Dense(21, 12, bias=False, activation_function=torch.nn.Identity())]
        # Or the tanh would be saturated.
        dense[0].linear.weight.data /= 4
        pooled = [modules.Transformer("bert-dense", max_seq_length=150), modules.Pooling(64, POOLINGS), *dense]
        prompts = {"prompts": {"query": "query: ", "document": "passage: "}, "default_prompt_name": "document"}
        save(SentenceTransformer(modules=[*pooled, modules.Normalize()], **prompts), "bert-dense")
    if is_wanted("xlm-roberta-ragged"):
        name, settings = "xlm-roberta-ragged", encoder(52, 2) | {"hidden_act": "gelu_new", "type_vocab_size": 1}
        make(name, transformers.XLMRobertaModel, unigrams(), "float16", **settings)
        pooled = [modules.Transformer(name, max_seq_length=158), modules.Pooling(52, "cls")]
        save(SentenceTransformer(modules=pooled), name)
    if is_wanted("qwen3-embedding"):
        name = "qwen3-embedding"
        make(name, transformers.Qwen3Model, qwen_like(ends_text=True), "bfloat16", **sizes(32, 40, 4, 2, 32, 272))
        pooled = [modules.Transformer(name), modules.Pooling(32, "lasttoken"), modules.Normalize()]
        save(SentenceTransformer(modules=pooled), name)


def make_rerankers() -> None:
    if is_wanted("bert-two-labels"):
        kind = transformers.BertForSequenceClassification
        make("bert-two-labels", kind, word_pieces(), "float16", **encoder(64, 1), num_labels=2)
    if is_wanted("xlm-roberta-cross"):
        kind, tokenizer = transformers.XLMRobertaForSequenceClassification, unigrams()
        tokenizer.model_max_length = 158
        make("xlm-roberta-cross", kind, tokenizer, "float16", **encoder(48, 3), num_labels=1, type_vocab_size=1)
    qwen3 = sizes(32, 40, 4, 2, 32, 272) | {"max_position_embeddings": 640, "tie_word_embeddings": True}
    if is_wanted("qwen3-reranker"):
        make("qwen3-reranker", transformers.Qwen3ForCausalLM, qwen_like(), "bfloat16", **qwen3)
    if is_wanted("qwen3-cross"):
        tokenizer = qwen_like()
        tokenizer.chat_template = PAIR_TEMPLATE
        make("qwen3-cross", transformers.Qwen3ForCausalLM, tokenizer, "bfloat16", **qwen3)
        save(CrossEncoder("qwen3-cross"), "qwen3-cross")


def write(name: str, **recorded: Any) -> None:
    rounded = json.loads(json.dumps(recorded), parse_float=lambda digits: round(float(digits), 5))
    version = {"sentence_transformers": sentence_transformers.__version__}
    Path(f"{Path(name).name}.json").write_text(json.dumps(version | rounded, ensure_ascii=False) + "\n")


def record_embeddings(name: str, model: SentenceTransformer) -> None:
    write(name, texts=TEXTS, vectors=model.encode(TEXTS).tolist())


def record_scores(name: str, texts: list[str]) -> None:
    model = CrossEncoder(name, model_kwargs={"dtype": torch.float32})
    logits = model.predict([(QUERY, text) for text in texts], activation_fn=torch.nn.Identity()).tolist()
    write(name, query=QUERY, texts=texts, logits=[it[1] - it[0] if isinstance(it, list) else it for it in logits])


def record_qwen_scores(name: str) -> None:
    """As the model card of Qwen3-Reranker says, since it has no files for sentence-transformers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    no, yes = tokenizer.convert_tokens_to_ids(["no", "yes"])
    prompts = [tokenizer(QWEN_PROMPT.format(QUERY, text), return_tensors="pt").input_ids for text in TEXTS[:-1]]
    last = [model(prompt).logits[0, -1] for prompt in prompts]
    write(name, query=QUERY, texts=TEXTS[:-1], logits=[(logits[yes] - logits[no]).item() for logits in last])


def main() -> None:
    folder = Path(__file__).parent / "retrieval"
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    make_embedders()
    make_rerankers()
    real = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
    for name in filter(is_wanted, ["bert-dense", "xlm-roberta-ragged", "qwen3-embedding", *real]):
        record_embeddings(name, SentenceTransformer(name, model_kwargs={"dtype": torch.float32}))
    if is_wanted("bert-adapter"):
        model = SentenceTransformer("bert-dense")
        adapt(model[0].auto_model, Path("bert-adapter"), target_modules=["query", "key", "value", "dense"])
        record_embeddings("bert-adapter", model)
    for name in filter(is_wanted, ["bert-two-labels", "xlm-roberta-cross", "cross-encoder/ms-marco-MiniLM-L6-v2"]):
        record_scores(name, TEXTS)
    if is_wanted("qwen3-cross"):
        record_scores("qwen3-cross", TEXTS[:-1])
    if is_wanted("qwen3-reranker"):
        record_qwen_scores("qwen3-reranker")


if __name__ == "__main__":
    main()
