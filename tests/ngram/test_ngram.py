"""N-gram models against their formulas, against KenLM, and through ARPA files."""

import collections
import itertools
import math
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dscrf_jax import InputError, ngram
from dscrf_jax.ngram.stepping import step

PRUNED_ARPA = """a header that quotes \\data\\ and
\\1-grams:
\\data\\
ngram 1=4
ngram 2=1
ngram 3=1

\\1-grams:
-99 <s> -0.5
-0.5 </s>
-0.4 a -0.25
-1 <UNK>
\\2-grams:
-0.1 <s> a
\\3-grams:
-0.2 a a </s>
\\end\\
"""

ARPA_WITH_BOTH_UNKNOWN_SPELLINGS = """\\data\\
ngram 1=5
ngram 2=2

\\1-grams:
-99\t<s>\t-0.5
-0.5\t</s>
-0.4\ta
-1\t<UNK>\t-0.1
-2\t<unk>\t-0.2

\\2-grams:
-0.3\ta <UNK>
-0.7\ta <unk>

\\end\\
"""

SPECIAL_WORDS = [
    "<unk>",
    "<UNK>",
    "<Unk>",
    "\\end\\",
    "\\2-grams:",
    "-1.5",
    "\xe9",
    "e\u0301",
    "\ufeff",
    "\f",
    "\u2028",
]
WRITABLE_CHARACTERS = st.characters(codec="utf-8", exclude_characters=" \t\r\n\0<")
WORD_STRATEGY = st.sampled_from(SPECIAL_WORDS) | st.text(WRITABLE_CHARACTERS, min_size=1)
TEXT_STRATEGY = st.lists(st.lists(WORD_STRATEGY, max_size=5), min_size=1, max_size=6)


def generate_text(seed, sentence_count, vocabulary_size):
    """Returns sentences of up to six words with a Zipf distribution."""
    rng = np.random.default_rng(seed)
    return [[f"w{rank % vocabulary_size}" for rank in rng.zipf(1.4, rng.integers(7))] for _ in range(sentence_count)]


def sum_probabilities_by_history(model):
    nodes, word_ids = np.divmod(np.arange(len(model.keys) * len(model.words)), len(model.words))
    log_probs, _ = model.advance(nodes, word_ids)
    return np.bincount(nodes, np.exp(log_probs))


def count_bigrams(sentences):
    return collections.Counter(bigram for words in sentences for bigram in itertools.pairwise(["<s>", *words, "</s>"]))


def count_successors(bigram_counts, history_word):
    return collections.Counter(
        {word: count for (previous_word, word), count in bigram_counts.items() if previous_word == history_word}
    )


def get_probability(model, *words):
    return np.exp(model.conditional(model.ids(words)[None]))[0]


@pytest.fixture(
    scope="module",
    params=list(itertools.product(ngram.SMOOTHINGS, [1, 2, 3, 5], ["one_sentence", "closed", "open"])),
    ids=lambda parameters: "-".join(map(str, parameters)),
)
def model_and_text(request):
    """Returns a model, and new text that has unknown words unless the vocabulary is closed."""
    smoothing, order, corpus_kind = request.param
    if corpus_kind == "closed":
        return ngram.train(generate_text(order, 300, 2), order, smoothing, ["w0", "w1"]), generate_text(9, 30, 2)
    sentences = generate_text(order, 1, 6) if corpus_kind == "one_sentence" else generate_text(order, 300, 60)
    return ngram.train(sentences, order, smoothing), generate_text(9, 30, 70)


def test_probabilities_after_each_history_sum_to_one(model_and_text):
    model, _ = model_and_text
    np.testing.assert_allclose(sum_probabilities_by_history(model), 1, atol=1e-9)


def test_gzipped_arpa_round_trip_keeps_scores(model_and_text, tmp_path):
    model, sentences = model_and_text
    ngram.write_arpa(model, tmp_path / "lm.gz")
    np.testing.assert_allclose(ngram.read_arpa(tmp_path / "lm.gz").score(sentences), model.score(sentences), atol=1e-4)


def test_restored_inverts_stored(model_and_text):
    model, sentences = model_and_text
    np.testing.assert_array_equal(ngram.Model.restored(*model.stored()).score(sentences), model.score(sentences))


def test_automaton_matches_model_scores(model_and_text):
    model, sentences = model_and_text
    automaton = ngram.automaton(model)
    automaton_scores = np.zeros(len(sentences))
    for sentence_index, sentence in enumerate(sentences):
        lm_state = automaton.start_state
        for word_id in [*model.ids(sentence), automaton.end_word]:
            log_prob, lm_state = step(automaton, lm_state, word_id)
            automaton_scores[sentence_index] += log_prob
    np.testing.assert_allclose(automaton_scores, model.score(sentences), rtol=0, atol=1e-4)


