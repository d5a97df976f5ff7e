"""Run llama.cpp through ctypes and its evaluation callback. A script: the request is JSON on standard input.

It imports nothing of refllm's, and needs no header, so that it works with whatever build the user has.
"""

import ctypes
import json
import os
import sys
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

LOG_ERROR = 4
DTYPES = {0: np.float32, 1: np.float16, 26: np.int32}  # by ggml_type
COMPUTED = 16  # a flag; a graph may have branches that are skipped
# Results that cannot be identified by a weight, under llama.cpp's names for them.
LABELS = {b"attn_pregate": "attend", b"ffn_moe_out": "mix", b"l_out": "out", b"nemotron_h_block_out": "out"}
VIEWS = ("RESHAPE", "VIEW", "CONT")


class GgmlTensor(ctypes.Structure):
    """The start of `ggml_tensor`."""


GgmlTensor._fields_ = [
    ("type", c_int32),
    ("buffer", c_void_p),
    ("ne", c_int64 * 4),  # the shape, fastest axis first
    ("nb", c_size_t * 4),  # the strides
    ("op", c_int32),
    ("op_params", c_int32 * 16),
    ("flags", c_int32),
    ("src", POINTER(GgmlTensor) * 10),
    ("view_src", c_void_p),
    ("view_offs", c_size_t),
    ("data", c_void_p),
    ("name", ctypes.c_char * 64),
]


class OpaqueParams(ctypes.Structure):
    """Large enough for any version's params struct. Those are passed in memory, so spare bytes are safe."""

    _fields_ = [("words", c_int32 * 256)]


class TokenBatch(ctypes.Structure):
    _fields_ = [
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        ("embd", c_void_p),
        ("pos", POINTER(c_int32)),
        ("n_seq_id", POINTER(c_int32)),
        ("seq_id", POINTER(POINTER(c_int32))),
        ("logits", POINTER(ctypes.c_int8)),
    ]


EvalCallback = CFUNCTYPE(c_bool, POINTER(GgmlTensor), c_bool, c_void_p)
LogCallback = CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_reg_count": (c_size_t,),
    "ggml_backend_tensor_get": (None, POINTER(GgmlTensor), c_void_p, c_size_t, c_size_t),
    "ggml_get_name": (c_char_p, POINTER(GgmlTensor)),
    "ggml_nbytes": (c_size_t, POINTER(GgmlTensor)),
    "ggml_op_name": (c_char_p, c_int32),
    "llama_backend_init": (None,),
    "llama_batch_init": (TokenBatch, c_int32, c_int32, c_int32),
    "llama_context_default_params": (OpaqueParams,),
    "llama_decode": (c_int32, c_void_p, TokenBatch),
    "llama_free": (None, c_void_p),
    "llama_get_logits_ith": (POINTER(ctypes.c_float), c_void_p, c_int32),
    "llama_init_from_model": (c_void_p, c_void_p, OpaqueParams),
    "llama_log_set": (None, LogCallback, c_void_p),
    "llama_model_default_params": (OpaqueParams,),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_model_load_from_file": (c_void_p, c_char_p, OpaqueParams),
    "llama_set_embeddings": (None, c_void_p, c_bool),
    "llama_set_n_threads": (None, c_void_p, c_int32, c_int32),
    "llama_tokenize": (c_int32, c_void_p, c_char_p, c_int32, POINTER(c_int32), c_int32, c_bool, c_bool),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
}


class Library:
    def __init__(self, path: Path) -> None:
        beside = [
            file for file in path.parent.glob("*ggml*.dll") if file.stem.endswith(("ggml", "ggml-base"))
        ]
        libraries = [ctypes.CDLL(str(file)) for file in (path, *beside)]  # only Windows needs each by name
        for name, (result, *arguments) in SIGNATURES.items():
            function = next((getattr(library, name) for library in libraries if hasattr(library, name)), None)
            if function is None:
                sys.exit(f"error: {path} has no {name}; it is too old or too new")
            function.restype = result
            function.argtypes = arguments
            setattr(self, name, function)
        self.has_branches = any(hasattr(library, "ggml_build_forward_select") for library in libraries)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


