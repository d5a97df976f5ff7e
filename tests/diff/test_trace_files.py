import json
import struct

import numpy as np
import pytest

from refllm.errors import RefllmError
from refllm.tools.diff import Trace, diff, record

METADATA = {"format": "refllm-trace", "version": "1"}
DTYPES = {"float32": "F32", "float16": "F16", "float64": "F64", "int32": "I32", "int64": "I64"}


def write(path, tensors, metadata=METADATA):
    """As another engine would, from the documentation alone."""
    header, data = {"__metadata__": metadata}, b""
    for name, array in tensors.items():
        span = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": DTYPES[array.dtype.name], "shape": array.shape, "data_offsets": span}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


@pytest.fixture(scope="module")
def trace(tiny):
    return record(tiny(), "reference", tokens=[5, 6, 7], steps=2, threads=1)


def test_a_trace_comes_back_as_it_was_saved(trace, tmp_path):
    trace.save(tmp_path / "a trace")
    loaded = Trace.load(tmp_path / "a trace")
    assert (loaded.prompt, loaded.engine, loaded.cache_type) == ([5, 6, 7], trace.engine, "f16")
    assert list(loaded.tensors) == list(trace.tensors)
    assert all(np.array_equal(loaded.tensors[name], values) for name, values in trace.tensors.items())


def test_flat_rows_half_precision_and_64_bit_ids_are_accepted(trace, tiny, tmp_path):
    tensors = {name: values.reshape(5, -1).astype(np.float16) for name, values in trace.tensors.items()}
    path = write(tmp_path / "t", tensors | {"tokens": trace.tokens.astype(np.int64)})
    assert diff(tiny(), path, threads=1)
    Trace.load(path).save(tmp_path / "copy")
    assert diff(tiny(), tmp_path / "copy", threads=1)


@pytest.mark.parametrize(
    ("changes", "metadata", "message"),
    [
        ({}, {}, "is not a trace"),
        ({}, METADATA | {"version": "3"}, "version 3"),
        ({}, METADATA | {"n_prompt": "9"}, "n_prompt is 9"),
        ({}, METADATA | {"n_prompt": "few"}, "not a valid trace"),
        ({}, METADATA | {"cache_type": "f8"}, "cache_type"),
        ({"tokens": None}, METADATA, "is not a trace"),
        ({"logits": None}, METADATA, "needs logits or"),
        ({"tokens": np.zeros(5, np.float32)}, METADATA, "tokens is F32"),
        ({"tokens": np.full(5, -1)}, METADATA, "tokens must be"),
        ({"tokens": np.full(5, 99999)}, METADATA, "outside the vocabulary"),
        ({"logits.rows": np.arange(1, 6)}, METADATA, "logits.rows must be"),
        ({"logits": np.zeros((4, 9), np.float32)}, METADATA, "needs 5 rows"),
        ({"logits": np.zeros((5, 9), np.float32)}, METADATA, "this model's has"),
        ({"logits": np.zeros((5, 9))}, METADATA, "F64"),
        ({"blk.0.attnq": np.zeros((5, 256), np.float32)}, METADATA, r"did you mean blk.0.attn_q\?"),
    ],
)
def test_a_bad_trace_is_refused_by_cause(changes, metadata, message, trace, tiny, tmp_path):
    tensors = {"tokens": trace.tokens, "logits": trace.tensors["logits"]} | changes
    path = write(
        tmp_path / "t", {name: array for name, array in tensors.items() if array is not None}, metadata
    )
    with pytest.raises(RefllmError, match=message):
        diff(tiny(), path, threads=1)


def test_a_cut_off_trace_is_refused(trace, tmp_path):
    trace.save(tmp_path / "t")
    content = (tmp_path / "t").read_bytes()
    for size in (0, 5, 100, len(content) - 1):
        (tmp_path / "cut").write_bytes(content[:size])
        with pytest.raises(RefllmError):
            Trace.load(tmp_path / "cut")