def test_kenlm_matches_scores_of_written_arpa_file(model_and_text, tmp_path):
    model, sentences = model_and_text
    ngram.write_arpa(model, tmp_path / "lm")
    kenlm_model = pytest.importorskip("kenlm").Model(str(tmp_path / "lm"))
    expected_scores = [kenlm_model.score(" ".join(words)) * math.log(10) for words in sentences]
    np.testing.assert_allclose(model.score(sentences), expected_scores, atol=1e-4)


def test_kneser_ney_matches_the_formula_of_chen_and_goodman():
    sentences = generate_text(0, 400, 150)
    model = ngram.train(sentences, 2)

    def compute_probability(word, history_counts, level_counts, lower_order_probability):
        count_of_counts = collections.Counter(level_counts.values())
        singleton_ratio = count_of_counts[1] / (count_of_counts[1] + 2 * count_of_counts[2])
        discounts = [0]
        for count in (1, 2, 3):
            discounts.append(
                count - (count + 1) * singleton_ratio * count_of_counts[count + 1] / count_of_counts[count]
            )
        total_discount = sum(discounts[min(count, 3)] for count in history_counts.values())
        discounted_count = history_counts[word] - discounts[min(history_counts[word], 3)]
        return (discounted_count + total_discount * lower_order_probability) / history_counts.total()

    bigram_counts = count_bigrams(sentences)
    continuation_counts = collections.Counter(word for _, word in bigram_counts)
    successor_counts = count_successors(bigram_counts, "w1")
    uniform_probability = 1 / (len(model.words) - 1)
    for word in model.words[1:]:
        unigram_probability = compute_probability(word, continuation_counts, continuation_counts, uniform_probability)
        expected_probability = compute_probability(word, successor_counts, bigram_counts, unigram_probability)
        assert get_probability(model, "w1", word) == pytest.approx(expected_probability)


def test_good_turing_total_discount_equals_the_singleton_count():
    sentences = generate_text(0, 3000, 400)
    model = ngram.train(sentences, 2, "good-turing")
    bigram_counts = count_bigrams(sentences)
    count_of_counts = collections.Counter(bigram_counts.values())
    successor_counts = count_successors(bigram_counts, "w1")
    discounts_by_count = {
        count: count - successor_counts.total() * get_probability(model, "w1", word)
        for word, count in successor_counts.items()
    }
    total_discount = sum(count_of_counts[count] * discount for count, discount in discounts_by_count.items())
    assert total_discount == pytest.approx(count_of_counts[1])


@pytest.fixture(scope="module")
def component_models():
    reversed_sentences = [words[::-1] for words in generate_text(1, 99, 9)]
    return [ngram.train(generate_text(0, 40, 9), 3), ngram.train(reversed_sentences, 2)]


def test_interpolation_weights_match_a_grid_search(component_models):
    held_out_sentences = generate_text(2, 50, 9)
    probabilities = np.exp([model.token_scores(held_out_sentences) for model in component_models])
    expected_weight = max(
        np.linspace(0, 1, 1001), key=lambda weight: np.log([weight, 1 - weight] @ probabilities).sum()
    )
    assert ngram.interpolation_weights(component_models, held_out_sentences)[0] == pytest.approx(
        expected_weight, abs=2e-3
    )


def test_mix_is_exact_for_listed_ngrams(component_models):
    weights = np.array([0.4, 0.6])
    mixture = ngram.mix(component_models, weights)
    trigrams = mixture.grams(3)
    expected_probabilities = weights @ [
        np.exp(model.conditional(model.ids(mixture.words)[trigrams])) for model in component_models
    ]
    np.testing.assert_allclose(np.exp(mixture.conditional(trigrams)), expected_probabilities)


def test_mix_is_normalized_over_different_vocabularies(component_models):
    mixture = ngram.mix([ngram.mix(component_models, [0.4, 0.6]), ngram.train([["new", "w1"]])], [0.7, 0.3])
    np.testing.assert_allclose(sum_probabilities_by_history(mixture), 1)


@pytest.mark.parametrize("weights", [[1], [0.5, 0.6], [1.5, -0.5]])
def test_mix_rejects_invalid_weights(component_models, weights):
    with pytest.raises(InputError, match="weights must be 2 non-negative numbers"):
        ngram.mix(component_models, weights)


