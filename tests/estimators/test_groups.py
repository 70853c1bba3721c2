"""The `groups` argument of a tagger's `fit`."""

import numpy as np
import pandas as pd
import pytest

from dscrf_jax import CRF, DeepCRF, HiddenCRF, InputError

X = [[["a"]], [], [["b"]], [["c"]]]
Y = [["A"], [], ["B"], ["A"]]


class TrainingStartedError(Exception):
    """Carries the arguments of `_train`."""


def raise_training_started(self, corpus, auxiliary_data):
    raise TrainingStartedError(corpus, auxiliary_data)


@pytest.mark.parametrize("tagger_class", [CRF, DeepCRF, HiddenCRF])
@pytest.mark.parametrize(
    ("groups", "expected_indices"),
    [
        (["z", "a", "z", None], [0, 1, 0, 2]),
        (pd.Series([7, np.nan, np.nan, 7], index=[3, 2, 1, 0]), [0, 1, 2, 0]),
        (pd.DataFrame({"subject": [5, 5, 6, 6]}), [0, 0, 1, 1]),
        ([("a", 1), ("a", 2), ("a", 1), ("b", 1)], [0, 1, 0, 2]),
    ],
)
def test_fit_passes_one_group_index_per_encoded_sequence(monkeypatch, tagger_class, groups, expected_indices):
    monkeypatch.setattr(tagger_class, "_train", raise_training_started)
    with pytest.raises(TrainingStartedError) as raised:
        tagger_class().fit(X, Y, groups=groups)
    corpus, auxiliary_data = raised.value.args
    assert auxiliary_data.groups.tolist() == expected_indices
    assert corpus.frames.lengths.tolist() == [1, 0, 1, 1]


@pytest.mark.parametrize(
    ("groups", "message"),
    [([1, 2], "got 2 values"), ("abcd", "got 'abcd'"), (4, "got 4"), ([1, [2], 3, 4], r"groups\[1\] is \[2\]")],
)
def test_fit_rejects_invalid_groups(groups, message):
    with pytest.raises(InputError, match=f"each of the 4 training sequences.*{message}"):
        CRF().fit(X, Y, groups=groups)
