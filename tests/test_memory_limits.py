"""`limits.get_memory_limit` under cgroups, Slurm and an address space limit."""

import os
import resource
import sys

import psutil
import pytest

from dscrf_jax import InputError, limits

CGROUP_V1 = "cgroup cgroup rw,memory"
CGROUP_V2 = "cgroup2 cgroup2 rw"
NO_LIMIT = 9223372036854771712


@pytest.fixture(autouse=True)
def clear_inherited_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("membership", "file_system", "mount_root", "group_limits"),
    [
        ("0::/", CGROUP_V2, "/", {".": 1000}),
        ("0::/slurm/job/step", CGROUP_V2, "/", {"slurm": 5000, "slurm/job": 1000, "slurm/job/step": "max", "other": 1}),
        ("5:cpu:/other\n4:memory:/slurm/job\n0::/", CGROUP_V1, "/", {".": NO_LIMIT, "slurm/job": 1000, "other": 1}),
        ("4:memory:/docker/id", CGROUP_V1, "/docker/id", {".": 1000}),
        ("4:memory:/docker/id/job", CGROUP_V1, "/docker/id", {".": 5000, "job": 1000}),
    ],
)
def test_memory_limit_is_the_minimum_cgroup_limit(tmp_path, membership, file_system, mount_root, group_limits):
    mount_point = tmp_path / "mount"
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    mounts = ["1 0 8:1 / / rw - ext4 /dev/sda rw", f"2 1 0:2 {mount_root} {mount_point} rw shared:4 - {file_system}"]
    (tmp_path / "mountinfo").write_text("\n".join(mounts))
    file_name = "memory.max" if file_system == CGROUP_V2 else "memory.limit_in_bytes"
    for group, limit in group_limits.items():
        (mount_point / group).mkdir(parents=True, exist_ok=True)
        (mount_point / group / file_name).write_text(f"{limit}\n")
    assert limits.get_memory_limit() == 1000
    with pytest.raises(InputError, match="training needs about"):
        limits.check_memory(1001, "training", "use less data")


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_MEM_PER_NODE": "100"}, 100 * 2**20),
        ({"SLURM_MEM_PER_CPU": "10", "SLURM_CPUS_ON_NODE": "4"}, 40 * 2**20),
        ({"SLURM_MEM_PER_GPU": "10", "SLURM_GPUS_ON_NODE": "2"}, 20 * 2**20),
        ({"SLURM_MEM_PER_NODE": "0"}, None),
        ({"SLURM_MEM_PER_CPU": "10"}, None),
    ],
)
def test_memory_limit_follows_the_slurm_request(monkeypatch, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert limits.get_memory_limit() == (expected or psutil.virtual_memory().total)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_memory_limit_follows_the_address_space_limit(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1000, resource.RLIM_INFINITY))
    assert limits.get_memory_limit() == 1000