def test_closed_vocabulary_excludes_unknown_words_from_perplexity():
    model = ngram.train([["a"]], vocabulary=["a", "b"])
    assert model.ids(["b", "c"]).tolist() == [3, -1]
    assert model.perplexity([["c"]]) == pytest.approx(1 / get_probability(model, "</s>"))


def test_train_rejects_a_word_outside_a_closed_vocabulary():
    with pytest.raises(InputError, match="sentence 1: 'c' is not in"):
        ngram.train([["a"], ["c"]], vocabulary=["a"])


def test_train_rejects_a_string_as_a_sentence():
    with pytest.raises(InputError, match="sentence 0: expected a list of words, got a string"):
        ngram.train(["a b"])


def test_read_arpa_accepts_a_pruned_file_with_a_header_and_crlf(tmp_path):
    (tmp_path / "lm").write_text(PRUNED_ARPA, encoding="utf-8-sig", newline="\r\n")
    scores = ngram.read_arpa(tmp_path / "lm").score([["a", "a"], ["other"]]) / math.log(10)
    np.testing.assert_allclose(scores, [-0.1 - 0.25 - 0.4 - 0.2, -0.5 - 1 - 0.5])


@pytest.mark.parametrize(
    ("original_text", "replacement_text", "message"),
    [
        ("\\end\\", "", "truncated"),
        ("2=1", "2=2", "declares 2 2-grams, but the file has 1"),
        ("<s> a", "<s> b", "line 14: 'b' is not among"),
        ("-0.1", "nan", "line 14: a log probability"),
        ("-1 <UNK>", "-1 a", "line 12: this n-gram is listed twice"),
        ("a a </s>", "a", "line 16: expected"),
    ],
)
def test_read_arpa_reports_a_malformed_file(original_text, replacement_text, message, tmp_path):
    (tmp_path / "lm").write_text(PRUNED_ARPA.replace(original_text, replacement_text))
    with pytest.raises(InputError, match=message):
        ngram.read_arpa(tmp_path / "lm")


def test_read_arpa_reads_the_uniform_model_of_an4(data):
    assert ngram.read_arpa(data("an4/etc/an4.lm")).perplexity([["YES", "A"]]) == pytest.approx(106, abs=0.01)


def test_read_arpa_merges_both_unknown_spellings_as_kenlm_does(tmp_path):
    (tmp_path / "lm").write_text(ARPA_WITH_BOTH_UNKNOWN_SPELLINGS)
    scores = ngram.read_arpa(tmp_path / "lm").score([["x"], ["<UNK>"], ["a", "<unk>"]]) / math.log(10)
    np.testing.assert_allclose(scores, [-0.5 - 2 - 0.2 - 0.5] * 2 + [-0.5 - 0.4 - 0.3 - 0.2 - 0.5])


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(sentences=TEXT_STRATEGY, order=st.integers(1, 3), is_closed=st.booleans())
def test_arpa_round_trip_keeps_scores_for_any_vocabulary(sentences, order, is_closed, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "round_trip.arpa"
    model = ngram.train(sentences, order, vocabulary=["a", *itertools.chain(*sentences)] if is_closed else None)
    ngram.write_arpa(model, path)
    query_sentences = [*sentences, SPECIAL_WORDS]
    np.testing.assert_allclose(ngram.read_arpa(path).score(query_sentences), model.score(query_sentences), atol=1e-3)


@pytest.mark.parametrize("word", ["", "a b", "a\rb", "a\0", "\udc80"])
def test_write_arpa_rejects_an_unwritable_word(word, tmp_path):
    with pytest.raises(InputError, match="cannot write"):
        ngram.write_arpa(ngram.train([[word]]), tmp_path / "lm")


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(sentences=st.lists(st.lists(st.text("e\xe9\u1ec7\ud55c", min_size=1, max_size=2)), min_size=1), rng=st.randoms())
def test_scores_are_independent_of_unicode_normal_form(sentences, rng):
    def randomize_normal_forms():
        return [[unicodedata.normalize(rng.choice(["NFC", "NFD"]), word) for word in words] for words in sentences]

    models = [ngram.train(randomize_normal_forms(), 2), ngram.train(randomize_normal_forms(), 2)]
    expected_scores = ngram.train(sentences, 2).score(sentences)
    np.testing.assert_allclose(models[0].score(randomize_normal_forms()), expected_scores)
    np.testing.assert_allclose(ngram.mix(models, [0.5, 0.5]).score(randomize_normal_forms()), expected_scores)
