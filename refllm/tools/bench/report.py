"""Results as records with llama-bench's field names, and records as text."""

import csv
import io
import json
import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import mean, stdev
from typing import Any

from refllm import __version__
from refllm.api.loading import hardware_of
from refllm.tools.bench.measure import Result, Speed

log = logging.getLogger(__name__)

Record = dict[str, Any]


def bench_record(result: Result) -> Record:
    bandwidth = max(result.bandwidths, default=None)  # a ceiling: noise only ever lowers it
    workload = result.workload
    speeds = result.whole.ours
    rate = result.bytes_per_second
    hardware = hardware_of(result.options)
    devices = hardware.devices
    record = _settings(result) | {
        "test": str(workload),
        "n_prompt": workload.n_prompt,
        "n_gen": workload.n_gen,
        "n_depth": workload.n_depth,
        "avg_ts": mean(speeds),
        "stddev_ts": stdev(speeds) if len(speeds) > 1 else 0.0,
        "samples_ts": speeds,
        "gb_per_s": rate and rate / 1e9,
        "read_bandwidth_gb_per_s": bandwidth and bandwidth / 1e9,
        "bandwidth_share": _share(rate, bandwidth),
        "peak_memory_mb": result.peak_bytes / 1e6,
    }
    record |= _against_peers(result.whole, "avg_ts", "")
    record |= {"ngl": result.options.n_gpu_layers} if result.uses_gpu else {}
    record |= {"n_cpu_moe": hardware.n_cpu_moe} if result.uses_gpu and hardware.n_cpu_moe else {}
    record |= {"devices": ",".join(devices) or "none"} if devices is not None else {}
    return record | ({"profile": _profile_records(result)} if result.profile else {})


def batched_record(result: Result) -> Record:
    workload = result.workload
    pp = workload.n_prompt
    tg = workload.n_gen
    pl = workload.n_sequences
    record = _settings(result) | {"pp": pp, "tg": tg, "pl": pl, "n_kv": pl * (pp + tg)}
    for suffix, tokens, speed in (
        ("_pp", pp, result.prompt),
        ("_tg", tg, result.generation),
        ("", pp + tg, result.whole),
    ):
        record |= {f"t{suffix}": pl * tokens / mean(speed.ours), f"speed{suffix}": mean(speed.ours)}
        record[f"samples_ts{suffix}"] = speed.ours
        record |= _against_peers(speed, f"speed{suffix}", suffix)
    return record


# For Markdown: each column's heading, and its cell as a format string over the record.
BENCH_COLUMNS = {
    "model": "{model_type}",
    "backend": "{backends}",
    "ngl": "{ngl}",
    "ncmoe": "{n_cpu_moe}",
    "device": "{devices}",
    "threads": "{n_threads}",
    "batch": "{n_ubatch}",
    "cache": "{type_k}/{type_v}",
    "test": "{test}",
    "t/s": "{avg_ts:.2f} ± {stddev_ts:.2f}",
    "llama.cpp": "{peer_avg_ts:.2f}",
    "ratio": "{ratio:.2f}",
    "ik_llama.cpp": "{ik_avg_ts:.2f}",
    "ratio to ik": "{ik_ratio:.2f}",
    "GB/s": "{gb_per_s:.1f}",
    "of bandwidth": "{bandwidth_share:.0%}",
    "peak MB": "{peak_memory_mb:.0f}",
}
BATCHED_COLUMNS = {
    **{heading: BENCH_COLUMNS[heading] for heading in ("model", "threads", "cache")},
    "PP": "{pp}",
    "TG": "{tg}",
    "B": "{pl}",
    "N_KV": "{n_kv}",
    "T_PP s": "{t_pp:.3f}",
    "S_PP t/s": "{speed_pp:.2f}",
    "T_TG s": "{t_tg:.3f}",
    "S_TG t/s": "{speed_tg:.2f}",
    "T s": "{t:.3f}",
    "S t/s": "{speed:.2f}",
    "llama.cpp S_PP": "{peer_speed_pp:.2f}",
    "ratio PP": "{ratio_pp:.2f}",
    "llama.cpp S_TG": "{peer_speed_tg:.2f}",
    "ratio TG": "{ratio_tg:.2f}",
}
PROFILE_COLUMNS = {
    "op": "{op}",
    "ms": "{ms:.1f}",
    "share": "{share:.1%}",
    "GB/s": "{gb_per_s:.1f}",
    "launches": "{launches}",
    "us each": "{us_per_launch:.1f}",
}


