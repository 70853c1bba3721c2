"""Checks with python-crfsuite that an exported model has our labels and marginals. No test trains with JAX."""

import dataclasses
import unicodedata

import jax
import numpy as np
import pycrfsuite
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dscrf_jax
from dscrf_jax import CRF, DeepCRF, DeepCRFClassifier, InputError, LayerSpec, ModelError, Template, io, metrics, model
from dscrf_jax.features import Pipeline, Scaling, fit_pipeline
from dscrf_jax.io import _cqdb, _model_files
from dscrf_jax.model import Constraints, StackSpec
from tests.cli.runner import get_error, run_command

LABELS = ["B-É", "I-É", "O"]
BIO_CONSTRAINTS = Constraints.of(metrics.scheme_moves(LABELS, "BIO"))
SENTENCES = [["le", "café", "est", "là"], ["café"], ["là", "le", "thé", "東京", "est", "le"]]
DICTS = [[{"word": word, "length": len(word) - 2.5, "short": len(word) < 3} for word in words] for words in SENTENCES]
DICT_PIPELINE, _ = fit_pipeline(DICTS)
UNIT_SCALING = Scaling([0.0], [1.0], clip_bounds=[[-1.0], [1.0]])


def create_tagger(pipeline=DICT_PIPELINE, labels=LABELS, constraints=None, lower_layers=(), **layer_settings):
    """Returns a tagger with random weights."""
    spec = StackSpec(
        labels=len(labels),
        layers=(*lower_layers, LayerSpec(**{"chain": True, "bias": False, **layer_settings})),
        attributes=len(pipeline.attributes),
        move_attributes=len(pipeline.move_attributes),
        dense_dim=pipeline.dense_dim,
        constraints=constraints,
    )
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda zeros: rng.normal(size=zeros.shape).astype(np.float32), model.zeros(spec))
    return (DeepCRFClassifier if spec.pooled else DeepCRF).from_params(spec, params, labels, pipeline)


def replace_stack_fields(tagger, **fields):
    return tagger.set_stack(tagger.get_stack()._replace(**fields))


def open_peer(path):
    peer = pycrfsuite.Tagger()
    peer.open(str(path))
    return peer


