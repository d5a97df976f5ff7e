"""Tiny embedders and rerankers, whole: tokenizer, weights, pooling and head, from text to result.

What transformers makes of each is stored, for tests that have no torch.
To regenerate: python -m tests.embeddings.pipelines [PATTERN]
"""

import base64
import json
import re
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from refllm.convert import convert_model
from refllm.tools.tiny_vocabulary import wordpiece_metadata
from tests.convert.checkpoints import bpe_files, safetensors, write_files
from tests.models import hf_models
from tests.models.hf_models import MODELS
from tests.models.results import load_results, save_results

QUERY = "What is the capital of France?"
TEXTS = [
    "Paris is the capital.",
    "Once upon a time there was a little system that read one token after another, and then it wrote a story",
    "nothing happens in winter",
]
QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {}\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_ADDED = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}


def _template(single, pair, ids):
    """Each is written as the `tokenizers` package writes them: "[CLS] $A [SEP] $B:1"."""

    def item(word):
        name, _, kind = word.partition(":")
        return {
            "Sequence" if name[0] == "$" else "SpecialToken": {
                "id": name.lstrip("$"),
                "type_id": int(kind or 0),
            }
        }

    return {
        "type": "TemplateProcessing",
        "single": [*map(item, single.split())],
        "pair": [*map(item, pair.split())],
        "special_tokens": {text: {"id": text, "ids": [i], "tokens": [text]} for text, i in ids.items()},
    }


def wordpiece():
    texts = wordpiece_metadata()["tokenizer.ggml.tokens"]
    texts = texts[:5] + [text[1:] if text[0] == "▁" else "##" + text for text in texts[5:]]
    normalizer = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
    model = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": texts[i], **_ADDED} for i in range(5)],
        "normalizer": {"type": "BertNormalizer", **normalizer},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": _template(
            "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", {"[CLS]": 2, "[SEP]": 3}
        ),
        "model": {"type": "WordPiece", "vocab": {text: i for i, text in enumerate(texts)}, **model},
    }


@cache
def character_map():
    """SentencePiece's NFKC, which XLM-R has."""
    spec = sentencepiece_model_pb2.NormalizerSpec()
    spec.ParseFromString(
        sentencepiece.SentencePieceNormalizer(rule_name="nmt_nfkc").serialized_normalizer_spec()
    )
    return spec.precompiled_charsmap


def unigram():
    markers = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = ["▁", "P", "W", "F", "O", *wordpiece_metadata()["tokenizer.ggml.tokens"][5:-5]]
    scores = np.random.default_rng(0).uniform(-12, -3, len(pieces)).astype(np.float32).tolist()
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": text, **_ADDED} for i, text in enumerate(markers)],
        "normalizer": {
            "type": "Precompiled",
            "precompiled_charsmap": base64.b64encode(character_map()).decode(),
        },
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
        "post_processor": _template("<s> $A </s>", "<s> $A </s> </s> $B </s>", {"<s>": 0, "</s>": 2}),
        "model": {
            "type": "Unigram",
            "unk_id": 3,
            "vocab": [*([text, 0.0] for text in markers), *map(list, zip(pieces, scores, strict=True))],
        },
    }


def bpe(single="$A", pair="$A $B"):
    tokenizer = bpe_files()["tokenizer.json"]
    tokenizer["post_processor"] = _template(single, pair, {"<|endoftext|>": 0, "<|im_start|>": 1})
    vocab = tokenizer["model"]["vocab"]
    for word in ("yes", "no"):  # each takes the place of the last merge
        vocab[word] = vocab.pop("".join(tokenizer["model"]["merges"].pop()))
    return tokenizer


def between_markers():
    return bpe("<|im_start|> $A <|endoftext|>", "<|im_start|> $A <|endoftext|> $B <|endoftext|>")


def ending_in_a_marker():
    """As Qwen3-Embedding's, in a token that is not the config's EOS."""
    return bpe("$A <|endoftext|>", "$A $B <|endoftext|>")


class Pipeline(NamedTuple):
    model_class: str
    config: dict
    tokenizer: object
    pooling: str = "rank"
    dense: tuple = ()  # for each layer, its width, its activation, and whether it has a bias


