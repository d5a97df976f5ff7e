import os
import struct
from types import SimpleNamespace

import psutil
import pytest

from refllm import machine
from tests.outside import run_python


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """Writes control files for a container on a host with 64 cores."""
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(machine, "_performance_cores", machine._linux_performance_cores)
    monkeypatch.setattr(machine, "DEVICES", tmp_path)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")

    def write(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (
            "1:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            1,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cores_obey_a_quota(limit, own, files, cores):
    limit(own, files)
    assert machine.usable_cores() == cores


def per_cpu(name, values):
    return {f"system/cpu/cpu{cpu}/{name}": f"{value}\n" for cpu, value in enumerate(values)}


SIBLINGS = "topology/thread_siblings_list"
INTEL = {
    "cpu_core/cpus": "0-5\n",
    **per_cpu(SIBLINGS, [*["0-1"] * 2, *["2-3"] * 2, *["4,5"] * 2, 6, 7, 8, 9]),
}
ARM = per_cpu(SIBLINGS, range(8)) | per_cpu("cpu_capacity", [*[280] * 3, *[855] * 4, 1024])


@pytest.mark.parametrize(
    ("files", "allowed", "cores"),
    [
        (INTEL, range(10), 3),
        (INTEL, [0, 1, 6, 7], 1),
        (INTEL, [6, 7, 8, 9], 4),  # pinned to efficiency cores
        (ARM, range(8), 5),
        (ARM, range(3), 3),
        (per_cpu(SIBLINGS, range(8)), range(8), 8),
    ],
)
def test_only_performance_cores_count(limit, monkeypatch, files, allowed, cores):
    limit("0::/", files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("classes", "cores"), [([1, 1, 0, 0, 0], 2), ([0, 2, 1, 1], 1), ([0, 0], 0), ([], 0)]
)
def test_windows_counts_the_cores_of_the_highest_class(monkeypatch, classes, cores):
    records = b"".join(struct.pack("<IIBB38x", 0, 48, 1, number) for number in classes)
    monkeypatch.setattr(machine, "_windows_core_records", lambda: records)
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="win32"))
    assert machine._performance_cores() == cores


@pytest.mark.skipif(not psutil.WINDOWS, reason="it asks Windows")
def test_windows_describes_each_physical_core():
    assert len(machine._efficiency_classes(machine._windows_core_records())) == psutil.cpu_count(
        logical=False
    )


@pytest.mark.parametrize(
    ("own", "name"), [("0::/app", "app/memory.max"), ("4:memory:/app", "memory/app/memory.limit_in_bytes")]
)
def test_memory_obeys_a_limit(limit, own, name):
    limit(own, {name: "123456789\n"})
    assert machine.usable_memory() == 123456789


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_backends_obey_affinity():
    code = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from refllm.backends import open_backend
print(open_backend("cpu").threads, open_backend("reference").threads)
"""
    assert run_python("-c", code).stdout == "1 1\n"


def test_with_no_writable_home_the_cache_is_private_and_temporary(tmp_path):
    (home := tmp_path / "a file").touch()  # permissions would not stop root
    env = {"HOME": home, "USERPROFILE": home, "XDG_CACHE_HOME": "", "REFLLM_CACHE": ""}
    code = "from refllm.machine import cache_dir; (p := cache_dir('kernels') / 'x').touch(); print(p)"
    result = run_python("-c", code, env=env)
    assert "refllm-" in result.stdout, result.stderr
    assert not os.access(result.stdout.strip(), os.F_OK)
