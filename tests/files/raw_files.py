"""Model files built byte by byte, so that the readers are tested against something other than our writer."""

import struct

import numpy as np

from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import open_model
from refllm.quant import dequantize, quantize
from tests.tiny_vocab import spm_metadata


def raw_gguf(keys=(), tensors=(), data=b"", version=3):
    """Keys are (name, type, value bytes); tensors are (name, dimensions, type id, offset)."""
    size = "I" if version == 1 else "Q"
    header = b"GGUF" + struct.pack(f"<I2{size}", version, len(tensors), len(keys))
    for name, kind, value in keys:
        header += raw_string(name, size) + struct.pack("<I", kind) + value
    for name, dimensions, type_id, offset in tensors:
        rank = len(dimensions)
        header += raw_string(name, size) + struct.pack(
            f"<I{rank}{size}IQ", rank, *dimensions, type_id, offset
        )
    return header + bytes(-len(header) % 32) + data


def raw_string(text, size="Q"):
    return struct.pack(f"<{size}", len(text.encode())) + text.encode()


def legacy_weights(type_name, width=64, layers=2, heads=4, kv_heads=4, ffn=96, vocab=None):
    """Seeded tensors under their legacy names."""
    rng, kv_width = np.random.default_rng(0), width // heads * kv_heads
    vocab = vocab or len(spm_metadata()["tokenizer.ggml.tokens"])
    shapes = {"tok_embeddings": (vocab, width), "norm": (width,), "output": (vocab, width)}
    for layer in range(layers):
        shapes |= {
            f"layers.{layer}.attention.wq": (width, width),
            f"layers.{layer}.attention.wk": (kv_width, width),
            f"layers.{layer}.attention.wv": (kv_width, width),
            f"layers.{layer}.attention.wo": (width, width),
            f"layers.{layer}.attention_norm": (width,),
            f"layers.{layer}.feed_forward.w1": (ffn, width),
            f"layers.{layer}.feed_forward.w2": (width, ffn),
            f"layers.{layer}.feed_forward.w3": (ffn, width),
            f"layers.{layer}.ffn_norm": (width,),
        }
    return {
        f"{name}.weight": quantize(rng.uniform(0.5, 1.5, shape), "F32")
        if len(shape) == 1
        else quantize(rng.normal(0, 1.5 / shape[1] ** 0.5, shape), type_name)
        for name, shape in shapes.items()
    }


def raw_legacy(weights, magic=b"tjgg", version=3, heads=4, file_type=1):
    vocab, width = weights["output.weight"].shape
    layers = sum(name.endswith("wq.weight") for name in weights)
    out = bytearray(magic + (b"" if magic == b"lmgg" else struct.pack("<I", version)))
    out += struct.pack("<7I", vocab, width, 256, heads, layers, width // heads, file_type)
    tokens, scores = (spm_metadata()[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores"))
    for index in range(vocab):
        if index < 3 + 256:
            printed = (" \u2047 ".encode(), b"", b"")[index] if index < 3 else bytes([index - 3])
        else:
            printed = tokens[index].replace("▁", " ").encode()
        out += struct.pack("<I", len(printed)) + printed
        out += b"" if magic == b"lmgg" else struct.pack("<f", scores[index])
    for name, tensor in weights.items():
        rank = len(tensor.shape)
        out += struct.pack(f"<{3 + rank}I", rank, len(name), tensor.format.type_id, *tensor.shape[::-1])
        out += name.encode()
        out += bytes(-len(out) % 32 if magic == b"tjgg" else 0)
        out += _old_bytes(tensor, version)
    return bytes(out)


def _old_bytes(tensor, version):
    name = tensor.format.name
    if version == 3 or name in ("F32", "F16"):
        return tensor.data.tobytes()
    blocks, fields = tensor.blocks.reshape(-1), []
    for field in blocks.dtype.names:
        values = blocks[field]
        if field in ("d", "m") and name[:2] != "Q5":
            values = values.astype("<f4")
        if field == "qs" and version == 1 and name != "Q8_0":
            codes = np.concatenate([values & 15, values >> 4], axis=1)
            values = codes[:, 0::2] | codes[:, 1::2] << 4
        fields.append(np.ascontiguousarray(values).view(np.uint8).reshape(len(blocks), -1))
    return np.concatenate(fields, axis=1).tobytes()


def mutations(original, count, span):
    """Seeded damage within the first `span` bytes: cuts, flipped bits, deletions and extreme numbers."""
    rng = np.random.default_rng(0)
    extremes = [0, 1, 4, 5, 9, 42, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
    for _ in range(count):
        data = bytearray(original)
        for _ in range(rng.integers(1, 4)):
            at, kind = int(rng.integers(min(span, len(data)))), rng.integers(10)
            if kind == 0:
                del data[at + 1 :]
            elif kind == 1:
                del data[at + 1 : at + 1 + rng.integers(1, 9)]
            elif kind < 6:
                data[at] ^= 1 << int(rng.integers(8))
            else:
                number = extremes[rng.integers(len(extremes))]
                raw = number.to_bytes(4 if number < 2**32 else 8, "little")
                data[at : at + len(raw)] = raw
        yield bytes(data)


def count_refusals(folder, files, tensors_of=lambda path: open_model(path).tensors.values()):
    """Open and decode each file. Any error but ours, or one of several lines, fails the test."""
    refused = 0
    for number, data in enumerate(files):
        path = folder / f"damaged-{number}"
        path.write_bytes(data)
        try:
            for tensor in tensors_of(path):
                assert dequantize(tensor).shape == tensor.shape
        except (ModelFileError, UnsupportedError) as error:
            assert "\n" not in str(error)
            refused += 1
    return refused
