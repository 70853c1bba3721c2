import errno
import fcntl
import json
import os
import resource
import shutil
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dscrf_jax import InputError, ModelError
from dscrf_jax.serialization import _orbax, check_output_file, storage

RELEASED_MODEL = Path(__file__).parents[1] / "estimators/format_1/crf"
NAME_PARTS = st.sampled_from([*"[]*?\\{}%#:'\"\n .~", "e\u0301", "\udcff", ".orbax-checkpoint-tmp", ".__lock", "%2F"])
NAMES = st.lists(NAME_PARTS | st.characters(codec="utf-8", exclude_characters="/\0"), min_size=1, max_size=6).map(
    "".join
)


def save_model(path, marker):
    storage.save(path, {"marker": marker}, {"weights": np.full(3, marker)})


def load_marker(path):
    description, arrays = storage.load(path)
    assert (arrays["weights"] == description["marker"]).all()
    return description["marker"]


def test_save_replaces_a_model_and_keeps_other_files(tmp_path):
    save_model(tmp_path, 1)
    (tmp_path / "notes.txt").write_text("user data")
    save_model(tmp_path, 2)
    assert load_marker(tmp_path) == 2
    assert len(list(tmp_path.glob("generation-*"))) == 1
    assert (tmp_path / "notes.txt").read_text() == "user data"


@pytest.mark.parametrize("name", ["thesis.txt", "dscrf.json"])
def test_save_rejects_a_target_that_is_not_a_model(tmp_path, name):
    (tmp_path / name).write_text("user data")
    for target in (tmp_path, tmp_path / name, tmp_path / name / "below"):
        with pytest.raises(ModelError, match="cannot save"):
            save_model(target, 1)
    assert [(entry.name, entry.read_text()) for entry in tmp_path.iterdir()] == [(name, "user data")]


