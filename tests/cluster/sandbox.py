"""Ray clusters of local nodes, in a network namespace that has nothing but loopback.

    python -m tests.cluster.sandbox [--nodes N] COMMAND...

Ray listens on every interface and asks cloud metadata servers where it is, so it starts only in here. The
command also gets its own process namespace, which takes every process of Ray's with it when it ends.
"""

import argparse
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
START_ATTEMPTS = 3  # Ray gives a node's agent 15 seconds to start, which a loaded machine can miss
# `ray`, told its address. It would look for a route out to learn it, even with --node-ip-address.
RAY_COMMAND = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda address=None: {host!r}
main()
"""
NO_TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "", "RAY_AUTH_TOKEN_PATH": "/tests/may/not/start/ray"}


def in_sandbox():
    if os.environ.get("RAY_USAGE_STATS_ENABLED") != "0" or "--inside" not in psutil.Process(1).cmdline():
        return False
    return [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]


def require_sandbox():
    if not in_sandbox():
        raise RuntimeError("Ray may only be started under `python -m tests.cluster.sandbox`")


def forbid_ray():
    """This process cannot import Ray, and in its children Ray refuses to start."""
    sys.modules["ray"] = None
    os.environ.update(NO_TOKEN)


def start_node(number, *flags, **env):
    """Node 0 is the head."""
    require_sandbox()
    host = f"127.0.0.{2 + number}"
    role = [f"--address={ADDRESS}"] if number else ["--head", "--include-dashboard=false", "--no-monitor"]
    sizes = ["--num-cpus=1", "--num-gpus=0", "--object-store-memory=100000000"]
    ports = [f"--min-worker-port={10000 + 1000 * number}", f"--max-worker-port={10999 + 1000 * number}"]
    command = ["start", *role, f"--node-ip-address={host}", "--include-log-monitor=false", *sizes, *ports]
    for _ in range(START_ATTEMPTS):
        with tempfile.TemporaryFile("w+") as log:  # a pipe would stay open in the processes that it leaves
            script = [sys.executable, "-c", RAY_COMMAND.format(host=host), *command, *flags]
            if not subprocess.call(script, env=os.environ | env, stdout=log, stderr=log):
                return
            log.seek(0)
            causes = Path(os.environ["RAY_TMPDIR"], "ray").glob("session_latest/logs/raylet*.err")
            report = log.read() + "".join(path.read_text() for path in causes)
        if not number:  # what is left of a head would be in the way
            for process in psutil.process_iter(["name"]):
                if process.info["name"] == "gcs_server":
                    process.kill()
    raise RuntimeError(f"the node {host} did not start:\n{report}")


def _enter(arguments):
    """`unshare` takes the place of this process, so whoever kills it ends everything inside."""
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    unshare += ["--map-root-user"] * (os.geteuid() != 0)
    env = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(("RAY_", "HF_")) or name.lower().endswith("_proxy"))
    }
    env |= {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "REFLLM_CACHE": str(cache_dir("kernels").parent),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.urandom(16).hex(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray looks for a route out, to learn its address
        "RAY_worker_register_timeout_seconds": "180",  # these two are for a loaded machine
        "RAY_worker_niceness": "0",
    }
    os.execvpe("unshare", [*unshare, sys.executable, "-m", __spec__.name, "--inside", *arguments], env)


def _run_inside(n_nodes, command):
    """As the namespace's first process, which inherits every orphan."""
    import fcntl  # conftest.py imports this file on any system

    assert os.getpid() == 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    require_sandbox()
    # A short name, since the paths of sockets start with it.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # with one, Ray skips the metadata servers
        os.environ.update(HOME=home, RAY_TMPDIR=home)
        if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):  # or each of many processes compiles all of Ray
            os.environ.setdefault("PYTHONPYCACHEPREFIX", home)
        for number in range(n_nodes):
            start_node(number)
        child, ended = os.posix_spawnp(command[0], command, os.environ), None
        while ended != child:
            ended, status = os.wait()
    return os.waitstatus_to_exitcode(status)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--nodes", type=int, default=0, help="start these first, for `--ray auto`")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not args.command:
        parser.error("name a command")
    return _run_inside(args.nodes, args.command) if args.inside else _enter(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
