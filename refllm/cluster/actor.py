"""One worker as the driver sees it: a plain Ray actor, whose failures come back as our own errors."""

import math
import os
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from refllm import __version__
from refllm.cluster.nodes import Node, check_connected, one_line
from refllm.cluster.worker import Loaded, Worker, WorkerInfo
from refllm.errors import BackendError, InvalidInputError, RefllmError

START_S = 300
DEFAULT_TIMEOUT_S = 300
# A result up to this size comes in the reply, and a larger one through Ray's object store. With Ray's own
# limit of 100 kB, a token's logits go the long way, which takes 12 ms more of CPU time.
REPLY_BYTES = 1_100_000


class WorkerLost(BackendError):
    """Ray reports that a worker or its node is gone, or it has been silent for too long."""


class Actor:
    """It belongs to this process, so Ray ends it when this process ends, however that happens."""

    info: WorkerInfo
    layers: range
    loaded: Loaded

    def __init__(self, node: Node, gpus: float) -> None:
        check_connected()
        self.node = node
        self.gpus = gpus
        self._handle = start_actor(Worker, node, gpus)

    def call(self, method: str, *arguments: object) -> ray.ObjectRef:
        """Returns at once. An argument may be another call's result, which Ray then delivers."""
        check_connected()
        return getattr(self._handle, method).remote(*arguments)

    def wait_until_started(self) -> None:
        self.info = self.expect(self.call("info"), START_S)
        if self.info.version != __version__:
            raise BackendError(
                f"the node {self.node.address} has refllm {self.info.version}, and the driver {__version__}"
            )

    def expect(self, call: ray.ObjectRef, timeout: float | None = None) -> Any:
        """`result_of`, with errors that name the node."""
        try:
            return result_of(call, timeout)
        except (RefllmError, OSError, MemoryError) as error:
            kind = type(error) if isinstance(error, RefllmError) else BackendError
            raise kind(f"on the node {self.node.address}: {one_line(error)}") from error

    @property
    def weight_bytes(self) -> int:
        return sum(self.loaded.sizes.values())

    def is_alive(self) -> bool:
        """The answer comes after all earlier calls."""
        try:
            result_of(self.call("ping"), batch_timeout())
        except WorkerLost:
            return False
        return True

    def kill(self) -> None:
        if ray.is_initialized():
            with suppress(RayError, ValueError):  # the connection that it belonged to may be gone
                ray.kill(self._handle)


def start_actor(actor_class: type, node: Node, gpus: float = 0) -> Any:
    options = {
        "num_cpus": 0,  # so it never waits for a place behind other work
        "num_gpus": gpus,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node.id, soft=False),
        "runtime_env": {"env_vars": {"RAY_max_direct_call_object_size": str(REPLY_BYTES)}},
        "enable_task_events": False,  # or every call is reported to the head
    }
    return ray.remote(actor_class).options(**options).remote()


def result_of(call: ray.ObjectRef, timeout: float | None = None) -> Any:
    """Raises `WorkerLost`, or whatever was raised in the worker."""
    check_connected()
    try:
        return ray.get(call, timeout=timeout)
    except GetTimeoutError:
        raise WorkerLost(f"a worker gave no answer in {timeout:g} s") from None
    except RayError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):  # each stage wraps the error of the one before
            cause = cause.cause
        raise (WorkerLost(one_line(cause)) if isinstance(cause, RayError) else cause) from None


def batch_timeout() -> float:
    """Seconds for a batch to pass. Ray reports a dead worker, but not a stuck one."""
    text = os.environ.get("REFLLM_RAY_TIMEOUT") or DEFAULT_TIMEOUT_S
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise InvalidInputError(f"REFLLM_RAY_TIMEOUT must be a number of seconds above 0, not {text!r}")