def test_failed_save_keeps_the_old_model(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    save_model(tmp_path, 1)
    monkeypatch.setattr(storage, "sync_paths", raise_disk_full)
    with pytest.raises(ModelError, match="No space"):
        save_model(tmp_path, 2)
    assert load_marker(tmp_path) == 1


@pytest.mark.parametrize(
    ("killed_function", "expected_marker"), [("pathlib.Path.replace", 1), ("storage.shutil.rmtree", 2)]
)
def test_killed_save_leaves_one_complete_model(tmp_path, killed_function, expected_marker):
    save_model(tmp_path, 1)
    program = f"""
import os, pathlib, numpy as np
from dscrf_jax.serialization import storage
verify = storage._verify_generation
def install_kill(*arguments):
    {killed_function} = lambda *args, **kwargs: os._exit(9)
    return verify(*arguments)
storage._verify_generation = install_kill
storage.save({str(tmp_path)!r}, {{"marker": 2}}, {{"weights": np.full(3, 2)}})
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 9
    assert load_marker(tmp_path) == expected_marker
    save_model(tmp_path, 3)
    assert len(list(tmp_path.glob("generation-*"))) == 1


def test_load_detects_damage_to_any_file(tmp_path):
    save_model(tmp_path, 1)
    for file in [entry for entry in tmp_path.rglob("*") if entry.is_file() and entry.stat().st_size]:
        content = file.read_bytes()
        for damage in (Path.unlink, lambda file, content=content: file.write_bytes(content[: len(content) // 2])):
            damage(file)
            with pytest.raises(ModelError, match=r"damaged|not a model"):
                storage.load(tmp_path)
        file.write_bytes(content)
    assert load_marker(tmp_path) == 1


def test_load_rejects_missing_and_newer_models(tmp_path):
    with pytest.raises(ModelError, match="no model at"):
        storage.load(tmp_path / "absent")
    save_model(tmp_path, 1)
    pointer = tmp_path / "dscrf.json"
    pointer.write_text(json.dumps(json.loads(pointer.read_text()) | {"format": 99}))
    with pytest.raises(ModelError, match=r"format 99.*upgrade"):
        storage.load(tmp_path)


def list_tree(directory):
    return sorted(directory.rglob("*"))


def raise_errno(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


@settings(derandomize=True, deadline=None, database=None, max_examples=10)
@given(NAMES.filter(lambda name: name not in (".", "..")))
@example("Thesis [2027]")
@example("a\\b*?{c}%41#'\"\n\udcffe\u0301")
@example("m.orbax-checkpoint-tmp-1")
@example("a:")
@example(".__lock")
def test_any_directory_name_saves_and_loads(name):
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        directory = Path(root, name)
        directory.mkdir()
        patch.chdir(directory)
        patch.setattr(tempfile, "tempdir", str(directory))
        save_model(directory / name, 1)
        save_model(name, 2)
        assert load_marker(directory / name) == load_marker(name) == 2
        shutil.copytree(RELEASED_MODEL, "released")
        np.testing.assert_equal(storage.load("released"), storage.load(RELEASED_MODEL))


def test_parent_of_a_symlink_is_resolved_as_by_the_kernel(tmp_path):
    (tmp_path / "real/child").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "real/child")
    save_model(tmp_path / "link/../model", 1)
    assert load_marker(tmp_path / "link/../model") == load_marker(tmp_path / "real/model") == 1


def test_orbax_reads_the_saved_arrays(tmp_path):
    from orbax.checkpoint import v1

    expected = {"a.b": np.array([np.nan, 1], np.float32), "scalar": np.array(2**40), "mask": np.eye(2, dtype=bool).T}
    storage.save(tmp_path, {}, expected)
    [checkpoint] = tmp_path.glob("generation-*/arrays")
    np.testing.assert_equal(v1.load(checkpoint), expected)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda arrays: {"weights": arrays["weights"] + 1},
        lambda arrays: {"weights": arrays["weights"].astype(np.int32)},
        lambda arrays: {"other": arrays["weights"]},
    ],
)
def test_save_that_reads_back_differently_keeps_the_old_model(tmp_path, monkeypatch, corrupt):
    save_model(tmp_path, 1)
    expected_tree = list_tree(tmp_path)
    monkeypatch.setattr(storage, "write_arrays", lambda path, arrays: _orbax.write_arrays(path, corrupt(arrays)))
    with pytest.raises(ModelError, match="cannot be read back"):
        save_model(tmp_path, 2)
    assert load_marker(tmp_path) == 1
    assert list_tree(tmp_path) == expected_tree


@pytest.mark.parametrize("url", ["gs://bucket/m", "s3://bucket/m", Path("gs://bucket/m"), "oss://bucket/m"])
def test_url_is_refused(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for function in (storage.check_target, storage.check_directory, storage.load):
        with pytest.raises(ModelError, match="URLs are not supported"):
            function(url)
    assert list_tree(tmp_path) == []


@pytest.mark.parametrize("name", ["", "a\0b", "new/" + "x" * 300, "loop/model"])
def test_check_target_refuses_an_impossible_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    with pytest.raises(ModelError, match="cannot save"):
        storage.check_target(name)
    assert list_tree(tmp_path) == [tmp_path / "loop"]


def test_check_target_leaves_nothing_behind(tmp_path):
    storage.check_target(tmp_path)
    storage.check_target(tmp_path / "a/b/c")
    assert list_tree(tmp_path) == []


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EIO])
def test_check_target_detects_a_failing_disk(tmp_path, monkeypatch, code):
    monkeypatch.setattr(os, "fsync", raise_errno(code))
    with pytest.raises(ModelError, match=os.strerror(code)):
        storage.check_target(tmp_path / "model")
    assert list_tree(tmp_path) == []


def test_write_failure_inside_orbax_is_one_error(tmp_path, caplog):
    save_model(tmp_path, 1)
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limit[1]))
    try:
        with pytest.raises(ModelError, match="File too large"):
            storage.save(tmp_path, {}, {"weights": np.random.default_rng(0).random(2**18)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert not caplog.records
    assert load_marker(tmp_path) == 1


def test_mount_without_directory_fsync_or_locks_works(tmp_path, monkeypatch):
    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise_errno(errno.EINVAL)()

    monkeypatch.setattr(os, "fsync", sync_files_only)
    monkeypatch.setattr(fcntl, "flock", raise_errno(errno.ENOLCK))
    save_model(tmp_path, 1)
    save_model(tmp_path, 2)
    assert load_marker(tmp_path) == 2
    assert len(list(tmp_path.glob("generation-*"))) == 1


def test_overlapping_saves_without_locks_keep_a_complete_model(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", raise_errno(errno.ENOLCK))
    storage.save(tmp_path, {"marker": 1}, {"weights": np.full(3, 1)}, verify=lambda *_: save_model(tmp_path, 2))
    assert load_marker(tmp_path) == 1
    assert len(list(tmp_path.glob("generation-*"))) == 1


def test_load_during_saves_gets_a_complete_model(tmp_path):
    save_model(tmp_path, 0)
    with ThreadPoolExecutor(2) as pool:
        saves = [pool.submit(save_model, tmp_path, marker) for marker in range(1, 5)]
        while not all(future.done() for future in saves):
            assert load_marker(tmp_path) in range(5)
    assert [future.exception() for future in saves] == [None] * 4


def test_copy_without_empty_files_loads(tmp_path):
    def ignore_empty(directory, names):
        return [name for name in names if not Path(directory, name).stat().st_size]

    save_model(tmp_path / "new", 1)
    for model in (tmp_path / "new", RELEASED_MODEL):
        copy = shutil.copytree(model, tmp_path / "copies" / model.name, ignore=ignore_empty)
        assert len(list_tree(copy)) < len(list_tree(model))
        np.testing.assert_equal(storage.load(copy), storage.load(model))


def test_check_output_file_accepts_files_and_devices(tmp_path):
    (tmp_path / "old.txt").write_text("kept")
    for path in (tmp_path / "new.txt", tmp_path / "old.txt", os.devnull):
        check_output_file(path)
    assert [(path.name, path.read_text()) for path in list_tree(tmp_path)] == [("old.txt", "kept")]


@pytest.mark.parametrize(
    ("name", "message"),
    [(".", "is a directory"), ("absent/a", "does not exist"), ("s3://b/a", "URLs"), ("x" * 300, "too long")],
)
def test_check_output_file_names_the_cause(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message) as caught:
        check_output_file(name)
    assert caught.value.file == name
