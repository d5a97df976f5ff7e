"""Join a Ray cluster or start one, and list the machines that can hold layers."""

import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray

from refllm.cluster import AUTO, LOCAL, check_address
from refllm.errors import BackendError, InvalidInputError

log = logging.getLogger(__name__)

CONNECT_S = 10

_joined: dict[str, str] = {}  # from Ray's name for a cluster to the user's


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cpus: int
    gpus: int
    memory: int  # that Ray may use there


def connect(address: str) -> None:
    """A process has one connection, which lasts until it exits. If there is one already, it is used."""
    if ray.is_initialized():
        current = ray.get_runtime_context().gcs_address
        if address not in (AUTO, _joined.get(current), current):
            raise InvalidInputError(
                f"this process is already connected to the Ray cluster at {current}, so it cannot use "
                f"{address!r}; pass 'auto' to use that one"
            )
        return
    if place := check_address(address):
        try:  # Ray would go on trying for minutes
            socket.create_connection(place, CONNECT_S).close()
        except (OSError, UnicodeError) as error:
            raise BackendError(f"there is no Ray cluster at {address}: {error}") from None
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")  # each stage repeats the error before it
    # Ray would print a worker's death on stdout, in the middle of the text, and has no setting against it.
    ray._private.worker.print_to_stdstream = _log_report
    try:
        with _sigterm_kept():
            own = {"include_dashboard": False} if address == LOCAL else {}
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)  # type: ignore[arg-type]
    except Exception as error:  # Ray's own have no narrower base in common
        raise BackendError(f"cannot use the Ray cluster {address!r}: {one_line(error)}") from error
    _joined[ray.get_runtime_context().gcs_address] = address


def usable_nodes() -> list[Node]:
    """In the order of their addresses. As usual in Ray, a node started with `--num-cpus=0` gets no work."""
    check_connected()
    nodes = [
        Node(entry["NodeID"], entry["NodeManagerAddress"], *_amounts(entry["Resources"]))
        for entry in ray.nodes()
        if entry["Alive"] and entry["Resources"].get("CPU")
    ]
    return sorted(nodes, key=lambda node: (_natural(node.address), node.id))


def check_connected() -> None:
    """Or Ray would start a new cluster, unasked."""
    if not ray.is_initialized():
        raise BackendError("Ray has been shut down")


def one_line(error: BaseException) -> str:
    """Ray's messages run to many lines, and may end in a traceback."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1] if any(line.startswith(("Traceback", "  File ")) for line in lines) else lines[0]


def _log_report(data: dict[str, Any], ignore_prefix: bool) -> None:
    log.debug("Ray reports: %s", " ".join(data["lines"]))


def _amounts(resources: dict[str, float]) -> list[int]:
    return [int(resources.get(name, 0)) for name in ("CPU", "GPU", "memory")]


def _natural(address: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(5), address)


@contextmanager
def _sigterm_kept() -> Iterator[None]:
    """Ray's handler would end a server without letting its requests finish."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
