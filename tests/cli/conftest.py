import functools

import pytest

from tests.cli.runner import get_output
from tests.cli.sample_data import LAYOUTS, write_corpus


@pytest.fixture(scope="session")
def get_model(tmp_path_factory):
    """Returns a function from a layout's name to the directory of a default tagger trained on it. Do not modify it."""

    @functools.cache
    def train_model(layout_name):
        directory = tmp_path_factory.mktemp("tagger")
        train_path = write_corpus(directory / "train", layout_name)
        get_output("train", "--train", train_path, "--model", directory / "model", *LAYOUTS[layout_name].train_flags)
        return directory / "model"

    return train_model
