"""Kernel fusion. In decode, a small kernel takes no longer than its launch, so fewer launches are faster.

Some kernels do a neighbour's work as a prologue or an epilogue, and independent launches of one kernel are
merged. For one token, a llama layer is then 6 launches, and a Gated DeltaNet layer 7.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator

from refllm.backends.cuda.compiler import MAX_MERGED
from refllm.backends.cuda.launch import Launch
from refllm.backends.cuda.ops.rows import GATHER, NORMALIZE, POINTWISE, ROPE, function_name
from refllm.backends.recording import Buffer


class Fuser:
    """Edits a tape's launches. Each rule looks at one launch, and yields the launches that it fuses away.

    Each temporary is written once. So a result may be written earlier than it was, and a launch may move
    later, to its only reader.
    """

    def __init__(self, results: Collection[Buffer], counters: Callable[[int], Buffer]) -> None:
        """`counters(n)` gives n zeros on the GPU, for `handoff.cuh`."""
        self._results = results
        self._counters = counters

    def fuse(self, launches: list[Launch]) -> list[Launch]:
        rules = (self._rope, self._columns, self._residual, self._activation, self._gated_norm, self._int8)
        for rule in (*rules, self._glu_epilogue, self._norm_epilogue):
            self._uses = Counter([*self._results, *(one for launch in launches for one in launch.buffers)])
            self._producers = {buffer: launch for launch in launches for buffer in launch.written}
            fused_away = {gone for launch in launches for gone in rule(launch)}
            launches = [launch for launch in launches if launch not in fused_away]
        return launches

    def _rope(self, launch: Launch) -> Iterator[Launch]:
        """`store` and `attend` apply RoPE as they load a head, if its pairs come in eights."""
        rope = self._private_producer(launch, "x")
        if rope and rope.kernel is ROPE and _is_free(launch, "cos_sin"):
            head_dim = dict(launch.kernel.source.macros)["KEY_DIM"]
            if (
                rope.fields["head_dim"] == head_dim
                and rope.fields["pairs"] % 8 == rope.fields["head_dim"] % 8 == 0
            ):
                launch.fields |= {name: rope.fields[name] for name in ("x", "cos_sin", "pairs", "neox")}
                yield rope

    def _columns(self, launch: Launch) -> Iterator[Launch]:
        """`delta_rule` reads q, k and v where they lie in a wider row, if its vector loads stay aligned."""
        for name in "qkv" if launch.kernel.name == "delta_rule" else ():
            gather = self._private_producer(launch, name)
            if gather and gather.kernel is GATHER and "rows" not in gather.fields:
                first, stride, width = (
                    gather.fields[key] for key in ("first_column", "width_in", "width_out")
                )
                if width == launch.fields[f"{name}_stride"] and first % 4 == stride % 4 == 0:
                    launch.fields |= {
                        name: gather.fields["x"],
                        f"{name}_first": first,
                        f"{name}_stride": stride,
                    }
                    yield gather

    def _residual(self, add: Launch) -> Iterator[Launch]:
        """A product or `mix` adds the residual. It moves to the sum, where both inputs are ready."""
        for mine, other in (("y", "x"), ("x", "y")) if _applies(add, "add") else ():
            if (source := self._private_producer(add, mine)) and _is_free(source, "residual"):
                add.become(source, residual=add.fields[other], out=add.fields["out"])
                yield source
                return

    def _activation(self, launch: Launch) -> Iterator[Launch]:
        """The convolution applies an activation function."""
        source = self._private_producer(launch, "x")
        if source and _applies(launch, "activate_") and _is_free(source, "function"):
            source.fields |= {"function": launch.fields["function"], "out": launch.fields["out"]}
            yield launch

    def _gated_norm(self, glu: Launch) -> Iterator[Launch]:
        """A norm whose result is the `up` of a GLU applies the gate."""
        norm = self._private_producer(glu, "y")
        if norm and _applies(glu, "gate_") and _is_free(norm, "gate"):
            glu.become(
                norm, gate=glu.fields["x"], gate_function=glu.fields["function"], out=glu.fields["out"]
            )
            yield norm

    def _int8(self, launch: Launch) -> Iterator[Launch]:
        """Whatever writes a product's input also quantizes it, and writes floats only if they are read."""
        source = self._producers.get(launch.fields["x"]) if _applies(launch, "copy") else None
        if source and _is_free(source, "rounded") and source.fields["width"] % 32 == 0:
            source.fields["rounded"] = launch.fields["rounded"]
            if self._private_producer(launch, "x"):
                del source.fields["out"]
            yield launch

    def _glu_epilogue(self, glu: Launch) -> Iterator[Launch]:
        """For one token, the products with the gate and up matrices become one, which also does the GLU."""
        gate, up = (self._private_producer(glu, name) for name in ("x", "y"))
        if not (gate and up and _applies(glu, "gate_") and _takes_epilogue(gate) and _takes_epilogue(up)):
            return
        n_out = gate.fields["n_out"]
        plain = all(_is_free(product, name) for product in (gate, up) for name in ("bias", "residual"))
        if plain and gate.kernel == up.kernel and gate.fields["x"] is up.fields["x"] and n_out % 32 == 0:
            epilogue = self._epilogue(glu, n_out // 32) | {"gate_function": glu.fields["function"]}
            both = {"out": Buffer(2 * 4 * n_out), "n_rows": 2, "rows_per_input": 2}
            glu.become(gate, up_weights=up.fields["weights"], **both, **epilogue)
            glu.blocks *= 2
            yield from (gate, up)

    def _norm_epilogue(self, norm: Launch) -> Iterator[Launch]:
        """For one token, a product also does the RMSNorm of its whole result."""
        source = self._producers.get(norm.fields["x"]) if norm.kernel is NORMALIZE else None
        plain = _is_free(norm, "bias") and _is_free(norm, "gate")
        if source and plain and norm.blocks == 1 and _takes_epilogue(source):
            source.fields |= self._epilogue(norm, 1)
            source.fields |= {"norm_weight": norm.fields["weight"], "eps": norm.fields["eps"]}
            yield norm

    def _epilogue(self, launch: Launch, n_counters: int) -> dict[str, Buffer]:
        outputs = {
            f"epilogue_{name}": launch.fields[name] for name in ("out", "rounded") if name in launch.fields
        }
        return outputs | {"counters": self._counters(n_counters)}

    def _private_producer(self, launch: Launch, field: str) -> Launch | None:
        """The launch that writes this input, if nothing else reads it."""
        buffer = launch.fields.get(field)
        return self._producers.get(buffer) if buffer and self._uses[buffer] == 2 else None


def schedule(launches: list[Launch]) -> list[list[Launch]]:
    """Groups of launches to merge, in order. Each launch goes as early as its inputs allow."""
    last_write: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    groups: dict[tuple, list[Launch]] = {}
    for launch in launches:
        before = [last_write.get(buffer, 0) for buffer in launch.buffers]
        level = 1 + max(before + [last_use.get(buffer, 0) for buffer in launch.written])
        last_write |= dict.fromkeys(launch.written, level)
        last_use |= {buffer: max(level, last_use.get(buffer, 0)) for buffer in launch.buffers}
        groups.setdefault((level, launch.kernel, launch.threads), []).append(launch)
    return [
        group[start : start + MAX_MERGED]
        for _, group in sorted(groups.items(), key=lambda item: item[0][0])
        for start in range(0, len(group), MAX_MERGED)
    ]


def _is_free(launch: Launch, field: str) -> bool:
    """Whether its kernel has this optional field, and it is still unset."""
    return field in launch.kernel.args.fields and field not in launch.fields


def _applies(launch: Launch, prefix: str) -> bool:
    """Whether it is a pointwise launch whose function has a name that starts like this."""
    return launch.kernel is POINTWISE and function_name(launch.fields["function"]).startswith(prefix)


def _takes_epilogue(launch: Launch) -> bool:
    one_token = launch.kernel.name == "matvec" and launch.fields["n_rows"] == 1
    return one_token and _is_free(launch, "routing") and _is_free(launch, "counters")
