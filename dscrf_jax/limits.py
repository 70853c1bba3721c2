"""Size limits, and a check that a job fits in memory before it allocates."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from dscrf_jax.errors import InputError

MAX_LABELS = 1000
MAX_SEQUENCE_TOKENS = 2**20
MAX_LINE_CHARACTERS = 2**24
TEXT_GZIP_RATIO = 100  # Of the expanded to the compressed size, once the text has TEXT_GZIP_FREE_BYTES.
TEXT_GZIP_FREE_BYTES = 2**24
MAX_TABLE_WEIGHTS = 2**30
MAX_FEATURE_SLOTS = 2**30
MAX_STREAMED_TOKENS = 2**31 - 1
MAX_PATHS = 1000
MAX_AUDIO_SECONDS = 4 * 3600
MAX_AUDIO_SAMPLES = 2**31
MAX_AUDIO_CHANNELS = 64
AUDIO_MIN_RATE = 1000
AUDIO_MAX_RATE = 768_000
MAX_UTTERANCE_FRAMES = 2**17
MAX_ALIGNMENT_CELLS = 2**28
MAX_IMAGES_PER_FILE = 2**23
MAX_IMAGE_PIXELS = 2**26
MAX_POLYNOMIAL_TERMS = 2**20
MAX_NPY_HEADER_BYTES = 10_000
ARCHIVE_COMPRESSION_RATIO = 200
ARCHIVE_EXEMPT_BYTES = 2**28  # An archive that expands to at most this size may have any compression ratio.

_PROCESS_DIRECTORY = Path("/proc/self")
# Slurm's requests in MiB, each with the variable that counts its units on this node.
_SLURM_REQUESTS = {
    "SLURM_MEM_PER_NODE": None,
    "SLURM_MEM_PER_CPU": "SLURM_CPUS_ON_NODE",
    "SLURM_MEM_PER_GPU": "SLURM_GPUS_ON_NODE",
}


def get_memory_limit() -> int:
    """Returns the bytes that this process may use: the minimum of RAM and any cgroup, Slurm or rlimit cap."""
    import psutil

    limits_in_bytes = [*_read_cgroup_limits(_PROCESS_DIRECTORY), *_read_slurm_limits(), *_read_resource_limits()]
    return min([psutil.virtual_memory().total, *limits_in_bytes])


def _read_cgroup_limits(process_directory: Path) -> Iterator[int]:
    for file in _find_cgroup_limit_files(process_directory):
        with contextlib.suppress(OSError, ValueError):  # "max" means no limit.
            yield int(file.read_text())


@functools.cache
def _find_cgroup_limit_files(process_directory: Path) -> list[Path]:
    """The memory limit files of this process's cgroup and of its visible ancestors, in cgroup v1 and v2."""
    try:
        memberships = os.fsdecode((process_directory / "cgroup").read_bytes()).splitlines()
        mounts = os.fsdecode((process_directory / "mountinfo").read_bytes()).splitlines()
    except OSError:
        return []
    cgroup_by_controller: dict[str, Path] = {}  # By controller; v2 has the empty name.
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        cgroup_by_controller |= dict.fromkeys(controllers.split(","), Path(path))
    limit_files = []
    for mount in mounts:
        mount_fields, _, file_system_fields = mount.partition(" - ")
        if file_system_fields.startswith("cgroup2 "):
            controller, limit_file_name = "", "memory.max"
        elif file_system_fields.startswith("cgroup ") and "memory" in file_system_fields.split()[-1].split(","):
            controller, limit_file_name = "memory", "memory.limit_in_bytes"
        else:
            continue
        mount_root, mount_point = mount_fields.split()[3:5]
        cgroup_path = cgroup_by_controller.get(controller, Path(mount_root))
        relative_cgroup_path = cgroup_path.relative_to(mount_root) if cgroup_path.is_relative_to(mount_root) else Path()
        limit_files += [
            Path(mount_point, ancestor, limit_file_name)
            for ancestor in (relative_cgroup_path, *relative_cgroup_path.parents)
        ]
    return limit_files


def _read_slurm_limits() -> Iterator[int]:
    """The job's request, which Slurm may enforce by polling instead of by a cgroup. 0 means the whole node."""
    for request_variable, count_variable in _SLURM_REQUESTS.items():
        mebibytes = os.environ.get(request_variable, "")
        unit_count = os.environ.get(count_variable, "") if count_variable else "1"
        if mebibytes.isdecimal() and unit_count.isdecimal() and int(mebibytes) * int(unit_count) > 0:
            yield int(mebibytes) * int(unit_count) * 2**20


def _read_resource_limits() -> Iterator[int]:
    """The cap of `ulimit -v`, which Grid Engine and PBS set."""
    if sys.platform == "linux":
        import resource

        soft_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if soft_limit != resource.RLIM_INFINITY:
            yield soft_limit


def get_core_count() -> int:
    """Returns the number of cores that this process may use."""
    return os.process_cpu_count() or 1


def check_memory(needed_bytes: float, job: str, advice: str) -> None:
    """Raises `InputError`, with `job` and `advice` in its message, unless `needed_bytes` fit in memory."""
    limit_bytes = get_memory_limit()
    if needed_bytes > limit_bytes:
        raise InputError(
            f"{job} needs about {needed_bytes / 1e9:,.1f} GB, and there are {limit_bytes / 1e9:,.1f} GB; {advice}"
        )