def print_all(records: Iterable[Record], output: str, columns: dict[str, str]) -> None:
    """What was measured before an error or Ctrl+C is printed too."""
    finished = []
    try:
        for record in records:
            finished.append(record)
    finally:
        if finished:
            print(as_text(finished, output, columns))


def as_text(records: Sequence[Record], output: str, columns: dict[str, str]) -> str:
    """`output` is md, csv, json or jsonl."""
    if output == "json":
        return json.dumps(records, indent=2)
    if output == "jsonl":
        return "\n".join(map(json.dumps, records))
    if output == "csv":
        names = {
            name: None for record in records for name, value in record.items() if not isinstance(value, list)
        }
        writer = csv.DictWriter(text := io.StringIO(), names, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(records)
        return text.getvalue().rstrip("\n")
    profiles = [
        f"{record['model_type']}, {record['test']}:\n\n{markdown(record['profile'], PROFILE_COLUMNS)}"
        for record in records
        if "profile" in record
    ]
    return "\n\n".join([markdown(records, columns), *profiles])


def markdown(records: Sequence[Record], columns: dict[str, str]) -> str:
    """A column that no record has a value for is left out."""
    table = []
    for heading, template in columns.items():
        if any(cells := [_cell(template, record) for record in records]):
            width = max(3, *map(len, (heading, *cells)))
            table.append([heading.rjust(width), "-" * (width - 1) + ":", *(c.rjust(width) for c in cells)])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*table, strict=True))


def _cell(template: str, record: Record) -> str:
    try:
        return template.format(**{name: value for name, value in record.items() if value is not None})
    except KeyError:
        return ""


def _settings(result: Result) -> Record:
    file = result.file
    options = result.options
    sizes = Counter[str]()
    for tensor in file.tensors.values():
        sizes[tensor.format.name] += tensor.data.nbytes
    n_params = sum(math.prod(tensor.shape) for tensor in file.tensors.values())
    types = "+".join(name for name, size in sizes.most_common() if size > sizes.total() / 20)
    return {
        "refllm_version": __version__,
        "backends": result.backend,
        "model_filename": str(file.path),
        "model_type": f"{file.get('general.architecture', str)} {n_params / 1e9:.2f}B {types}",
        "model_size": sizes.total(),
        "model_n_params": n_params,
        "n_ubatch": options.n_batch,
        "n_threads": options.threads,
        "type_k": options.type_k,
        "type_v": options.type_v,
        "n_gpu_layers": options.n_gpu_layers,
    }


def _share(rate: float | None, bandwidth: float | None) -> float | None:
    if rate and bandwidth and rate > bandwidth:
        log.warning("decoding read faster than the bandwidth that was measured, so that is no ceiling")
        return None
    return rate and bandwidth and rate / bandwidth


def _against_peers(speed: Speed, name: str, suffix: str) -> Record:
    """As peer_avg_ts and ratio for llama.cpp, and ik_avg_ts and ik_ratio for ik_llama.cpp."""
    record: Record = {}
    for prefix, samples in speed.peers.items():
        record[f"{prefix}_{name}"] = mean(samples)
        record[f"{prefix}_samples_ts{suffix}"] = samples
        record[f"{prefix}_ratio{suffix}".removeprefix("peer_")] = mean(speed.ours) / mean(samples)
    return record


def _profile_records(result: Result) -> list[Record]:
    total = sum(kernel.seconds for kernel in result.profile.values())
    return [
        {
            "op": name,
            "ms": 1e3 * seconds,
            "share": seconds / total,
            "gb_per_s": nbytes / seconds / 1e9 if nbytes and seconds else None,
            "launches": launches or None,
            "us_per_launch": 1e6 * seconds / launches if launches else None,
        }
        for name, (seconds, nbytes, launches) in sorted(result.profile.items(), key=lambda item: -item[1][0])
    ]
