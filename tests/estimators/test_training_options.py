"""Constraints, partial labels, weights, warm starts and size limits."""

import itertools

import numpy as np
import pytest
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression

import dscrf_jax
from dscrf_jax import CRF, DeepCRF, InputError, LayerSpec, Template, limits, metrics
from tests.estimators.tagger_data import (
    ALL_PAIRS,
    TINY_X,
    TINY_Y,
    WORD_AND_BIGRAM_TEMPLATE,
    WORD_TEMPLATE,
    get_column,
    get_weights_by_name,
    make_dicts,
)

IOB1_Y = [["I-X", "B-X", "O"], ["O", "I-X", "B-X"], ["I-X", "O", "O"]]


@pytest.mark.parametrize(
    ("scheme", "classes", "last_prefix", "single_prefix"),
    [
        ("BIO", "B-X I-X B-Y I-Y O", "I", "B"),
        ("BIOES", "B-X I-X E-X S-X S-Y O", "E", "S"),
        ("BILOU", "B I L U O", "L", "U"),
    ],
)
def test_scheme_allows_exactly_the_canonical_label_sequences(scheme, classes, last_prefix, single_prefix):
    classes = classes.split()
    allowed_transitions = metrics.scheme_moves(classes, scheme)
    for path in itertools.product(range(len(classes)), repeat=3):
        labels = [classes[index] for index in path]
        canonical_labels = ["O"] * 3
        for start, stop, span_type in metrics.spans(labels):
            prefixes = "B" + "I" * (stop - start - 2) + last_prefix if stop - start > 1 else single_prefix
            canonical_labels[start:stop] = [f"{prefix}-{span_type}".rstrip("-") for prefix in prefixes]
        assert all(allowed_transitions[pair] for pair in itertools.pairwise([-1, *path, -1])) == (
            labels == canonical_labels
        )


@pytest.mark.parametrize("stage", ["fit", "constrain"])
def test_bio_constraints_exclude_invalid_predictions(stage):
    X = [[{"w:c": 9}, {"w:b": 9}]]  # The features favor the invalid labels O, I-X.
    crf = CRF().fit(TINY_X, TINY_Y)
    assert crf.predict(X) == [["O", "I-X"]]
    crf = crf.constrain("BIO") if stage == "constrain" else CRF(constraints="auto").fit(TINY_X, TINY_Y)
    assert len(crf.predict_nbest(X, 9)[0]) == 5
    assert crf.path_probability(X, [["O", "I-X"]]) == [0]
    assert crf.predict_marginals(X)[0][0]["I-X"] == 0


def test_deep_crf_detects_bio_by_default():
    expected_transitions = metrics.scheme_moves(["B-X", "I-X", "O"], "BIO")
    np.testing.assert_array_equal(DeepCRF().fit(TINY_X, TINY_Y).spec_.constraints.allowed, expected_transitions)


def test_auto_constraints_allow_iob1():
    assert CRF(constraints="auto", c2=0.1).fit(TINY_X, IOB1_Y).predict(TINY_X) == IOB1_Y


def test_bio_constraints_reject_iob1():
    with pytest.raises(InputError, match="sequence 0, position 0: the constraints forbid 'I-X' after the start"):
        CRF(constraints="BIO").fit(TINY_X, IOB1_Y)


def test_objective_with_constraints_partial_labels_and_weights_matches_enumeration():
    sentences = ["a b c", "c a", "b b a"]
    y = [["A", None, "C"], [{"B", "C"}, "A"], ["B", "B", None]]
    sample_weight = [2, 0.5, 1]
    allowed_pairs = {*itertools.product("ABC", repeat=2)} - {("A", "A"), ("C", "B")}
    crf = CRF(constraints=allowed_pairs, c2=0.3, delta=1e-8, **ALL_PAIRS)
    crf.fit(make_dicts(*sentences), y, sample_weight=sample_weight)

    def compute_objective(weights):
        objective = 0.3 * sum(value**2 for value in weights.values())
        for words, labels, sequence_weight in zip(map(str.split, sentences), y, sample_weight, strict=True):
            scores_by_path = {
                path: sum(weights[1, "sparse", f"w:{word}", label] for word, label in zip(words, path, strict=True))
                + sum(weights[1, "transitions", *pair] for pair in itertools.pairwise(path))
                for path in itertools.product("ABC", repeat=len(words))
                if allowed_pairs.issuperset(itertools.pairwise(path))
            }
            consistent_paths = itertools.product(*(candidates or "ABC" for candidates in labels))
            consistent_scores = [scores_by_path[path] for path in consistent_paths if path in scores_by_path]
            objective += sequence_weight * (logsumexp(list(scores_by_path.values())) - logsumexp(consistent_scores))
        return objective

    weights = get_weights_by_name(crf)
    min_objective = compute_objective(weights)
    assert crf.result_.objective == pytest.approx(min_objective, rel=1e-5)
    for weight_key, step in itertools.product(weights, (-0.01, 0.01)):
        assert compute_objective(weights | {weight_key: weights[weight_key] + step}) > min_objective


