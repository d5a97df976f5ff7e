"""Fewer launches for the same arithmetic. In decoding, a small kernel costs no more than its launch.

Some kernels do a neighbour's work on the way in or out, and independent jobs for one kernel share a launch.
That halves the launches of a llama layer, to 10.
"""

from collections import Counter
from collections.abc import Collection

from refllm.backends.cuda.compiler import MAX_JOBS
from refllm.backends.cuda.launch import Launch
from refllm.backends.cuda.ops.rows import POINTWISE, ROPE, function_number
from refllm.backends.recording import Buffer


def fuse(launches: list[Launch], results: Collection[Buffer]) -> list[Launch]:
    """Edits the launches, and returns those that are left. Each temporary is written once, by one of them."""
    uses = Counter([*results, *(buffer for launch in launches for buffer in launch.buffers)])
    maker = {buffer: launch for launch in launches for buffer in launch.written}
    gone: set[Launch] = set()

    def private_maker(launch: Launch, field: str) -> Launch | None:
        """The launch that makes this input, if nothing else reads it."""
        buffer = launch.fields.get(field)
        return maker.get(buffer) if buffer and uses[buffer] == 2 else None

    for launch in launches:
        fields, source = launch.fields, private_maker(launch, "x")
        if launch.kernel is not POINTWISE:
            if source and source.kernel is ROPE and _lacks(launch, "turns") and _in_eights(source, launch):
                fields |= {name: source.fields[name] for name in ("x", "turns", "pairs", "neox")}
                gone.add(source)
        elif fields["function"] == function_number("add"):
            for mine, other in (("y", "x"), ("x", "y")):
                if (source := private_maker(launch, mine)) and _lacks(source, "residual"):
                    # The product moves here, where what it is added to is sure to be ready.
                    launch.kernel, launch.blocks, launch.threads = (
                        source.kernel,
                        source.blocks,
                        source.threads,
                    )
                    launch.fields = source.fields | {"residual": fields[other], "out": fields["out"]}
                    gone.add(source)
                    break
        elif "rounded" in fields:
            anyone = maker.get(fields["x"])
            if anyone and _lacks(anyone, "rounded") and anyone.fields["width"] % 32 == 0:
                anyone.fields["rounded"] = fields["rounded"]
                if source:
                    del source.fields["out"]
                gone.add(launch)
        elif source and _lacks(source, "function") and not fields.keys() & {"y", "constant"}:
            source.fields |= {"function": fields["function"], "out": fields["out"]}
            maker[fields["out"]] = source
            gone.add(launch)
    return [launch for launch in launches if launch not in gone]


def schedule(launches: list[Launch]) -> list[list[Launch]]:
    """Groups of jobs that share a launch, in order. Each job goes as early as what it depends on allows."""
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
        jobs[start : start + MAX_JOBS]
        for _, jobs in sorted(groups.items(), key=lambda group: group[0][0])
        for start in range(0, len(jobs), MAX_JOBS)
    ]


def _lacks(launch: Launch, field: str) -> bool:
    """Whether its kernel has this option, and it is not taken."""
    return field in launch.kernel.job.fields and field not in launch.fields


def _in_eights(rope: Launch, launch: Launch) -> bool:
    """Whether `load_head` can do this rope."""
    head_dim = dict(launch.kernel.source.macros)["HEAD_DIM"]
    return (
        rope.fields["head_dim"] == head_dim and rope.fields["pairs"] % 8 == rope.fields["head_dim"] % 8 == 0
    )
