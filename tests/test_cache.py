import os
import subprocess
import sys
import zlib
from pathlib import Path

from dscrf_jax.cache import CompilationCache

VALUE = zlib.compress(b"code")
BLOCK_BYTES = 4096

PROGRAM = """
import os, pathlib
from dscrf_jax.cache import enable_compilation_cache
enable_compilation_cache()
import jax
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
def count_hits():
    hits.clear()
    jax.clear_caches()
    assert jax.jit(lambda x: x + 1)(1).item() == 2
    return sum(hits)
counts = [count_hits(), count_hits()]
[entry] = pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob("*-cache")
for size in (entry.stat().st_size // 2, 0):
    os.truncate(entry, size)
    counts += [count_hits(), count_hits()]
print(counts)
"""


def test_jax_replaces_a_truncated_entry(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    process = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert process.stdout == "[0, 1, 0, 1, 0, 1]\n", process.stderr
    assert "Warning" not in process.stderr


def test_directory_scans_are_amortised_and_the_size_is_bounded(tmp_path, monkeypatch):
    scans, glob = [], Path.glob
    monkeypatch.setattr(Path, "glob", lambda *arguments: scans.append(1) or glob(*arguments))
    for index in range(401):  # Each write is from a new instance, as from a new process.
        CompilationCache(tmp_path, 160 * BLOCK_BYTES, zlib.decompress).put(str(index), VALUE)
        assert sum(entry.name.endswith("-cache") for entry in os.scandir(tmp_path)) <= 160
    assert len(scans) == 21


def test_eviction_keeps_recently_read_entries(tmp_path):
    for index in range(8):
        (tmp_path / f"{index}-cache").write_bytes(VALUE)
        os.utime(tmp_path / f"{index}-cache", (index, index))
    cache = CompilationCache(tmp_path, 8 * BLOCK_BYTES, zlib.decompress)
    assert cache.get("0") == VALUE
    cache.put("8", VALUE)
    assert [index for index in range(9) if cache.get(str(index)) is None] == [1, 2]


def test_unwritable_directory_is_a_miss(tmp_path):
    (tmp_path / "file").touch()
    cache = CompilationCache(tmp_path / "file/cache", 2**20, zlib.decompress)
    cache.put("key", VALUE)
    assert cache.get("key") is None
