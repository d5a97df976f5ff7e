"""Ray clusters of local nodes, in a network namespace that has nothing but loopback.

    python -m tests.cluster.sandbox [--nodes N] COMMAND...

Ray listens on every interface and asks cloud metadata servers where it is, so it starts only in here. The
command also gets its own process namespace, which takes every process of Ray's with it when it ends.
"""

import argparse
import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from refllm.machine import cache_dir

ADDRESS = "127.0.0.2:6379"
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def require_sandbox():
    interfaces = [name for name, state in psutil.net_if_stats().items() if state.isup]
    if interfaces != ["lo"] or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        raise RuntimeError("Ray may only be started under `python -m tests.cluster.sandbox`")


def start_node(number, *flags, **env):
    """Node 0 is the head. Returns the node's address."""
    require_sandbox()
    host = f"127.0.0.{2 + number}"
    role = [f"--address={ADDRESS}"] if number else ["--head", "--include-dashboard=false", "--no-monitor"]
    sizes = ["--num-cpus=1", "--num-gpus=0", "--object-store-memory=100000000"]
    ports = [f"--min-worker-port={10000 + 1000 * number}", f"--max-worker-port={10999 + 1000 * number}"]
    command = ["start", *role, f"--node-ip-address={host}", "--include-log-monitor=false", *sizes, *ports]
    env = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(min(number, 1))} | env
    with tempfile.TemporaryFile("w+") as log:  # a pipe would stay open in the processes that it leaves
        status = subprocess.call(
            [sys.executable, "-m", "ray.scripts.scripts", *command, *flags], env=env, stdout=log, stderr=log
        )
        log.seek(0)
        causes = Path(os.environ["RAY_TMPDIR"], "ray").glob("session_latest/logs/raylet*.err")
        assert status == 0, log.read() + "".join(path.read_text() for path in causes)
    return host


def _enter(arguments):
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    unshare += ["--map-root-user"] * (os.geteuid() != 0)
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # short, since the paths of sockets start with it
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # with one, Ray skips the metadata servers
        env = {
            name: value
            for name, value in os.environ.items()
            if not (name.startswith(("RAY_", "HF_")) or name.lower().endswith("_proxy"))
        }
        env |= {
            "HOME": home,
            "RAY_TMPDIR": home,
            "PYTHONPATH": os.pathsep.join(sys.path),
            "REFLLM_CACHE": str(cache_dir("kernels").parent),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(16).hex(),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray looks for a route out, to learn its address
            "RAY_worker_register_timeout_seconds": "180",  # for a loaded machine
        }
        return subprocess.call(
            [*unshare, sys.executable, "-m", __spec__.name, "--inside", *arguments], env=env
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--nodes", type=int, default=0, help="start these first, for `--ray auto`")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not args.inside:
        return _enter(sys.argv[1:])
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    require_sandbox()
    for number in range(args.nodes):
        start_node(number)
    return subprocess.call(args.command)


if __name__ == "__main__":
    sys.exit(main())