def assert_peer_agrees(tagger, path, X, item_sequences):
    peer = open_peer(path)
    label_names = list(map(str, tagger.classes_))
    assert peer.labels() == label_names
    for items, labels, marginals in zip(item_sequences, tagger.predict(X), tagger.predict_proba(X), strict=True):
        assert peer.tag(items) == list(map(str, labels))
        peer_marginals = [[peer.marginal(label, position) for label in label_names] for position in range(len(items))]
        assert_allclose(peer_marginals, marginals, atol=1e-5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.crfsuite"


@pytest.mark.parametrize("labels", [LABELS, [2, 10, 1]])
def test_dict_model_takes_the_same_dicts(path, labels):
    tagger = create_tagger(labels=labels)
    tagger.export(path, format="crfsuite")
    decomposed_token = {"word": unicodedata.normalize("NFD", "café")}
    X = [*DICTS, [{"word": "unseen", "length": 9}, {}, decomposed_token]]
    assert_peer_agrees(tagger, path, X, X)


@pytest.mark.parametrize("settings", [{"bias": True}, {"constraints": BIO_CONSTRAINTS}])
def test_bias_and_constraints_require_the_boundary_attributes(path, settings):
    with pytest.raises(ModelError, match=r"boundary_attributes=True .* __BOS__"):
        create_tagger(**settings).export(path, "crfsuite")


def test_boundary_attributes_carry_the_bias_and_the_constraints(path):
    tagger = create_tagger(constraints=BIO_CONSTRAINTS, bias=True)
    tagger.export(path, "crfsuite", boundary_attributes=True)
    X = [*DICTS, DICTS[2] * 4, [{"length": 30}, {"length": -30}], [{"length": -30}, {"length": 30}]]
    item_sequences = [[dict(token) for token in tokens] for tokens in X]
    for items in item_sequences:
        items[0]["__BOS__"] = items[-1]["__EOS__"] = 1
    assert_peer_agrees(tagger, path, X, item_sequences)
    assert_peer_agrees(tagger, path, X, tagger.extract_crfsuite_items(X))


@pytest.mark.parametrize(("prefix", "before", "after"), [("U", "_B-1", "_B+1"), ("u", "_x-1", "_x+1")])
def test_template_model_stores_boundary_scores_in_its_own_attributes(path, prefix, before, after):
    template = Template(f"{prefix}0:%x[0,0]\n{prefix}1:%x[-1,0]\n{prefix}2:%x[1,0]!\nB")
    pipeline, _ = fit_pipeline(SENTENCES, template)
    tagger = create_tagger(pipeline, constraints=BIO_CONSTRAINTS, bias=True)
    tagger.export(path, "crfsuite")
    item_sequences = [
        [
            [f"{prefix}0:{word}", f"{prefix}1:{previous_word}", f"{prefix}2:{next_word}!"]
            for word, previous_word, next_word in zip(words, [before, *words[:-1]], [*words[1:], after], strict=True)
        ]
        for words in SENTENCES
    ]
    assert_peer_agrees(tagger, path, SENTENCES, item_sequences)


def test_attribute_that_two_template_lines_generate_is_no_boundary_attribute(path):
    pipeline, _ = fit_pipeline(SENTENCES, Template("U:%x[-1,0]\nU:%x[-2,0]\nB"))
    with pytest.raises(ModelError, match="__BOS__ and __EOS__"):
        create_tagger(pipeline, bias=True).export(path, "crfsuite")


@pytest.mark.parametrize("template_text", ["U\nU1:%x[-1,0]\nU2:%x[1,0]\nB", "u1:%X[-1,0]\nu2:%X[1,0]\nb"])
def test_template_with_a_constant_line_or_a_wapiti_view_needs_no_markers(path, template_text):
    pipeline, _ = fit_pipeline(SENTENCES, Template(template_text))
    tagger = create_tagger(pipeline, bias=True)
    tagger.export(path, "crfsuite")
    assert set(io.read_crfsuite_model(path).attributes) == set(pipeline.attributes)
    assert_peer_agrees(tagger, path, SENTENCES, tagger.extract_crfsuite_items(SENTENCES))


def test_model_with_posterior_decoding_is_exported_with_a_warning(path):
    tagger = create_tagger()
    replace_stack_fields(tagger, result=dataclasses.replace(tagger.result_, decoding="posterior"))
    with pytest.warns(dscrf_jax.errors.DscrfWarning, match="posterior decoding"):
        tagger.export(path, "crfsuite")
    assert list(map(open_peer(path).tag, DICTS)) == tagger.predict(DICTS, decode="viterbi")


def test_text_model_takes_the_extracted_items(path):
    pipeline, _ = fit_pipeline(SENTENCES, "text", min_freq=4, gazetteers={"drink": ["café", "thé"]})
    assert "Ulower[-1,0]:_B-1" not in pipeline.attributes
    tagger = create_tagger(pipeline, constraints=BIO_CONSTRAINTS, bias=True)
    tagger.export(path, "crfsuite")
    X = [*SENTENCES, ["Le", "Thé", "vert"]]
    assert_peer_agrees(tagger, path, X, tagger.extract_crfsuite_items(X))


def test_extracted_items_sum_repeated_attributes_of_wide_tokens():
    X = [[], [["word:le"] * 99, *[["length"]] * 9]]
    assert create_tagger().extract_crfsuite_items(X) == [[], [{"word:le": 99}, *[{"length": 1}] * 9]]


def test_dense_features_become_numbered_attributes(path):
    X = [np.random.default_rng(0).normal(size=(6, 2))]
    tagger = create_tagger(Pipeline("arrays", dense_dim=2))
    tagger.export(path, "crfsuite")
    item_sequences = [[{"x[0]": first, "x[1]": second} for first, second in X[0].tolist()]]
    imported_model = io.read_crfsuite_model(path)
    assert imported_model.attributes == ["x[0]", "x[1]"]
    assert_array_equal(imported_model.attribute_weights, tagger.params_[0].dense)
    assert tagger.extract_crfsuite_items(X)[0] == [pytest.approx(item) for item in item_sequences[0]]


def test_peer_model_survives_import_and_export(path, tmp_path):
    trainer = pycrfsuite.Trainer(verbose=False)
    trainer.append([{b"latin-1 \xe9": 1.0}, {"word": "le"}, {"word": "x" * 40}], LABELS)
    trainer.train(str(tmp_path / "original"))
    with pytest.warns(dscrf_jax.DataWarning):
        dscrf_jax.from_crfsuite(tmp_path / "original").export(path, "crfsuite")
    original_bytes, exported_bytes = (tmp_path / "original").read_bytes(), path.read_bytes()
    string_chunks = slice(original_bytes.index(b"CQDB"), original_bytes.index(b"LFRF"))
    assert exported_bytes[string_chunks] == original_bytes[string_chunks]


def test_peer_finds_attributes_of_every_length_in_full_hash_tables(path):
    attributes = ["", *(str(index).ljust(index % 50, "é") for index in range(3000))]
    weights = np.stack([np.zeros(len(attributes)), np.linspace(1, 2, len(attributes))], 1).astype(np.float32)
    io.write_crfsuite_model(path, ["a", "b"], attributes, weights, np.zeros((2, 2)))
    peer = open_peer(path)
    peer.set([[attribute] for attribute in attributes])
    marginals = [peer.marginal("b", position) for position in range(len(attributes))]
    assert_allclose(marginals, 1 / (1 + np.exp(-weights[:, 1].astype(float))), rtol=1e-9)
    imported_model = io.read_crfsuite_model(path)
    assert imported_model.attributes == attributes
    assert_array_equal(imported_model.attribute_weights, weights)


def test_model_with_only_zero_weights_is_uniform(path):
    tagger = create_tagger()
    replace_stack_fields(tagger, params=model.zeros(tagger.spec_)).export(path, "crfsuite")
    peer = open_peer(path)
    peer.set(DICTS[0])
    assert peer.marginal("O", 1) == pytest.approx(1 / 3)


def test_peer_marginals_underflow_under_the_refused_constraints(path):
    """The label b cannot be followed by a, so only the all-a path explains the second half."""
    io.write_crfsuite_model(path, ["a", "b"], ["x"], np.array([[0.0, 10.0]]), np.array([[0, 0], [-1e30, 0]]))
    peer = open_peer(path)
    assert peer.tag([{"x": 1}] * 100 + [{"x": -1}] * 200) == ["a"] * 300
    assert peer.marginal("a", 0) != pytest.approx(1)


def replace_pipeline_fields(**fields):
    return replace_stack_fields(create_tagger(), pipeline=dataclasses.replace(DICT_PIPELINE, **fields))


@pytest.mark.parametrize(
    ("create_estimator", "expected_message"),
    [
        (CRF, "not fitted"),
        (lambda: create_tagger(lower_layers=[LayerSpec()]), "2 layers"),
        (lambda: create_tagger(Pipeline("arrays", dense_dim=1), chain=False, pooled=True), "whole sequences"),
        (lambda: replace_stack_fields(create_tagger(), states=["a", "a", "b"]), "several states per label"),
        (lambda: create_tagger(fit_pipeline(SENTENCES, Template("U:%x[0,0]\nB:%x[0,0]"))[0]), "depend on features"),
        (lambda: create_tagger(fit_pipeline(DICTS, hash_bits=4)[0]), "without hash_bits"),
        (lambda: create_tagger(Pipeline("arrays", dense_dim=1, scaling=UNIT_SCALING)), "clips"),
        (lambda: replace_pipeline_fields(numeric_names=["length"], numeric_scaling=UNIT_SCALING), "clips"),
        (lambda: replace_pipeline_fields(table_encoding={"columns": []}), "time-series"),
        (lambda: create_tagger(Pipeline("arrays", dense_dim=1), window=1), "window"),
        (lambda: create_tagger(constraints=Constraints.of(np.tri(4))), r"constrain\(None\)"),
        (lambda: create_tagger(labels=["a", "b"], constraints=Constraints.of(1 - np.eye(3))), "underflow"),
        (lambda: create_tagger(Pipeline("dicts", ["a\0b"])), "NUL"),
        (lambda: create_tagger(labels=["a", "\ud800"]), "no UTF-8 encoding"),
        (lambda: create_tagger(Pipeline("dicts", ["v[0]"], dense_dim=1, vectors={"v": 1})), "two attributes"),
    ],
)
def test_model_without_an_equivalent_is_refused(path, create_estimator, expected_message):
    estimator = create_estimator()
    with pytest.raises(ModelError, match=expected_message):
        estimator.export(path, "crfsuite", boundary_attributes=True)
    assert not list(path.parent.iterdir())


def test_file_above_the_size_limit_is_refused(path, monkeypatch):
    create_tagger().export(path, "crfsuite")
    monkeypatch.setattr(_model_files, "_CRFSUITE_MAX_FILE_BYTES", path.stat().st_size - 1)
    with pytest.raises(ModelError, match=f"{path.stat().st_size:,} bytes"):
        create_tagger().export(path, "crfsuite")


def test_failed_write_keeps_the_existing_file(path, monkeypatch):
    def fail_to_build(_strings):
        raise OSError(28, "No space left on device")

    path.write_text("previous")
    monkeypatch.setattr(_cqdb, "build_chunk", fail_to_build)
    with pytest.raises(InputError, match="No space left"):
        create_tagger().export(path, "crfsuite")
    assert [file.read_text() for file in path.parent.iterdir()] == ["previous"]


def test_invalid_format_and_path_are_rejected(path):
    with pytest.raises(InputError, match="format must be one of portable, crfsuite"):
        create_tagger().export(path, "onnx")
    with pytest.raises(InputError, match="it is a directory"):
        create_tagger().export(path.parent, "crfsuite")


def test_command_exports_a_saved_model(path, tmp_path):
    tagger = create_tagger(bias=True)
    tagger.save(tmp_path / "model")
    arguments = ["export", "--model", tmp_path / "model", "--format", "crfsuite", "--output", path]
    assert "--boundary_attributes" in get_error(*arguments)
    assert run_command(*arguments, "--boundary_attributes")[:2] == (0, "")
    tagger.export(tmp_path / "expected", "crfsuite", boundary_attributes=True)
    assert path.read_bytes() == (tmp_path / "expected").read_bytes()
