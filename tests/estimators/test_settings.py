"""Settings that must be honored or rejected, warnings, and labels in pandas objects."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn_crfsuite

import dscrf_jax
from dscrf_jax import CRF, DeepCRF, HiddenCRF, InputError, Template, optim, training
from dscrf_jax.errors import ConstraintWarning, ConvergenceWarning, DataWarning
from dscrf_jax.estimators._tagger import AuxiliaryFitData
from dscrf_jax.labels import encoding
from dscrf_jax.labels.constraints import fit_allowed_transitions
from dscrf_jax.training import _corpus_stream
from tests.estimators.tagger_data import ALL_PAIRS, TINY_X, TINY_Y

pytestmark = pytest.mark.filterwarnings("error::dscrf_jax.errors.DscrfWarning")

ALLOWED_PAIRS = [("B-X", "I-X"), ("B-X", "O"), ("I-X", "O"), ("O", "O"), ("O", "B-X")]
INVALID_BIO_Y = [*TINY_Y, ["O", "I-X", "O"]]


@pytest.fixture(scope="module")
def crf():
    return CRF().fit(TINY_X, TINY_Y)


@pytest.fixture
def one_sequence_per_chunk(monkeypatch):
    monkeypatch.setattr(_corpus_stream, "TOKENS_PER_CHUNK", 3)


def detect_transitions(y):
    raw_labels = encoding.concatenate_labels(y)
    classes = encoding.collect_classes(raw_labels)
    lengths = np.array(list(map(len, y)))
    return fit_allowed_transitions("auto", classes, encoding.encode_labels(raw_labels, classes), lengths)


@pytest.mark.parametrize("min_freq", [0, 1, 3])
def test_min_freq_with_all_possible_features_matches_peer(min_freq):
    rng = np.random.default_rng(0)
    y = [sorted(rng.choice(list("ABC"), 4).tolist()) for _ in range(8)]
    X = [[{"word": str(rng.integers(4)), "upper": bool(rng.random() < 0.15)} for _ in labels] for labels in y]
    crf = CRF(min_freq=min_freq, **ALL_PAIRS).fit(X, y)
    peer_crf = sklearn_crfsuite.CRF(min_freq=min_freq, **ALL_PAIRS).fit(X, y)
    assert crf.state_features_ == pytest.approx(peer_crf.state_features_, abs=2e-3)
    assert crf.transition_features_ == pytest.approx(peer_crf.transition_features_, abs=2e-3)


def test_min_freq_with_a_template_keeps_all_pairs_as_crfpp_does():
    crf = CRF(features=Template("U:%x[0,0]\nB"), min_freq=3, **ALL_PAIRS).fit(TINY_Y, TINY_Y)
    assert sorted(crf.attributes_) == ["U:B-X", "U:O"]
    assert len(crf.state_features_) == 6
    assert len(crf.transition_features_) == 9


@pytest.mark.parametrize("settings", [{"period": 0}, {"max_iterations": 0}, {"period": 0, "max_iterations": 0.0}])
def test_zero_disables_an_lbfgs_stopping_rule(settings):
    crf = CRF(**settings).fit(TINY_X, TINY_Y)
    peer_crf = sklearn_crfsuite.CRF(**settings).fit(TINY_X, TINY_Y)
    assert crf.result_.status == "converged"
    assert crf.state_features_ == pytest.approx(peer_crf.state_features_, abs=1e-3)


def test_zero_epochs_give_an_empty_model_and_a_warning():
    with pytest.warns(ConvergenceWarning):
        crf = CRF("ap", max_iterations=0).fit(TINY_X, TINY_Y)
    peer_crf = sklearn_crfsuite.CRF("ap", max_iterations=0).fit(TINY_X, TINY_Y)
    assert crf.state_features_ == peer_crf.state_features_ == {}


def test_unknown_label_in_constraint_pairs_is_rejected(crf):
    misspelled_pairs = [*ALLOWED_PAIRS, ("I-X", "I-x")]
    with pytest.raises(InputError, match="constraints names 'I-x'"):
        CRF(constraints=misspelled_pairs).fit(TINY_X, TINY_Y)
    with pytest.raises(InputError, match="constraints names 'I-x'"):
        CRF(constraints=misspelled_pairs).fit_stream(zip(TINY_X, TINY_Y, strict=True))
    with pytest.raises(InputError, match="constraints names 'I-x'"):
        crf.constrain(misspelled_pairs)


@pytest.mark.usefixtures("one_sequence_per_chunk")
def test_stream_chunk_may_lack_a_label_of_the_constraint_pairs():
    encoder = training.CorpusEncoder(constraints=ALLOWED_PAIRS)
    corpus = training.spool_corpus(encoder, zip(TINY_X, TINY_Y, strict=True), None)
    assert len(corpus.pack_shards()) == 3
    assert corpus.prototype.allowed[:-1, :-1].sum() == len(ALLOWED_PAIRS)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (CRF(all_possible_states="False"), "all_possible_states must be True or False"),
        (CRF(warm_start="no"), "warm_start must be True or False"),
        (CRF(c2=True), "c2 must be a finite number"),
        (CRF(min_freq=float("nan")), "min_freq must be a finite number"),
        (CRF(delta=float("nan")), "delta must be a finite number"),
        (CRF(epsilon=-1), "epsilon must be .*0, got -1"),
        (CRF(max_iterations=2.5), "max_iterations must be an integer"),
        (CRF(label_column=1), "label_column is for raw tokens"),
        (CRF(constraints={("O", "O"): False}), "constraints must hold pairs"),
        (CRF(class_weight=pd.Series({"O": 2, "B-X": 1})), "class_weight must be None"),
        (DeepCRF(knots=4), "knots is for dense features"),
        (DeepCRF(learning_rate=-0.1), "learning_rate must be a finite number > 0"),
        (DeepCRF(pretrain="yes"), "pretrain must be True, False"),
        (HiddenCRF(states=True), "states must be an integer"),
    ],
)
def test_fit_rejects_an_invalid_setting(estimator, message):
    with pytest.raises(InputError, match=message):
        estimator.fit(TINY_X, TINY_Y)


def test_warm_start_rejects_a_setting_that_it_cannot_change(crf):
    with pytest.raises(InputError, match="keeps the model's degree=1, got 2"):
        copy.copy(crf).set_params(warm_start=True, degree=2).fit(TINY_X, TINY_Y)


def test_unknown_label_among_pinned_candidates_is_rejected(crf):
    with pytest.raises(InputError, match="sequence 0, position 1: the model has no label 'I-x'"):
        crf.predict(TINY_X[:1], pinned=[{1: {"O", "I-x"}}])


def test_iteration_limit_warns_once_in_fit_and_not_on_load(tmp_path):
    with pytest.warns(ConvergenceWarning, match="limit of 1 iterations") as recorded_warnings:
        crf = CRF(max_iterations=1).fit(TINY_X, TINY_Y)
    assert [warning.filename for warning in recorded_warnings if warning.category is ConvergenceWarning] == [__file__]
    crf.save(tmp_path)
    assert dscrf_jax.load(tmp_path).result_.status == "max_iterations"
    assert pickle.loads(pickle.dumps(crf)).result_.status == "max_iterations"


def test_iteration_limit_warns_in_fit_stream():
    with pytest.warns(ConvergenceWarning):
        CRF(max_iterations=1).fit_stream(zip(TINY_X, TINY_Y, strict=True))


def test_epoch_limit_does_not_warn():
    epoch_result = optim.Result(1.0, 1, "max_iterations", history=({"iteration": 1, "epoch": 1, "loss": 1.0},))
    optim.warn_if_not_converged(epoch_result, optim.Result(1.0, 3, "converged"))
    with pytest.warns(ConvergenceWarning) as recorded_warnings:
        optim.warn_if_not_converged(epoch_result, *[optim.Result(1.0, 3, "max_iterations")] * 2)
    assert len(recorded_warnings) == 1


@pytest.mark.parametrize("invalid_labels", [["O", "I-X", "O"], ["O", "I-X", None]])
def test_one_invalid_label_disables_auto_constraints_with_a_warning(invalid_labels):
    with pytest.warns(ConstraintWarning, match="sequence 3, position 1: .*invalid labels: 1") as recorded_warnings:
        assert detect_transitions([*TINY_Y, invalid_labels]) is None
    error = recorded_warnings[0].message.error
    assert (error.sequence_index, error.token_index) == (3, 1)


@pytest.mark.parametrize("labels", ["I-X I-X B-X O I-Y I-X", "I-X E-X O E-X", "I-X O I-Y"])
def test_another_consistent_scheme_disables_auto_constraints_silently(labels):
    assert detect_transitions([labels.split()]) is None


def test_constrain_warns_about_an_invalid_label(crf):
    with pytest.warns(ConstraintWarning, match="sequence 3, position 1"):
        copy.copy(crf).constrain("auto", INVALID_BIO_Y)


@pytest.mark.usefixtures("one_sequence_per_chunk")
def test_stream_warns_about_an_invalid_label_in_a_later_chunk():
    examples = zip([*TINY_X, TINY_X[0]], INVALID_BIO_Y, strict=True)
    with pytest.warns(ConstraintWarning, match="sequence 3, position 1"):
        corpus = training.spool_corpus(training.CorpusEncoder(constraints="auto"), examples, None)
    assert corpus.prototype.allowed is None


def test_development_sequence_that_violates_the_constraints_is_dropped_with_a_warning():
    y_dev = [TINY_Y[0], ["O", "O", "I-X"]]
    with pytest.warns(DataWarning, match="X_dev: sequence 1, position 2: .* 1 of 2 development sequences"):
        DeepCRF().fit(TINY_X, TINY_Y, TINY_X[:2], y_dev)
    corpus = training.CorpusEncoder(constraints="auto").encode(TINY_X, TINY_Y)
    assert AuxiliaryFitData(TINY_X, TINY_X[:2], y_dev, None).encode_dev(corpus).labels.tolist() == [0, 1, 2]


def test_label_that_occurs_only_in_development_data_is_unknown():
    corpus = training.CorpusEncoder().encode(TINY_X, TINY_Y)
    dev_corpus = AuxiliaryFitData(TINY_X, TINY_X[:1], [["B-X", "new", None]], None).encode_dev(corpus)
    assert dev_corpus.states == ["B-X", "I-X", "O"]
    assert dev_corpus.labels.tolist() == [[True, False, False], [True] * 3, [True] * 3]


def test_crf_scores_an_unseen_development_label_as_an_error():
    crf = CRF().fit(TINY_X, TINY_Y, TINY_X[:1], [["B-X", "I-X", "new"]])
    assert crf.training_log_.last_iteration["item_accuracy_float"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    "to_pandas",
    [
        lambda y: pd.Series(y, index=[2, 0, 1]),
        lambda y: pd.DataFrame(y, index=[2, 0, 1]),
        lambda y: [pd.Series(labels, index=[2, 0, 1]) for labels in y],
        lambda y: [pd.DataFrame({"label": labels}, index=[2, 0, 1]) for labels in y],
    ],
    ids=["series", "dataframe", "list of series", "list of dataframes"],
)
def test_pandas_labels_are_read_by_position(crf, to_pandas):
    pandas_crf = CRF().fit(pd.Series(TINY_X, index=[1, 2, 0]), to_pandas(TINY_Y), TINY_X, to_pandas(TINY_Y))
    assert pandas_crf.state_features_ == crf.state_features_
    assert pandas_crf.training_log_.last_iteration["item_accuracy_float"] == crf.score(TINY_X, TINY_Y)
