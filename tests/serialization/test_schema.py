import dataclasses
import json
import pickle
import shutil
from pathlib import Path

import pytest

import dscrf_jax
from dscrf_jax import ModelError, serialization
from dscrf_jax.serialization import _migrations, _schema, from_json, saved_as, storage, to_json

TESTS = Path(__file__).parents[1]
FORMAT_1_MODELS = sorted(pointer.parent for pointer in TESTS.glob("*/format_1/**/dscrf.json"))


@pytest.fixture
def point_schema(monkeypatch):
    schema = _schema.RecordSchema("x y", field_names={"x": "horizontal"})
    monkeypatch.setitem(_schema.SCHEMAS, "Point", schema)


def test_renamed_class_and_field_keep_their_saved_keys(point_schema):
    @saved_as("Point")
    @dataclasses.dataclass
    class Coordinate:
        horizontal: int
        y: int

    saved = {"record": "Point", "fields": {"x": 1, "y": 2}}
    assert to_json(Coordinate(1, 2)) == saved
    assert from_json(saved) == Coordinate(1, 2)
    unpickled = object.__new__(Coordinate)
    vars(unpickled).update(x=1, y=2)
    serialization.migrate_pickled_record(2, unpickled)
    assert unpickled == Coordinate(1, 2)


def test_saved_as_rejects_a_field_that_the_schema_lacks(point_schema):
    with pytest.raises(TypeError, match=r"disagree on \['vertical', 'y'\]"):
        saved_as("Point")(dataclasses.make_dataclass("Coordinate", ["horizontal", "vertical"]))


def test_migrate_runs_the_later_migrations_in_order(monkeypatch):
    def create_migration(step):
        return lambda description, arrays: ({"steps": [*description["steps"], step]}, arrays)

    monkeypatch.setattr(_migrations, "_MIGRATIONS", tuple(map(create_migration, ("1 to 2", "2 to 3", "3 to 4"))))
    assert serialization.migrate(2, {"steps": []}, {})[0] == {"steps": ["2 to 3", "3 to 4"]}


@pytest.mark.parametrize("path", FORMAT_1_MODELS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_migrated_model_has_the_keys_that_saving_writes(path):
    description, arrays = storage.load(path)
    new_description, new_arrays = dscrf_jax.load(path)._serialize_state()
    assert description.keys() - {"estimator", "settings"} == new_description.keys()
    assert arrays.keys() == new_arrays.keys()


def test_migrate_keeps_a_lexicon_with_the_words_record_and_fields():
    entries = {"record": [["R", "EH"]], "fields": [["F", "IY"]]}
    description = {"estimator": "Recogniser", "settings": {}, "lexicon": {"entries": dict(entries)}}
    assert serialization.migrate(1, description, {})[0]["lexicon"]["entries"] == entries


def test_format_1_pickle_is_migrated():
    """The pickle is of a `CRF` with a template, fitted by commit fd23f12 on `Ada/B-PER sings/O`."""
    crf = pickle.loads((TESTS / "estimators/format_1/crf.pickle").read_bytes())
    assert crf.predict([["sings", "Ada"], ["Ada"]]) == [["O", "B-PER"], ["B-PER"]]
    assert crf.features.dialect == "crfpp"


def test_unknown_key_asks_for_an_upgrade(tmp_path):
    description, arrays = storage.load(TESTS / "estimators/format_1/gaussian")
    description["settings"]["future_setting"] = 1
    storage.save(tmp_path, description, arrays)
    with pytest.raises(ModelError, match=r"future_setting.*upgrade"):
        dscrf_jax.load(tmp_path)


def test_saving_a_migrated_model_writes_the_current_version(tmp_path):
    path = shutil.copytree(TESTS / "estimators/format_1/gaussian", tmp_path / "model")
    dscrf_jax.load(path).save(path)
    assert json.loads((path / "dscrf.json").read_text())["format"] == serialization.FORMAT_VERSION == 2
