"""Kernel fusion. In decode, a small kernel takes no longer than its launch, so fewer launches are faster.

Some kernels do a neighbour's work as a prologue or an epilogue, and independent launches of one kernel are
merged. That halves the launches of a llama layer, to 10.
"""

from collections import Counter
from collections.abc import Collection

from refllm.backends.cuda.compiler import MAX_MERGED
from refllm.backends.cuda.launch import Launch
from refllm.backends.cuda.ops.rows import POINTWISE, ROPE, function_number
from refllm.backends.recording import Buffer


def fuse(launches: list[Launch], results: Collection[Buffer]) -> list[Launch]:
    """Edits the launches, and returns those that are left. Each temporary is written once, by one of them."""
    uses = Counter([*results, *(buffer for launch in launches for buffer in launch.buffers)])
    producer = {buffer: launch for launch in launches for buffer in launch.written}
    fused_away: set[Launch] = set()

    def private_producer(launch: Launch, field: str) -> Launch | None:
        """The launch that writes this input, if nothing else reads it."""
        buffer = launch.fields.get(field)
        return producer.get(buffer) if buffer and uses[buffer] == 2 else None

    for launch in launches:
        fields = launch.fields
        source = private_producer(launch, "x")
        if launch.kernel is not POINTWISE:  # RoPE moves into `store` and `attend`
            if (
                source
                and source.kernel is ROPE
                and _is_free(launch, "cos_sin")
                and _in_eights(source, launch)
            ):
                fields |= {name: source.fields[name] for name in ("x", "cos_sin", "pairs", "neox")}
                fused_away.add(source)
        elif fields["function"] == function_number("add"):  # a residual moves into a product
            for mine, other in (("y", "x"), ("x", "y")):
                if (source := private_producer(launch, mine)) and _is_free(source, "residual"):
                    # The product moves here, where what it is added to is sure to be ready.
                    launch.kernel = source.kernel
                    launch.blocks = source.blocks
                    launch.threads = source.threads
                    launch.fields = source.fields | {"residual": fields[other], "out": fields["out"]}
                    fused_away.add(source)
                    break
        elif "rounded" in fields:  # quantizing to int8 moves into the producer
            writer = producer.get(fields["x"])
            if writer and _is_free(writer, "rounded") and writer.fields["width"] % 32 == 0:
                writer.fields["rounded"] = fields["rounded"]
                if source:
                    del source.fields["out"]
                fused_away.add(launch)
        elif source and _is_free(source, "function") and not fields.keys() & {"y", "constant"}:
            # An activation moves into the convolution.
            source.fields |= {"function": fields["function"], "out": fields["out"]}
            producer[fields["out"]] = source
            fused_away.add(launch)
    return [launch for launch in launches if launch not in fused_away]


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


def _in_eights(rope: Launch, launch: Launch) -> bool:
    """Whether `load_head` can apply this RoPE."""
    head_dim = dict(launch.kernel.source.macros)["HEAD_DIM"]
    return (
        rope.fields["head_dim"] == head_dim and rope.fields["pairs"] % 8 == rope.fields["head_dim"] % 8 == 0
    )
