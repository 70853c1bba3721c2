import dataclasses
import json
import tempfile

import numpy as np
import pytest
import sklearn.exceptions

import dscrf_jax
from dscrf_jax import CRF, ModelError, errors
from dscrf_jax.serialization import from_json, to_json
from dscrf_jax.serialization.checkpoint import Checkpoint

X, Y = [[["Ada"], ["sings"]]], [["B-PER", "O"]]


@pytest.fixture(scope="module")
def private_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("private_name [1]", numbered=False)


@pytest.fixture(scope="module")
def tagger(private_directory):
    (private_directory / "words.template").write_text("U0:%x[0,0]\nB\n")
    template = dscrf_jax.read_template(private_directory / "words.template")
    return CRF(features=template, checkpoint=str(private_directory / "run")).fit(X, Y)


def test_saved_model_holds_no_local_path(tagger, tmp_path, monkeypatch):
    (tmp_path / "private_name").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "private_name"))
    model = tmp_path / "private_name/model"
    tagger.save(model)
    assert not [file for file in model.rglob("*") if file.is_file() and b"private_name" in file.read_bytes()]
    loaded = dscrf_jax.load(model)
    assert loaded.get_params() == tagger.get_params() | {"checkpoint": None}
    assert loaded.predict(X) == Y


def test_unrestorable_estimator_keeps_the_old_model(tagger, tmp_path, monkeypatch):
    tagger.save(tmp_path)
    description, arrays = tagger._serialize_state()
    monkeypatch.setattr(CRF, "_serialize_state", lambda _: (description | {"spec": None}, arrays))
    with pytest.raises(ModelError, match="cannot be read back"):
        tagger.save(tmp_path)
    assert dscrf_jax.load(tmp_path).predict(X) == Y


def test_setting_that_is_not_json_is_a_model_error(tagger, tmp_path, monkeypatch):
    monkeypatch.setattr(tagger, "c1", object())
    with pytest.raises(ModelError, match="not JSON serializable"):
        tagger.save(tmp_path)


@dataclasses.dataclass
class CallableCriterion:
    def __call__(self):
        pass


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.array([[10, 9], [2, 1]]), [[10, 9], [2, 1]]),
        (range(11, 8, -1), [11, 10, 9]),
        ({("a", "b"): 1}, {("a", "b"): 1}),
        (CallableCriterion(), "a function"),
    ],
)
def test_settings_survive_json(value, expected):
    assert from_json(json.loads(json.dumps(to_json(value)))) == expected


def test_checkpoint_resumes_under_a_glob_pattern(private_directory):
    Checkpoint(private_directory / "state", "run").save({"weights": np.arange(3.0)}, [{"objective": 1.0}])
    state, history = Checkpoint(private_directory / "state", "run").restore({"weights": np.zeros(3)})
    assert state["weights"].tolist() == [0, 1, 2]
    assert history == [{"objective": 1.0}]


def test_checkpoint_url_is_refused(tagger, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match="URLs are not supported"):
        CRF(features=tagger.features, checkpoint="gs://bucket/run").fit(X, Y)
    assert not list(tmp_path.iterdir())


def test_unfitted_error_is_also_scikit_learns():
    with pytest.raises(sklearn.exceptions.NotFittedError) as caught:
        CRF().predict(X)
    assert isinstance(caught.value, errors.NotFittedError)
