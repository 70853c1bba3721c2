import os
from pathlib import Path

import jax
import numpy as np
import pytest

from dscrf_jax.cli.main import main


@pytest.fixture
def exact_arithmetic():
    """For bitwise or tight comparisons: a GPU multiplies in TF32, and its scatters add in any order."""
    previous_device = jax.config.jax_default_device
    jax.config.update("jax_default_device", jax.devices("cpu")[0])  # Unlike the context manager, for all threads.
    yield
    jax.config.update("jax_default_device", previous_device)


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("DSCRF_DATA"):
        pytest.skip("DSCRF_DATA is not set")

    def find_dataset(name):
        """Skips the test if the data set is absent: a download holds only what the runners need."""
        if not (path := Path(os.environ["DSCRF_DATA"]) / name).exists():
            pytest.skip(f"DSCRF_DATA has no {name}")
        return path

    return find_dataset


@pytest.fixture
def dscrf(capsys):
    """Runs the command in this process, and returns its exit status, standard output and standard error."""

    def run_command(*arguments):
        try:
            main(list(map(str, arguments)))
            status = 0
        except SystemExit as exit_request:
            status = exit_request.code
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="session")
def sentences():
    """Synthetic chunked sentences: word, part of speech, label. "fish" and "duck" are nouns and verbs."""
    rng = np.random.default_rng(0)

    def sample_noun_phrase():
        words = [[rng.choice(["the", "a"]), "DT"]] + [[rng.choice(["big", "red"]), "JJ"]] * rng.integers(3)
        words.append([rng.choice(["cat", "dog", "fish", "duck"]), "W"])
        return [[str(word), tag, "I-NP" if index else "B-NP"] for index, (word, tag) in enumerate(words)]

    def sample_verb():
        return [[str(rng.choice(["sees", "fish", "duck"])), "W", "B-VP"]]

    def sample_sentence():
        tokens = sample_noun_phrase() + sample_verb()
        if rng.random() < 0.6:
            tokens += sample_noun_phrase()
        return [*tokens, [".", ".", "O"]]

    return [sample_sentence() for _ in range(40)]
