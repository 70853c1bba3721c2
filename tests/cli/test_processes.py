"""Behaviour that needs real processes: standard streams, SIGKILL, the compilation cache and distributed training.

Distributed jobs connect over the loopback interface, on a free port.
"""

import json
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dscrf_jax
from tests.cli import distributed_recipes, partitioned_training
from tests.cli.runner import get_json_output, slow_test, start_command, start_python, wait_for_exit
from tests.cli.sample_data import CORPUS, write_corpus
from tests.estimators.streaming_data import generate_xor_examples, shrink_sizes

KILL_DURING_SAVE_SCRIPT = Path(__file__).with_name("kill_during_save.py")
KILL_DURING_TRAINING_SCRIPT = Path(__file__).with_name("kill_during_training.py")


def get_free_loopback_address():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe_socket.getsockname()[1]}"


def start_distributed_job(*argument_lists, program=("-m", "dscrf_jax")):
    """Starts one process of a distributed `dscrf` job for each list of arguments."""
    flags = ["--coordinator", get_free_loopback_address(), "--processes", len(argument_lists)]
    return [
        start_python(*program, *arguments, *flags, "--process_id", process_id)
        for process_id, arguments in enumerate(argument_lists)
    ]


def read_recipe_report(process):
    return json.loads(wait_for_exit(process).stdout.splitlines()[-1])  # Gloo logs to the earlier lines.


@pytest.fixture(scope="module")
def single_device_objectives():
    return distributed_recipes.compute_objectives(distributed_recipes.RECIPE_NAMES, mesh=None)


@pytest.fixture
def train_arguments(tmp_path):
    """A job with random labels, which takes more L-BFGS iterations than `kill_during_training.py` allows."""
    rng = np.random.default_rng(0)
    word_ids = rng.zipf(1.3, (60, 12)) % 500
    label_ids = rng.integers(6, size=(60, 12))
    sentences = ["".join(map("w{} L{}\n".format, *ids)) for ids in zip(word_ids, label_ids, strict=True)]
    (tmp_path / "train.txt").write_text("\n".join(sentences))
    return [
        "train",
        "--train",
        tmp_path / "train.txt",
        "--model",
        tmp_path / "model",
        "--algorithm=lbfgs",
        "--c2=0.3",
    ]


def test_output_is_utf8_in_another_locale():
    process = start_command("score", PYTHONIOENCODING="cp1252")
    assert "東" in wait_for_exit(process, stdin="a 東 東\n").stdout


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_gives_one_message():
    with Path("/dev/full").open("w") as full_device:
        command = [sys.executable, "-m", "dscrf_jax", "score"]
        completed_process = subprocess.run(command, input=b"a X X\n", stdout=full_device, stderr=subprocess.PIPE)
    assert (completed_process.returncode, completed_process.stderr) == (
        1,
        b"dscrf: input or output failed: No space left on device\n",
    )


@pytest.mark.parametrize(
    ("save_step", "expected_label"), [("writing", "B-LOC"), ("committing", "B-LOC"), ("cleaning", "B-ORG")]
)
def test_train_killed_while_saving_leaves_the_old_or_the_new_model(get_model, tmp_path, save_step, expected_label):
    model_path = shutil.copytree(get_model("columns"), tmp_path.resolve() / "model")
    corpus = [[(word, pos, label.replace("LOC", "ORG")) for word, pos, label in tokens] for tokens in CORPUS]
    train_path = write_corpus(tmp_path / "train", "columns", corpus)
    wait_for_exit(
        start_python(KILL_DURING_SAVE_SCRIPT, save_step, model_path, "train", "--train", train_path), -signal.SIGKILL
    )
    assert len(list(model_path.glob("generation-*"))) == 2  # The signal arrived during the save.
    assert dscrf_jax.load(model_path).predict_single([["Köln", "N"]]) == [expected_label]


def test_second_command_compiles_nothing(tmp_path, monkeypatch):
    arguments = ["train", "--train", write_corpus(tmp_path / "train", "columns"), "--model", tmp_path / "model"]
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.delenv("DSCRF_STORE_EXECUTABLES")
    home_directory = tmp_path / "home"
    environment = {"XDG_CACHE_HOME": str(home_directory), "HOME": str(home_directory), "JAX_LOG_COMPILES": "1"}
    cold_run = wait_for_exit(start_command(*arguments, **environment))
    warm_run = wait_for_exit(start_command(*arguments, **environment))
    assert "Compiling" in cold_run.stderr
    assert "Compiling" not in warm_run.stderr
    [cache_directory] = home_directory.rglob("dscrf-jax")
    assert cache_directory.stat().st_mode & 0o077 == 0


def test_two_processes_with_two_devices_each_match_one_device(single_device_objectives):
    arguments = [distributed_recipes.__file__, ",".join(single_device_objectives), get_free_loopback_address()]
    processes = [start_python(*arguments, process_id, JAX_NUM_CPU_DEVICES="2") for process_id in range(2)]
    expected_objectives = pytest.approx(single_device_objectives, rel=1e-4)
    assert list(map(read_recipe_report, processes)) == [
        {"objectives": expected_objectives, "device_count": 4, "can_save": True},
        {"objectives": expected_objectives, "device_count": 4, "can_save": False},
    ]


