"""Compatibility with sklearn-crfsuite's interface and results, and conversion of CRFsuite and CRF++ models."""

import collections
import inspect
import multiprocessing
import pickle
import warnings

import jax
import numpy as np
import pycrfsuite
import pytest
import scipy.stats
import sklearn_crfsuite
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV, cross_val_predict, cross_val_score
from sklearn_crfsuite import metrics as peer_metrics

import dscrf_jax
from dscrf_jax import CRF, DeepCRF, DscrfError, InputError, scorers
from dscrf_jax.errors import DataWarning
from dscrf_jax.prediction._outputs import LabelLists
from tests.estimators.tagger_data import ALL_PAIRS, TINY_X, TINY_Y


def make_noisy_corpus(seed):
    """The feature `word` is informative, `value` is real-valued noise, and `rare` is sparse noise."""
    rng = np.random.default_rng(seed)
    class_sequences = [np.sort(rng.integers(4, size=rng.integers(1, 12))) for _ in range(200)]
    X = [
        [
            {"word": str(class_index + rng.integers(3)), "value": rng.random(), "rare": str(rng.integers(300))}
            for class_index in sequence
        ]
        for sequence in class_sequences
    ]
    return X, [[f"L{class_index}" for class_index in sequence] for sequence in class_sequences]


X, Y = make_noisy_corpus(0)
X_TEST, Y_TEST = make_noisy_corpus(1)


def make_predefined_split(sequence_count):
    """Trains on the first half and tests on the second, so that a search compiles no new training shape."""
    return [(np.arange(sequence_count), np.arange(sequence_count, 2 * sequence_count))]


def run_tutorial_script(library, metrics):
    """Runs a hyperparameter search as sklearn-crfsuite's users write it."""
    crf = library.CRF(algorithm="lbfgs", max_iterations=1000, all_possible_transitions=True)  # The peer needs over 100.
    labels = [label for label in sorted(crf.fit(X, Y).classes_) if label != "L0"]
    penalty_distributions = {"c1": scipy.stats.expon(scale=0.5), "c2": scipy.stats.expon(scale=0.05)}
    search = RandomizedSearchCV(
        crf,
        penalty_distributions,
        cv=make_predefined_split(len(X)),
        n_iter=3,
        scoring=make_scorer(metrics.flat_f1_score, average="weighted", labels=labels),
        refit=False,
        random_state=0,
        error_score="raise",
    )
    best_crf = crf.set_params(**search.fit(X + X_TEST, Y + Y_TEST).best_params_).fit(X, Y)
    assert best_crf.size_ > 0
    report = metrics.flat_classification_report(Y, best_crf.predict(X), labels=labels, output_dict=True)
    return {
        "search_scores": search.cv_results_["mean_test_score"],
        "macro_average": report["macro avg"],
        "feature_count": len(best_crf.state_features_),
        "top_transitions": [pair for pair, _ in collections.Counter(best_crf.transition_features_).most_common(4)],
    }


def test_tutorial_script_matches_peer():
    tutorial_results = run_tutorial_script(dscrf_jax, dscrf_jax.metrics)
    peer_results = run_tutorial_script(sklearn_crfsuite, peer_metrics)
    assert tutorial_results.pop("top_transitions") == peer_results.pop("top_transitions")
    for result_name, expected in peer_results.items():
        assert tutorial_results[result_name] == pytest.approx(expected, rel=0.02), result_name


@pytest.mark.parametrize(("c1", "settings"), [(0, {}), (0, ALL_PAIRS), (0.3, {})], ids=["l2", "all pairs", "l1"])
def test_lbfgs_matches_peer_objective_and_predictions(c1, settings):
    # The peer sums feature values for min_freq, so negative ones need a threshold that keeps them.
    negated_X = [[token | {"value": -token["value"]} for token in sequence] for sequence in X]
    peer_crf = sklearn_crfsuite.CRF(c1=c1, c2=0.5, min_freq=-1e9, **settings).fit(negated_X, Y)
    crf = CRF(c1=c1, c2=0.5, **settings).fit(negated_X, Y)
    assert crf.result_.objective == pytest.approx(peer_crf.training_log_.last_iteration["loss"], rel=5e-5)
    for sequence, labels in zip(negated_X, crf.predict(negated_X), strict=True):
        # The two optimizers stop at slightly different weights, so they may break a near tie differently.
        best_probability = peer_crf.tagger_.probability(peer_crf.tagger_.tag(sequence))
        assert peer_crf.tagger_.probability(labels) == pytest.approx(best_probability, rel=0.02)
    expected_marginals = peer_crf.predict_marginals_single(negated_X[-1])[0]
    assert crf.predict_marginals_single(negated_X[-1])[0] == pytest.approx(expected_marginals, abs=5e-3)


