"""`spool_corpus` in two processes, which are simulated by threads that exchange values through a barrier."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from dscrf_jax import InputError, training
from dscrf_jax.batching import devices
from dscrf_jax.features import Template
from dscrf_jax.training import _corpus_stream
from dscrf_jax.training._stream_validation import ValidationSplit

EXAMPLES = [([f"first{index % 31}", f"second{index}"], [f"L{index % 3}", "O"]) for index in range(100)]
TEMPLATE_TEXT = "U:%x[0,0]\nB"


@pytest.fixture
def run_processes(monkeypatch):
    """Returns a function that calls `run_process(process_index, mesh)` in two threads, and returns their futures."""
    thread_state = threading.local()
    barrier = threading.Barrier(2, timeout=30)
    messages = {}

    def broadcast_value(value, mesh, source_index=0):
        if mesh is None:
            return value
        messages[thread_state.process_index] = value
        barrier.wait()
        received_value = messages[source_index]
        barrier.wait()
        return received_value

    def check_same_in_all_processes(tree, mesh, message):
        if len(set(devices.exchange_values(devices.compute_fingerprint(tree), mesh))) > 1:
            raise InputError(message)

    monkeypatch.setattr(_corpus_stream, "TOKENS_PER_CHUNK", 50)
    monkeypatch.setattr(devices, "get_process_count", lambda mesh: 1 if mesh is None else 2)
    monkeypatch.setattr(devices, "get_process_index", lambda mesh: 0 if mesh is None else thread_state.process_index)
    monkeypatch.setattr(devices, "broadcast_value", broadcast_value)
    monkeypatch.setattr(devices, "check_same_in_all_processes", check_same_in_all_processes)

    def run_threads(run_process):
        def run_thread(process_index):
            thread_state.process_index = process_index
            return run_process(process_index, jax.sharding.Mesh(jax.devices()[:1], "rows"))

        with ThreadPoolExecutor(2) as executor:
            return [executor.submit(run_thread, process_index) for process_index in range(2)]

    return run_threads


def spool_text(examples, mesh, template_text=TEMPLATE_TEXT, source="template", is_partitioned=False):
    encoder = training.CorpusEncoder(features=Template(template_text, source))
    return training.spool_corpus(encoder, examples, None, mesh, is_partitioned, max_unbounded_tokens=10)


def list_error_messages(futures):
    assert all(isinstance(future.exception(), InputError) for future in futures)
    return [str(future.exception()) for future in futures]


def test_vocabulary_and_validation_data_are_those_of_one_process(run_processes):
    def load_validation_data(process_index, mesh):
        corpus = spool_text(EXAMPLES, mesh, source=f"copy-{process_index}")
        return corpus.gather_sequences(ValidationSplit(corpus, 8, seed=0).select_validation_data)

    expected_data = load_validation_data(0, None)
    assert len(expected_data.labels) == 10
    for future in run_processes(load_validation_data):
        assert future.result().pipeline.attributes == expected_data.pipeline.attributes
        np.testing.assert_array_equal(future.result().frames.ids, expected_data.frames.ids)


def test_process_without_a_partition_receives_all_chunks(run_processes):
    futures = run_processes(lambda index, mesh: spool_text([EXAMPLES, []][index], mesh, is_partitioned=True))
    assert [future.result().local_indices for future in futures] == [[0, 2, 4, 6]] * 2


@pytest.mark.parametrize("other_examples", [EXAMPLES[::-1], [*EXAMPLES[:-1], (EXAMPLES[-1][0], ["L1", "O"])]])
def test_different_examples_are_rejected(run_processes, other_examples):
    futures = run_processes(lambda index, mesh: spool_text([EXAMPLES, other_examples][index], mesh))
    assert all("different data" in message for message in list_error_messages(futures))


def test_different_templates_are_rejected(run_processes):
    futures = run_processes(lambda index, mesh: spool_text(EXAMPLES, mesh, f"U:%x[{index},0]\nB"))
    assert all("different settings" in message for message in list_error_messages(futures))


@pytest.mark.parametrize("invalid_labels", [["O"], None])
def test_input_error_of_one_process_is_raised_in_all(run_processes, invalid_labels):
    examples = [*EXAMPLES[:30], (["a", "b"], invalid_labels), *EXAMPLES[31:]]
    primary_message, owner_message = list_error_messages(run_processes(lambda _, mesh: spool_text(examples, mesh)))
    assert owner_message.startswith("sequence 30")
    assert primary_message == f"process 1 failed: {owner_message}"