def test_four_devices_in_one_process_match_one_device(single_device_objectives):
    recipe_names = ["pooled", "finetune"]  # One for each way of dividing the data: the full batch, and minibatches.
    recipe_report = read_recipe_report(
        start_python(distributed_recipes.__file__, ",".join(recipe_names), JAX_NUM_CPU_DEVICES="4")
    )
    expected_objectives = {name: single_device_objectives[name] for name in recipe_names}
    assert recipe_report["device_count"] == 4
    assert recipe_report["objectives"] == pytest.approx(expected_objectives, rel=1e-4)


def test_distributed_job_stops_when_a_process_is_killed_and_then_resumes(train_arguments, tmp_path):
    expected_summary = get_json_output(*train_arguments, "--model", tmp_path / "reference")
    arguments = [*train_arguments, "--json", "--checkpoint", tmp_path / "checkpoint"]
    primary_process, secondary_process = start_distributed_job(
        arguments, arguments, program=[KILL_DURING_TRAINING_SCRIPT]
    )
    wait_for_exit(secondary_process, -signal.SIGKILL)
    assert "probably because another process did" in wait_for_exit(primary_process, 1).stderr
    assert not (tmp_path / "model").exists()
    [description_path] = tmp_path.glob("checkpoint/*/generation-*/model.json")
    saved_iteration_count = len(json.loads(description_path.read_text())["history"])

    primary_result, secondary_result = map(wait_for_exit, start_distributed_job(arguments, arguments))
    resumed_summary = json.loads(primary_result.stdout)
    assert "resuming from" in primary_result.stderr
    assert secondary_result.stdout == ""
    assert 0 < saved_iteration_count < resumed_summary["iterations"]
    assert resumed_summary["objective"] == pytest.approx(expected_summary["objective"], rel=1e-4)


def test_distributed_job_rejects_different_settings(train_arguments):
    processes = start_distributed_job([*train_arguments, "--c1=0"], [*train_arguments, "--c1=1"])
    primary_result, secondary_result = (wait_for_exit(process, 1) for process in processes)
    assert "different data or settings" in primary_result.stderr + secondary_result.stderr
    assert "Traceback" not in primary_result.stderr + secondary_result.stderr


def test_distributed_job_stops_when_one_process_has_an_input_error(train_arguments):
    primary_process, secondary_process = start_distributed_job(train_arguments, [*train_arguments, "--train", "absent"])
    assert "absent: cannot read" in wait_for_exit(secondary_process, 1).stderr
    assert "probably because another process did" in wait_for_exit(primary_process, 1).stderr


@slow_test
@pytest.mark.parametrize("sentence_count", [60, 3])
def test_streaming_processes_each_read_their_own_part(train_arguments, tmp_path, sentence_count):
    """Three sentences are one block, which leaves the second process without a part."""
    sentences = (tmp_path / "train.txt").read_text().split("\n\n")[:sentence_count]
    (tmp_path / "train.txt").write_text("\n\n".join(sentences))
    arguments = [*train_arguments, "--stream", "--min_freq=2"]
    get_json_output(*arguments, "--model", tmp_path / "reference")
    processes = start_distributed_job(arguments, arguments, program=["-m", partitioned_training.__name__])
    reports = list(map(read_recipe_report, processes))

    token_lines = {13 * sentence + token + 1 for sentence in range(sentence_count) for token in range(12)}
    primary_lines, secondary_lines = (set(report["parsed_lines"]) for report in reports)
    first_block_lines = primary_lines & secondary_lines
    assert primary_lines | secondary_lines == token_lines
    assert max(first_block_lines) < 100
    assert [report["spooled_tokens"] for report in reports] == [
        len(primary_lines),
        len(secondary_lines - primary_lines),
    ]
    assert len(secondary_lines) > 0.4 * len(token_lines)
    crf, expected_crf = (dscrf_jax.load(tmp_path / name) for name in ("model", "reference"))
    assert crf.result_.objective == pytest.approx(expected_crf.result_.objective, rel=1e-4)
    assert crf.state_features_ == pytest.approx(expected_crf.state_features_, abs=0.02)


@slow_test
def test_streamed_deep_preset_in_two_processes_matches_one_process(tmp_path, monkeypatch):
    shrink_sizes(monkeypatch.setattr)
    expected_tagger = partitioned_training.train_deep_tagger()
    arguments = ["-m", partitioned_training.__name__, "deep", tmp_path / "model", get_free_loopback_address()]
    processes = [start_python(*arguments, process_id) for process_id in range(2)]
    assert [read_recipe_report(process)["spooled_tokens"] for process in processes] == [2016, 1984]
    tagger = dscrf_jax.load(tmp_path / "model")
    X, _ = generate_xor_examples(30, seed=1)
    np.testing.assert_allclose(tagger.predict_proba(X), expected_tagger.predict_proba(X), atol=1e-3)
    objectives = [[stage.objective for stage in model.result_.stages] for model in (tagger, expected_tagger)]
    assert objectives[0] == pytest.approx(objectives[1], rel=1e-3)