def test_other_penalties_compile_nothing(caplog):
    CRF().fit(X, Y).predict(X)
    with jax.log_compiles():
        for c1, c2 in ((0.5, 1), (np.float64(0.1), 0), (0, np.float32(3)), (2, 0.1)):
            CRF(c1=c1, c2=c2).fit(X, Y).predict(X)
        assert "Compiling" not in caplog.text
        jax.jit(lambda value: value)(0)
    assert "Compiling" in caplog.text


def test_crf_accepts_every_default_argument_of_the_peer():
    assert inspect.signature(sklearn_crfsuite.CRF).parameters.keys() <= CRF().get_params().keys()
    assert CRF(**sklearn_crfsuite.CRF().get_params()).fit(TINY_X, TINY_Y).predict(TINY_X) == TINY_Y


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"algorithm": "arow"}, "use algorithm='pa'"),
        ({"model_filename": "model"}, "from_crfsuite"),
        ({"linesearch": "Backtracking"}, "leave it out"),
        ({"algorithm": "ap", "c1": 0.1}, "has no c1: leave it out, or use algorithm='lbfgs'"),
        ({"pa_type": 2}, "algorithm='pa'"),
    ],
)
def test_unsupported_argument_is_rejected_with_advice(settings, advice):
    with pytest.raises(InputError, match=advice):
        CRF().set_params(**settings).fit(TINY_X, TINY_Y)


@pytest.mark.parametrize(
    ("settings", "peer_scale"),
    [
        ({"algorithm": "ap"}, 2),  # The peer's average includes the initial zeros.
        *(({"algorithm": "pa", "pa_type": pa_type, "c": 0.1, "averaging": False}, 1) for pa_type in range(3)),
    ],
)
def test_one_online_update_matches_peer(settings, peer_scale):
    X = [[{"a": 1, "b": 0.5}, {"a": 0.3, "c": 2}, {"b": 1.2}, {"c": 0.7, "a": 0.1}]]
    y = [["A", "B", "B", "C"]]
    peer_crf = sklearn_crfsuite.CRF(max_iterations=1, **settings).fit(X, y)
    expected_weights = {name: peer_scale * weight for name, weight in peer_crf.state_features_.items()}
    assert CRF(max_iterations=1, **settings).fit(X, y).state_features_ == pytest.approx(expected_weights, abs=1e-5)


def test_sgd_reaches_the_lbfgs_objective():
    assert CRF("l2sgd").fit(X, Y).result_.objective == pytest.approx(CRF().fit(X, Y).result_.objective, rel=0.01)


@pytest.mark.parametrize("algorithm", ["ap", "pa"])
def test_online_accuracy_is_close_to_peer(algorithm):
    peer_accuracy = sklearn_crfsuite.CRF(algorithm, max_iterations=10).fit(X, Y).score(X_TEST, Y_TEST)
    assert CRF(algorithm, max_iterations=10).fit(X, Y).score(X_TEST, Y_TEST) > peer_accuracy - 0.04


def test_saving_and_pickling_drop_the_attributes_that_l1_zeroes(tmp_path):
    crf = CRF(c1=3, **ALL_PAIRS).fit(X, Y)
    crf.save(tmp_path)
    for restored_crf in (dscrf_jax.load(tmp_path), pickle.loads(pickle.dumps(crf))):
        assert len(restored_crf.pipeline_.attributes) == crf.num_attributes_ < len(crf.pipeline_.attributes) / 10
        assert restored_crf.state_features_ == crf.state_features_
        assert restored_crf.predict(X) == crf.predict(X)


def test_cross_val_score_runs_on_crf():
    scores = cross_val_score(CRF(), TINY_X * 2, TINY_Y * 2, cv=2, scoring=scorers.flat_accuracy, error_score="raise")
    assert scores.tolist() == [1, 1]


def test_grid_search_runs_on_deep_crf():
    search = GridSearchCV(DeepCRF(), {"c2": [1e6, 1]}, cv=2, refit=False, error_score="raise")
    assert search.fit(TINY_X * 2, TINY_Y * 2).cv_results_["mean_test_score"][1] == 1