@pytest.fixture(scope="module")
def partial_corpus(sentences):
    """The words, their gold labels, those labels with 40% unknown, and sample weights."""
    rng = np.random.default_rng(0)
    y = get_column(sentences, 2)
    partial_y = [[label if rng.random() < 0.6 else None for label in labels] for labels in y]
    return get_column(sentences, 0), y, partial_y, rng.random(len(y)) + 1


@pytest.fixture(scope="module")
def joint_tagger(partial_corpus):
    X, _, partial_y, sample_weight = partial_corpus
    layers = [LayerSpec(), LayerSpec(states=4, posterior_window=1), LayerSpec(chain=True, posterior_window=1)]
    return DeepCRF(features="text", layers=layers, span_ends=True).fit(X, partial_y, sample_weight=sample_weight)


def test_joint_training_learns_from_partial_labels(joint_tagger, partial_corpus):
    X, y, _, _ = partial_corpus
    assert joint_tagger.score(X, y) > 0.97


def test_stacked_preset_learns_from_partial_labels(partial_corpus):
    X, y, partial_y, sample_weight = partial_corpus
    assert DeepCRF(features="text", preset="stacked").fit(X, partial_y, sample_weight=sample_weight).score(X, y) > 0.97


def test_class_weight_on_single_tokens_matches_weighted_logistic_regression():
    rng = np.random.default_rng(0)
    y = rng.choice(3, 200, p=[0.7, 0.2, 0.1])
    X = np.eye(3)[y] + rng.normal(size=(200, 3))
    sample_weight = rng.random(200)
    peer_classifier = LogisticRegression(C=0.5, fit_intercept=False, class_weight={2: 6}, tol=1e-8).fit(
        X, y, sample_weight
    )
    crf = CRF(class_weight={2: 6}, delta=1e-8, **ALL_PAIRS).fit(X[:, None], y[:, None], sample_weight=sample_weight)
    np.testing.assert_allclose(crf.params_[0].dense, peer_classifier.coef_.T, atol=2e-3)


@pytest.mark.parametrize("algorithm", ["ap", "pa", "l2sgd"])
@pytest.mark.parametrize(("first_weight", "expected_label"), [(9, "A"), (0, "B")])
def test_online_training_weights_each_sequence_of_a_packed_row(algorithm, first_weight, expected_label):
    X = make_dicts("a", "a", "a", "a")
    crf = CRF(algorithm, c=0.01 if algorithm == "pa" else None)  # A weight matters only if `c` limits the step.
    crf.fit(X, [["A"], ["B"], ["B"], ["B"]], sample_weight=[first_weight, 1, 1, 1])
    assert crf.predict(X[:1]) == [[expected_label]]


@pytest.mark.parametrize("algorithm", ["lbfgs", "l2sgd"])
def test_warm_start_adds_labels_and_keeps_the_weights_of_absent_features(algorithm):
    crf = CRF(warm_start=True).fit(make_dicts("a b", "b a"), [["M", "N"], ["N", "M"]])
    old_weights = get_weights_by_name(crf)
    crf.set_params(algorithm=algorithm).fit(make_dicts("c b", "b c"), [["A", "N"], ["N", "A"]])
    assert crf.classes_ == ["A", "M", "N"]
    absent_feature_key = (1, "sparse", "w:a", "M")
    assert get_weights_by_name(crf)[absent_feature_key] == old_weights[absent_feature_key]
    assert crf.predict(make_dicts("c b", "a")) == [["A", "N"], ["M"]]


