"""A kernel: WGSL files behind a few constants. Its arguments and bindings are read from the source."""

import re
import struct
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from refllm.backends.activations import ACTIVATIONS, GATES
from refllm.backends.webgpu import native

FOLDER = Path(__file__).parent
THREADS = 256  # as in `common.wgsl`

# For `apply` in `common.wgsl`. The number 0 leaves a value as it is.
_NAMES = [
    "add",
    "multiply",
    *(f"activate_{kind}" for kind in ACTIVATIONS),
    *(f"gate_{kind}" for kind in GATES),
]
FUNCTIONS = {name: number for number, name in enumerate(_NAMES, 1)}

_BINDING_TYPES = {"uniform": "uniform", "storage": "read-only-storage", "storage, read_write": "storage"}
_STRUCT_CODES = {"u32": "I", "f32": "f"}


@dataclass(frozen=True)
class Kernel:
    name: str  # of its entry point
    source: str

    @cached_property
    def args(self) -> dict[str, str]:
        """The type of each field of its struct `Args`."""
        (body,) = re.findall(r"struct Args \{(.*?)\}", re.sub("//.*", "", self.source), re.DOTALL)
        return dict(re.findall(r"(\w+): (\w+)", body))

    @cached_property
    def bindings(self) -> dict[str, str]:
        """The type of each buffer, in the order of their numbers."""
        found = re.findall(r"@binding\((\d+)\) var<(.*?)> (\w+)", self.source)
        assert [int(number) for number, *_ in found] == list(range(len(found))), self.name
        return {name: _BINDING_TYPES[space] for _, space, name in found}

    def pack_args(self, fields: dict[str, Any]) -> bytes:
        """Those that are left out are zero, and `has_NAME` says whether that buffer is given."""
        assert fields.keys() <= {*self.args, *self.bindings}, (self.name, fields)
        values = fields | {f"has_{name}": 1 for name in fields}
        codes = "".join(_STRUCT_CODES[kind] for kind in self.args.values())
        return struct.pack("<" + codes, *(values.get(name, 0) for name in self.args))


@cache
def kernel(name: str, *files: str, glue: str = "", **constants: int | str) -> Kernel:
    """WGSL has no includes and ignores order, so the files are simply joined."""
    numbered = {function.upper(): number for function, number in FUNCTIONS.items()}
    lines = [f"const {key} = {_literal(value)};" for key, value in (numbered | constants).items()]
    texts = [
        (FOLDER / f"{file}.wgsl").read_text("utf-8") for file in dict.fromkeys(["kernels/common", *files])
    ]
    return Kernel(name, "\n".join([*lines, glue, *texts]))


def _literal(value: int | str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value}u" if isinstance(value, int) else value


@cache
def compiled(gpu: Any, kernel: Kernel) -> tuple[Any, Any]:
    """The pipeline, and the layout of its bind group."""
    entries = [
        {"binding": number, "visibility": "COMPUTE", "buffer": {"type": kind}}
        for number, kind in enumerate(kernel.bindings.values())
    ]
    layout = gpu.create_bind_group_layout(entries=entries)
    stage = {"module": native.unguarded_shader(gpu, kernel.source), "entry_point": kernel.name}
    pipeline_layout = gpu.create_pipeline_layout(bind_group_layouts=[layout])
    return gpu.create_compute_pipeline(layout=pipeline_layout, compute=stage), layout