class Observer:
    """Collects one pass's tensors, each as [T, values], under these keys:

    - a weight's name less ".weight": the op's result, with its bias or scale; and with ":input", its input
    - blk.N.rope.0 and .1 (Q and K), blk.N.attend, blk.N.route, blk.N.mix and blk.N.out
    """

    def __init__(self, lib: Library, weights: list[str]) -> None:
        self.lib = lib
        self.weights = set(weights)
        self.start(0)

    def start(self, n_tokens: int) -> None:
        self.n_tokens = n_tokens
        self.layer = ""
        self.found: dict[str, np.ndarray] = {}
        self.keys: dict[int, str] = {}  # by the node's address
        self.norm_inputs: dict[int, np.ndarray] = {}
        self.experts = np.empty(0)

    def __call__(self, pointer: Any, ask: bool, _: object) -> bool:
        """Asking for every node makes each run alone: its inputs are there before, and its result after."""
        if not self.n_tokens:
            return False
        try:
            node = pointer.contents
            if self.lib.ggml_get_name(node) != node.name:
                raise RuntimeError("this build's ggml_tensor has a layout that refllm does not know")
            op = self.lib.ggml_op_name(node.op).decode()
            if self.lib.has_branches and not node.flags & COMPUTED:
                return True
            if not ask:
                self.computed(node, op, *(source.contents if source else None for source in node.src[:3]))
            elif op in ("RMS_NORM", "NORM"):  # it may work in place
                self.norm_inputs[ctypes.addressof(node)] = self.read(node.src[0].contents)
        except Exception as error:  # ctypes would print it and go on
            print(f"error: {error!r}", file=sys.stderr, flush=True)
            os._exit(1)
        return True

    def computed(self, node: GgmlTensor, op: str, first: Any, second: Any, third: Any) -> None:
        stem, role = self.weight(first if op in ("MUL_MAT", "MUL_MAT_ID", "GET_ROWS") else second)
        before = self.key_of(first)
        if stem.startswith("blk."):
            self.layer = ".".join(stem.split(".")[:2])
        if op in ("MUL_MAT", "MUL_MAT_ID") and role == "weight":
            stem = "output" if stem == "token_embd" else stem
            by_head = op == "MUL_MAT" and first.ne[2] > 1  # then the heads are outermost, not the tokens
            self.keep(stem, node, self.read(second, by_head), by_head)
            self.experts = self.read(third) if op == "MUL_MAT_ID" else self.experts
        elif op in ("GET_ROWS", "SSM_CONV") and role == "weight":
            self.keep(stem, node)
        elif op == "MUL" and role == "weight" and ctypes.addressof(first) in self.norm_inputs:
            self.keep(stem, node, self.norm_inputs.pop(ctypes.addressof(first)))
        elif op in ("ADD", "ADD_ID", "MUL") and role in ("bias", "scale") and before:
            self.amend(before, node, first)
        elif op == "MUL" and before.endswith("_exps") and f"{before}.scale" in self.weights:
            self.keep(f"{before}.scale", node)
        elif op == "MUL" and before.removesuffix(".scale").endswith("ffn_down_exps"):
            self.found[f"{self.layer}.route"] = np.hstack([self.experts, self.read(second)], dtype=np.float32)
            if f"{before}:times" in self.found:  # so the MUL before only undid a scaling of the input
                product = before.removesuffix(".scale")
                del self.found[product], self.found[f"{product}:input"]
                self.found[before] = self.found[f"{before}:times"]
            self.keys[ctypes.addressof(node)] = before
            self.found[f"{before}:times"] = self.read(node)
        elif op == "ROPE":
            self.keep(f"{self.layer}.rope.{int(f'{self.layer}.rope.0' in self.found)}", node)
        label, _, layer = node.name.partition(b"-")
        if label in LABELS and layer.isdigit():
            self.found[f"blk.{int(layer)}.{LABELS[label]}"] = self.read(node)

    def keep(
        self, key: str, node: GgmlTensor, input: np.ndarray | None = None, by_head: bool = False
    ) -> None:
        self.keys[ctypes.addressof(node)] = key
        self.found[key] = self.read(node, by_head)
        if input is not None:
            self.found[f"{key}:input"] = input

    def amend(self, key: str, node: GgmlTensor, source: GgmlTensor) -> None:
        """A bias or scale applies to all of an earlier result, or to a view of some of its columns."""
        values = self.read(node)
        is_part = values.shape != self.found[key].shape
        if is_part and self.lib.ggml_op_name(source.op) == b"CONT":  # a copy, so the result stays as it was
            return
        start = source.view_offs // 4 if is_part else 0
        self.keys[ctypes.addressof(node)] = key
        self.found[key][:, start : start + values.shape[1]] = values

    def weight(self, node: GgmlTensor | None) -> tuple[str, str]:
        """Such as ("blk.0.attn_q", "bias"). A copy on another device is called DEVICE#NAME#0."""
        name = node.name.decode(errors="replace") if node else ""
        name = name.split("#")[1] if name.count("#") == 2 else name
        stem, _, role = name.rpartition(".")
        return (stem, role) if name in self.weights else ("", "")

    def key_of(self, node: GgmlTensor | None) -> str:
        while node and self.lib.ggml_op_name(node.op).decode() in VIEWS:
            node = node.src[0].contents
        return self.keys.get(ctypes.addressof(node), "") if node else ""

    def read(self, node: GgmlTensor, by_head: bool = False) -> np.ndarray:
        raw = np.empty(self.lib.ggml_nbytes(node), np.uint8)
        self.lib.ggml_backend_tensor_get(node, raw.ctypes.data, 0, len(raw))
        values = np.ndarray(node.ne[::-1], DTYPES[node.type], raw, strides=node.nb[::-1])
        values = values.swapaxes(1, 2) if by_head else values
        return values.astype(np.float32, order="C").reshape(self.n_tokens, -1)


