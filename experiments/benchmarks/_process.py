"""Runs a Python process, and measures its time and peak memory."""

import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MAX_RELATIVE_OBJECTIVE_EXCESS = 2e-4  # Over the peer's objective. Beyond it, the times do not compare.

# A child's peak memory starts at its parent's, so a small intermediate process does the measuring.
_TIMER_SCRIPT = """
import os, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print("", time.perf_counter() - start_time, usage.ru_maxrss, file=sys.stderr)
sys.exit(status != 0)
"""


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One timed run. The optional fields are what the run computed, for checking it against a peer's."""

    seconds: float
    peak_megabytes: int
    output: str | None = None
    objective: float | None = None
    iterations: int | None = None
    status: str | None = None
    accuracy: float | None = None


def run_python(*arguments: object, cache_directory: Path | None = None, must_fail: bool = False) -> Measurement:
    """Runs Python with these arguments.

    Args:
        *arguments: The command line after the interpreter.
        cache_directory: The parent of the compilation cache. None means an empty cache.
        must_fail: Requires a nonzero exit status, and captures standard error instead of standard output.

    Returns:
        The wall-clock time, the peak resident memory and the output.
    """
    with tempfile.TemporaryDirectory() as empty_directory, tempfile.TemporaryFile("w+") as output_file:
        environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
        environment["XDG_CACHE_HOME"] = str(cache_directory or empty_directory)
        command = [sys.executable, "-c", _TIMER_SCRIPT, sys.executable, *map(str, arguments)]
        process = subprocess.run(command, stdout=output_file, stderr=subprocess.PIPE, env=environment, text=True)
        if bool(process.returncode) != must_fail:
            raise SystemExit(f"{arguments} {'succeeded' if must_fail else 'failed'}:\n{process.stderr}")
        seconds, peak_kilobytes = process.stderr.split()[-2:]
        output_file.seek(0)
        return Measurement(
            float(seconds), int(peak_kilobytes) // 1024, process.stderr if must_fail else output_file.read()
        )
