"""A model spread over a Ray cluster, one actor for each range of layers. Counterpart: llama.cpp's RPC.

Read `pipeline`, which the engine sees as one stage, then `worker`, which is what runs on each node.
`worker_group` starts and replaces workers, and `scheduler` keeps them all busy.
Ray is imported only when a model is loaded on a cluster.
"""

import re
from importlib.util import find_spec

from refllm.errors import BackendError, InvalidInputError

LOCAL = "local"  # start Ray on this machine
AUTO = "auto"  # use the cluster that this machine is part of


def check_address(address: str) -> tuple[str, int] | None:
    """Its host and port, if it has them."""
    if find_spec("ray") is None:
        raise BackendError("running on a cluster needs Ray; run: pip install 'refllm[ray]'")
    if address in (LOCAL, AUTO):
        return None
    match = re.fullmatch(r"\[?([^/\[\]]+)\]?:(\d{1,5})", address) if isinstance(address, str) else None
    if not match or int(match[2]) > 65535:
        raise InvalidInputError(f"a Ray address is HOST:PORT, auto or local, not {address!r:.80}")
    return match[1], int(match[2])