_ONE_LABEL = {"num_labels": 1}
PIPELINES = {
    "bert-reranker": Pipeline("BertForSequenceClassification", MODELS["bert"][1] | _ONE_LABEL, wordpiece),
    "xlm-roberta-reranker": Pipeline(
        "XLMRobertaForSequenceClassification",
        MODELS["xlm-roberta"][1] | _ONE_LABEL | {"pad_token_id": 1},
        unigram,
    ),
    "qwen3-reranker": Pipeline("Qwen3ForCausalLM", MODELS["qwen3"][1], bpe),
    "qwen3-classifier": Pipeline("Qwen3ForSequenceClassification", MODELS["qwen3"][1] | _ONE_LABEL, bpe),
    "qwen3-embedding": Pipeline("Qwen3Model", MODELS["qwen3"][1], ending_in_a_marker, "lasttoken"),
    "modern-bert-reranker": Pipeline(
        "ModernBertForSequenceClassification", MODELS["modern-bert"][1] | _ONE_LABEL, between_markers
    ),
    "modern-bert-mean-reranker": Pipeline(
        "ModernBertForSequenceClassification",
        MODELS["modern-bert"][1] | _ONE_LABEL | {"classifier_pooling": "mean", "hidden_activation": "silu"},
        between_markers,
    ),
    "nomic-embed": Pipeline(*MODELS["nomic-bert"], wordpiece, "mean_tokens"),
    "embeddinggemma": Pipeline(
        *MODELS["gemma-embedding"],
        between_markers,
        "mean_tokens",
        ((160, "Identity", False), (96, "Identity", False)),
    ),
    "bert-dense": Pipeline("BertModel", MODELS["bert"][1], wordpiece, "cls_token", ((40, "Tanh", True),)),
}


def write_pipeline(name, folder):
    """Add the tokenizer and sentence-transformers' files to a checkpoint. Returns the dense layers."""
    pipeline = PIPELINES[name]
    files = {"tokenizer.json": pipeline.tokenizer()}
    if pipeline.tokenizer in (wordpiece, unigram):
        files["tokenizer_config.json"] = {}
    modules = {"": "Transformer", "1_Pooling": "Pooling"}
    layers = []
    n_in = pipeline.config["hidden_size"]
    for number, (n_out, activation, has_bias) in enumerate(pipeline.dense, 2):
        rng = np.random.default_rng(number)
        weights = {"linear.weight": rng.normal(0, n_in**-0.5, (n_out, n_in)).astype("f")}
        weights |= {"linear.bias": rng.normal(0, 0.3, n_out).astype("f")} if has_bias else {}
        modules[f"{number}_Dense"] = "Dense"
        files[f"{number}_Dense/config.json"] = {
            "in_features": n_in,
            "out_features": n_out,
            "bias": has_bias,
            "activation_function": f"torch.nn.{activation}",
        }
        write_files(folder, {f"{number}_Dense/model.safetensors": safetensors(weights)})
        layers.append((weights, activation))
        n_in = n_out
    if name == "qwen3-reranker":
        modules = {"": "Transformer", "1_LogitScore": "LogitScore"}
    if pipeline.pooling != "rank" or name == "qwen3-reranker":
        files["modules.json"] = [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(modules.items())
        ]
    if pipeline.pooling != "rank":
        files["1_Pooling/config.json"] = {
            "word_embedding_dimension": pipeline.config["hidden_size"],
            "pooling_mode_mean_tokens": False,
            f"pooling_mode_{pipeline.pooling}": True,
        }
    write_files(folder, {path: json.dumps(content).encode() for path, content in files.items()})
    return layers


def checkpoint(name, folder):
    hf_models.write_checkpoint(folder, hf_models.stored_layout(name))
    write_pipeline(name, folder)
    return folder


def converted(name, folder, outtype="F32"):
    return convert_model(checkpoint(name, folder / name), folder / f"{name}.gguf", outtype)


def stored_results(name):
    return load_results("transformers", name)["results"]


def transformers_results(name, folder):
    """A score or an embedding for each text, and the checkpoint's layout."""
    import torch
    from tokenizers import Tokenizer

    pipeline = PIPELINES[name]
    model, layout = hf_models.transformers_model(name, folder, PIPELINES)
    layers = write_pipeline(name, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def run(*texts):
        encoded = tokenizer.encode(*texts)
        types = {"token_type_ids": torch.tensor([encoded.type_ids])} if any(encoded.type_ids) else {}
        return model(torch.tensor([encoded.ids]), **types)[0][0]

    def result(text):
        if name == "qwen3-reranker":
            answers = [tokenizer.token_to_id(word) for word in ("yes", "no")]
            return run(QWEN3_PROMPT.format(QUERY, text))[-1, answers].softmax(0)[0]
        if name == "qwen3-classifier":
            return run(QWEN3_PROMPT.format(QUERY, text))[0].sigmoid()
        if pipeline.pooling == "rank":
            return run(QUERY, text)[0]
        states = run(text)
        x = {"mean_tokens": states.mean(0), "cls_token": states[0], "lasttoken": states[-1]}[pipeline.pooling]
        for weights, activation in layers:
            x = getattr(torch.nn, activation)()(
                torch.nn.functional.linear(x, *map(torch.tensor, weights.values()))
            )
        return x

    return np.array([result(text).numpy() for text in TEXTS]), layout


def regenerate(pattern=""):
    for name in filter(re.compile(pattern).search, PIPELINES):
        with tempfile.TemporaryDirectory() as folder:
            results, layout = transformers_results(name, Path(folder))
        save_results(
            "transformers", name, {"layout": np.array(json.dumps(layout).encode()), "results": results}
        )


if __name__ == "__main__":
    regenerate(*sys.argv[1:])