def new_context(lib: Library, model: int, request: dict[str, Any], callback: Any) -> int:
    params = lib.llama_context_default_params()
    words = params.words
    # Fields come and go, so find the callback by what follows it: its data, and two cache types of F16.
    at = next((i for i in range(8, 64, 2) if words[i : i + 6] == [0, 0, 0, 0, 1, 1]), None)
    if at is None or ctypes.sizeof(c_void_p) != 8:
        sys.exit("error: this build's llama_context_params has a layout that refllm does not know")
    words[:3] = [request["n_ctx"]] * 3  # n_ctx, n_batch and n_ubatch
    words[at + 4 : at + 6] = [request["cache_type"]] * 2
    c_void_p.from_buffer(params, 4 * at).value = ctypes.cast(callback, c_void_p).value
    context = lib.llama_init_from_model(model, params) or sys.exit("error: no context could be made")
    lib.llama_set_n_threads(context, request["threads"], request["threads"])
    if not request["causal"]:
        lib.llama_set_embeddings(context, True)
    return context


def decode(lib: Library, context: int, tokens: list[int], start: int, n_vocab: int) -> np.ndarray:
    batch = lib.llama_batch_init(len(tokens), 0, 1)
    batch.n_tokens = len(tokens)
    for i, token in enumerate(tokens):
        batch.token[i] = token
        batch.pos[i] = start + i
        batch.n_seq_id[i] = 1
        batch.logits[i] = 1
        batch.seq_id[i][0] = 0
    if status := lib.llama_decode(context, batch):
        sys.exit(f"error: llama_decode returned {status}")
    rows = range(len(tokens) if n_vocab else 0)
    return np.array([np.ctypeslib.as_array(lib.llama_get_logits_ith(context, i), (n_vocab,)) for i in rows])


def load_model(request: dict[str, Any]) -> tuple[Library, int, Any]:
    """The library, the model, and the log's callback, which has to be kept alive."""
    lib = Library(Path(request["library"]))
    log = LogCallback(lambda level, text, _: level == LOG_ERROR and os.write(2, text))
    lib.llama_log_set(log, None)
    if not lib.ggml_backend_reg_count():  # a build whose backends are plug-ins
        lib.ggml_backend_load_all_from_path(os.fsencode(Path(request["library"]).parent))
    lib.llama_backend_init()
    model = lib.llama_model_load_from_file(os.fsencode(request["model"]), lib.llama_model_default_params())
    return lib, model or sys.exit("error: the model did not load"), log


def main(request: dict[str, Any], output: str) -> None:
    lib, model, _log = load_model(request)
    vocabulary = lib.llama_model_get_vocab(model)
    n_vocab = lib.llama_vocab_n_tokens(vocabulary) if request["causal"] else 0
    batches = [request["tokens"]]
    if request["prompt"] is not None:
        text = request["prompt"].encode(errors="surrogateescape")
        ids = (c_int32 * (4 * len(text) + 8))()
        batches = [ids[: lib.llama_tokenize(vocabulary, text, len(text), ids, len(ids), True, True)]]
        request["n_ctx"] = max(request["n_ctx"], len(batches[0]) + request["steps"])

    observer = Observer(lib, request["weights"])
    passes = []
    starts = [0]
    context = new_context(lib, model, request, callback := EvalCallback(observer))
    for step in range(1 + request["steps"]):
        observer.start(len(batches[-1]))
        logits = decode(lib, context, batches[-1], starts[-1], n_vocab)
        passes.append(observer.found | ({"logits": logits} if n_vocab else {}))
        if step < request["steps"]:
            starts.append(starts[-1] + len(batches[-1]))
            batches.append([int(logits[-1].argmax())])
    lib.llama_free(context)
    del callback  # it had to outlive the context
    if n_vocab:  # again with no callback, which lets llama.cpp fuse ops
        context = new_context(lib, model, request, None)
        for found, tokens, start in zip(passes, batches, starts, strict=True):
            found["logits.untraced"] = decode(lib, context, tokens, start, n_vocab)
    keys = [key for key in passes[0] if all(key in found for found in passes)]
    arrays: dict[str, Any] = {key: np.concatenate([found.pop(key) for found in passes]) for key in keys}
    np.savez(output, tokens=np.concatenate(batches), **arrays)


if __name__ == "__main__":
    main(json.load(sys.stdin), sys.argv[1])
    os._exit(0)  # llama.cpp may log while it unloads, when the callback is gone