@pytest.mark.filterwarnings("ignore::dscrf_jax.errors.ConvergenceWarning")
def test_warm_start_on_the_same_data_starts_at_the_minimum():
    X = [[token | {"vector": [position, 1.0]} for position, token in enumerate(sequence)] for sequence in TINY_X]
    crf = CRF(warm_start=True).fit(X, TINY_Y)
    min_objective = crf.result_.objective
    assert crf.set_params(max_iterations=1).fit(X, TINY_Y).result_.objective == pytest.approx(min_objective, rel=1e-4)


def test_warm_start_of_a_loaded_deep_model_freezes_its_hidden_layers(joint_tagger, partial_corpus, tmp_path):
    def get_lower_weights(tagger):
        return [weight for weight in tagger.weights() if weight.layer < 3]

    joint_tagger.save(tmp_path)
    tagger = dscrf_jax.load(tmp_path).set_params(warm_start=True)
    X, y, _, _ = partial_corpus
    X = X[:10] + [["in", "Rome", "."]] * 5
    y = y[:10] + [["A", "B-NP", "O"]] * 5
    assert tagger.fit(X, y).predict(X) == y
    new_label_bias = (1, "bias", None, "A", -50.0)  # It keeps the new label out of the frozen layer's softmax.
    assert set(get_lower_weights(tagger)) == {*get_lower_weights(joint_tagger), new_label_bias}


def test_warm_start_keeps_features_of_unlabeled_and_rare_tokens():
    X = make_dicts("a x", "b x") * 20
    crf = CRF(c2=0.01, all_possible_transitions=True, warm_start=True).fit(X, [["A", "A"], ["B", "B"]] * 20)
    crf.set_params(min_freq=30).fit(X, [[None, "A"], [None, "B"]] * 20)
    assert min(crf.path_probability(X[:2], [["A", "A"], ["B", "B"]])) > 0.9


@pytest.mark.parametrize("algorithm", ["lbfgs", "pa"])
def test_input_dependent_transitions_learn_a_running_parity(algorithm):
    bits = np.random.default_rng(0).integers(2, size=(40, 6))
    X = [["start", *map(str, row)] for row in bits]
    y = np.cumsum(np.pad(bits, ((0, 0), (1, 0))), 1) % 2
    crf = CRF(algorithm, features=WORD_AND_BIGRAM_TEMPLATE).fit(X, y)
    assert crf.score(X, y) == 1
    assert any(weight.kind == "moves" for weight in crf.weights())


def test_gazetteer_generalizes_to_names_that_training_lacks(tmp_path):
    names = [f"n{number:03}" for number in np.random.default_rng(0).permutation(200)]
    X = [[weight_key] for weight_key in names]
    y = [["other"], ["city"]] * 100
    CRF(features=WORD_TEMPLATE, gazetteers={"cities": set(names[1::2])}).fit(X[:100], y[:100]).save(tmp_path)
    assert dscrf_jax.load(tmp_path).score(X[100:], y[100:]) == 1


def test_fit_rejects_too_many_labels():
    with pytest.raises(InputError, match="1,001 different labels"):
        CRF().fit([[["a"]] * 1001], [range(1001)])


def test_fit_rejects_too_long_a_sequence():
    with pytest.raises(InputError, match="sequence 0: the sequence has 1,048,577 tokens"):
        CRF().fit([[["a"]] * (2**20 + 1)], [["A"] * (2**20 + 1)])


@pytest.fixture
def many_label_corpus():
    return [[str(index)] * 2 for index in range(2000)], [[index % 1000] * 2 for index in range(2000)]


def test_fit_rejects_too_many_weights(many_label_corpus):
    with pytest.raises(InputError, match=r"weights.*the limit"):
        CRF(features=Template("U%x[0,0]\nB%x[0,0]")).fit(*many_label_corpus)


def test_fit_rejects_a_model_that_exceeds_the_memory(many_label_corpus, monkeypatch):
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 2 * 10**8)
    with pytest.raises(InputError, match=r"training needs about \d\.\d GB, .* 0\.2 GB"):
        CRF(features="text", all_possible_states=True).fit(*many_label_corpus)
