"""Kernel fusion. A dispatch costs more than a small kernel's work, so products and attention take that on.

A llama layer is then 8 dispatches: Q; K and V; the cache write; attention; the merge of its splits; the
output product; gate and up; down. Each temporary is written once, so a launch may move to any place between
its inputs and its readers.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator

from refllm.backends.recording import Buffer
from refllm.backends.webgpu.launch import Launch
from refllm.backends.webgpu.ops.products import Product
from refllm.backends.webgpu.shader import FUNCTIONS

GLUS = {number for name, number in FUNCTIONS.items() if name.startswith("gate_")}
OUTPUTS = ("out", "second_out")


class Fuser:
    """Each rule looks at one launch, and yields the launches that it fuses away."""

    def __init__(self, results: Collection[Buffer]) -> None:
        self._results = results
        self._order: dict[Launch, int] = {}  # the place of each launch that is left

    def fuse(self, launches: list[Launch]) -> list[Launch]:
        for rule in (self._rope, self._norm, self._residual, self._pair, self._glu):
            self._order = {launch: number for number, launch in enumerate(launches)}
            self._reads: dict[Buffer, list[tuple[Launch, str]]] = defaultdict(list)
            for launch in launches:
                for name, value in launch.fields.items():
                    if isinstance(value, Buffer) and name not in OUTPUTS:
                        self._reads[value].append((launch, name))
            for launch in launches:
                for fused_away in rule(launch) if launch in self._order else ():
                    del self._order[fused_away]
            launches = sorted(self._order, key=self._order.__getitem__)
        return launches

    def _rope(self, rope: Launch) -> Iterator[Launch]:
        """`store` and `attend` apply RoPE as they load a head."""
        readers = self._readers_of_x(rope) if rope.kernel.name == "rope" else []
        if readers and all(reader.fields.get("key_dim") == rope.fields["width"] for reader in readers):
            for reader in readers:
                reader.fields |= {name: rope.fields[name] for name in ("x", "cos_sin", "pairs", "neox")}
            yield rope

    def _norm(self, norm: Launch) -> Iterator[Launch]:
        """A product reads all of its input anyway, so it can do the RMSNorm before it."""
        is_rms_norm = norm.kernel.name == "normalize_rows" and "bias" not in norm.fields
        readers = self._readers_of_x(norm) if is_rms_norm else []
        if readers and all(reader.fields.get("n_in") == norm.fields["width"] for reader in readers):
            for reader in readers:
                reader.fields |= {
                    "x": norm.fields["x"],
                    "norm": norm.fields["weight"],
                    "eps": norm.fields["eps"],
                }
            yield norm

    def _residual(self, product: Launch) -> Iterator[Launch]:
        """A product adds the residual. It moves to the sum, where both inputs are ready."""
        add, name = self._only_reader(product.fields["out"]) if _is_plain(product) else (None, "")
        if add and add in self._order and _function(add) == FUNCTIONS["add"]:
            residual = add.fields["x" if name == "y" else "y"]
            product.fields |= {"bias_or_residual": residual, "is_residual": 1, "out": add.fields["out"]}
            self._order[product] = self._order[add]
            yield add

    def _pair(self, first: Launch) -> Iterator[Launch]:
        """Two products of one input with matrices of one shape become the two sides of one."""
        if not (isinstance(first, Product) and _is_plain(first)):
            return
        for second, _ in self._reads[first.fields["x"]]:
            is_later = self._order.get(second, -1) > self._order[first]
            if is_later and isinstance(second, Product) and _alike(first, second):
                first.matrices += second.matrices
                first.fields["second_out"] = second.fields["out"]
                yield second
                return

    def _glu(self, pair: Launch) -> Iterator[Launch]:
        """The pair of gate and up applies the GLU."""
        if "second_out" not in pair.fields:
            return
        reads = [self._only_reader(pair.fields[name]) for name in OUTPUTS]
        glu, _ = reads[0]
        if glu and reads == [(glu, "x"), (glu, "y")] and _function(glu) in GLUS:
            pair.fields |= {"function": glu.fields["function"], "out": glu.fields["out"]}
            del pair.fields["second_out"]
            yield glu

    def _readers_of_x(self, launch: Launch) -> list[Launch]:
        """The launches that read its result, if all take it as their x and the host does not want it."""
        reads = self._reads[launch.fields["out"]]
        as_x = all(name == "x" for _, name in reads) and launch.fields["out"] not in self._results
        return [reader for reader, _ in reads] if as_x else []

    def _only_reader(self, buffer: Buffer) -> tuple[Launch | None, str]:
        reads = self._reads[buffer]
        return reads[0] if len(reads) == 1 and buffer not in self._results else (None, "")


def _function(launch: Launch) -> int:
    return launch.fields.get("function", 0) if launch.kernel.name == "pointwise" else 0


def _is_plain(launch: Launch) -> bool:
    """Whether it is a product of one matrix that only writes its result."""
    return isinstance(launch, Product) and not launch.fields.keys() & {"bias_or_residual", "second_out"}


def _alike(first: Product, second: Product) -> bool:
    (a,), (b, *_) = first.matrices, second.matrices
    same_fields = _is_plain(second) and first.fields | {"out": None} == second.fields | {"out": None}
    return same_fields and a.shape == b.shape and a.shard_outputs == b.shard_outputs