def test_from_crfsuite_matches_peer_predictions():
    # The added name resembles a line of CRFsuite's text dump.
    X_unusual = [[token | {"a --> b: 1.0\n": "中"} for token in sequence] for sequence in X]
    peer_crf = sklearn_crfsuite.CRF(c1=0.1).fit(X_unusual, Y)
    crf = dscrf_jax.from_crfsuite(peer_crf)
    assert crf.predict(X_unusual) == list(map(list, peer_crf.predict(X_unusual)))
    for tagger in (crf.tagger_, peer_crf.tagger_):
        tagger.set(X_unusual[0])
    assert crf.tagger_.probability(Y[0]) == pytest.approx(peer_crf.tagger_.probability(Y[0]), rel=1e-4)
    assert crf.tagger_.marginal("L1", 0) == pytest.approx(peer_crf.tagger_.marginal("L1", 0), rel=1e-4)


def test_from_crfsuite_reads_latin_1_names(tmp_path):
    words = ["é", "è", "a"]
    labels = ["A", "B", "C"]
    byte_tokens = [{b"word": word.encode("latin-1")} for word in words]
    trainer = pycrfsuite.Trainer(verbose=False)
    for token, label in zip(byte_tokens, labels, strict=True):
        trainer.append([token], [label])
    trainer.train(str(tmp_path / "model"))

    with pytest.warns(DataWarning, match="2 names .* are not valid utf-8"):
        dscrf_jax.from_crfsuite(tmp_path / "model").save(tmp_path / "converted")
    assert dscrf_jax.load(tmp_path / "converted").predict([byte_tokens]) == [labels]
    decoded_crf = dscrf_jax.from_crfsuite(tmp_path / "model", encoding="latin-1")
    assert decoded_crf.predict([[{"word": word} for word in words]]) == [labels]
    with pytest.raises(InputError, match="expected 'word', got 'token'"):
        decoded_crf.predict([[{"token": "a"}]])


def test_from_crfpp_applies_the_weights_and_the_cost_factor(tmp_path):
    header = "version: 100\ncost-factor: 2\nmaxid: 12\nxsize: 1"
    template = "U0:%x[0,0]\nB\nB1:%x[0,0]"
    feature_offsets = "4 B\n8 B1:b\n0 U0:a\n2 U0:b"
    weights = "\n".join(map(str, [1, 0, 0, 0.5, 0, 0.25, 0, 0, 3, 0, 0, 0]))
    (tmp_path / "model.txt").write_text("\n\n".join([header, "Y\nX", template, feature_offsets, weights]))
    [nbest] = dscrf_jax.from_crfpp(tmp_path / "model.txt").predict_nbest([[["a", "NN", "?"], ["b", "NN", "?"]]], 4)
    assert ["".join(labels) for labels, _ in nbest] == ["YY", "YX", "XX", "XY"]
    unnormalized_probabilities = np.exp(2 * np.array([1 + 3, 1 + 0.5 + 0.25, 0.5, 0]))
    np.testing.assert_allclose(
        [probability for _, probability in nbest],
        unnormalized_probabilities / unnormalized_probabilities.sum(),
        rtol=1e-5,
    )


def test_spawned_worker_predicts():
    crf = CRF().fit(TINY_X, TINY_Y)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(crf.predict, [TINY_X]) == TINY_Y


def test_forked_worker_raises_instead_of_hanging():
    crf = CRF().fit(TINY_X, TINY_Y)
    with (
        warnings.catch_warnings(action="ignore"),
        multiprocessing.get_context("fork").Pool(1) as pool,
        pytest.raises(DscrfError, match="spawn"),
    ):
        pool.apply_async(crf.predict, [TINY_X]).get(60)


@pytest.mark.parametrize("lengths", [(2, 3, 2, 3), (2, 2, 2, 3), (2, 2, 2, 2)])
def test_cross_val_predict_returns_the_labels_of_each_sequence(lengths):
    y = [["A", "B", "A"][:length] for length in lengths]
    X = [[{"w": label} for label in labels] for labels in y]
    assert cross_val_predict(CRF(), X, y, cv=2).tolist() == y


def test_other_numpy_functions_treat_predictions_as_a_plain_list():
    predictions = LabelLists([["A", "B"], ["B", "B"]])
    assert np.concatenate(predictions).tolist() == ["A", "B", "B", "B"]
    assert np.shape(predictions) == np.asarray(predictions).shape == (2, 2)
    assert np.concatenate([predictions, [["A", "A"]]]).shape == (3, 2)
