"""The `Aligner` estimator."""

import collections
from pathlib import Path

import numpy as np
import pytest

import dscrf_jax
from dscrf_jax import Aligner, InputError
from dscrf_jax.translation import Gold, alignment_error
from tests.translation.synthetic_corpus import generate_corpus

SCHEDULES = ["ibm1:5", "ibm1:3,ibm2:3", "ibm1:2,hmm:4", "ibm1:3,hmm:3,ibm3:2", "ibm1:3,hmm:3,ibm4:1,ibm5:1"]


@pytest.mark.parametrize("agreement", [True, False])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_aligner_recovers_gold_links_before_and_after_saving(schedule, agreement, tmp_path):
    source, target, gold_links = generate_corpus(300)
    aligner = Aligner(schedule, agreement)
    links = aligner.fit_predict(source, target)
    assert alignment_error(links, Gold(gold_links, gold_links))["aer"] < 5

    aligner.save(tmp_path / "model")
    loaded_aligner = dscrf_jax.load(tmp_path / "model")
    assert loaded_aligner.predict(source, target) == links
    # This text has other word IDs, and an unknown word that only its spelling can align.
    new_source = [*source[:-9:-1], "Zoé sees cow"]
    new_target = [*target[:-9:-1], "zoe luka mumuh"]
    assert loaded_aligner.predict(new_source, new_target) == [*links[:-9:-1], [(0, 0), (1, 1), (2, 2)]]


def test_agreement_counts_product_of_posteriors():
    source, target, _ = generate_corpus(40)
    posteriors = Aligner("ibm1:1", smoothing=0, identical=0).fit(source, target).posteriors(source, target)
    cat_link_count_by_word = collections.defaultdict(float)
    for source_words, target_words, (forward_posteriors, reverse_posteriors) in zip(
        source, target, posteriors, strict=True
    ):
        link_counts = (forward_posteriors * reverse_posteriors)[np.array(source_words) == "cat"].sum(0)
        for word, count in zip(target_words, link_counts, strict=True):
            cat_link_count_by_word[word] += count
    lexicon = Aligner("ibm1:2", smoothing=0, identical=0).fit(source, target).lexicon()
    probability = lexicon.forward[(lexicon.source == "cat") & (lexicon.target == "mirro")]
    assert probability == pytest.approx(
        cat_link_count_by_word["mirro"] / sum(cat_link_count_by_word.values()), rel=1e-4
    )


def test_forward_links_each_target_word_and_reverse_each_source_word():
    aligner = Aligner(agreement=False, empty=0.01).fit(["a", "b", "a b"] * 20, ["x y", "z", "x y z"] * 20)
    [forward_links] = aligner.set_params(decoding="forward").predict(["a b"], ["x y z"])
    [reverse_links] = aligner.set_params(decoding="reverse").predict(["a b"], ["x y z"])
    assert forward_links == [(0, 0), (0, 1), (1, 2)]
    assert [source_position for source_position, _ in reverse_links] == [0, 1]


@pytest.mark.filterwarnings("ignore::dscrf_jax.errors.DataWarning")
def test_format_1_aligner_predicts_same_links():
    aligner = dscrf_jax.load(Path(__file__).parent / "format_1/aligner")
    links = aligner.predict(["the big dog sees cat", ""], ["wuffa gorda luka mirro", "a"])
    assert links == [[(1, 1), (2, 0), (3, 2), (4, 3)], []]
    assert aligner.predict([], []) == []


@pytest.mark.parametrize(
    ("schedule", "model_tag", "parameter_keys"),
    [
        ("ibm1:1", "Ibm1", []),
        ("ibm2:1", "Ibm2", ["starts", "table", "smoothing"]),
        ("hmm:1", "Hmm", ["jumps", "empty"]),
        (
            "hmm:1,ibm3:1",
            "Fertility",
            ["number", "jumps", "empty", "log_fertilities", "distances", "given_classes", "classes"],
        ),
    ],
)
def test_saved_tags_and_keys_are_stable(schedule, model_tag, parameter_keys):
    source, target, _ = generate_corpus(300)
    description, arrays = Aligner(schedule).fit(source, target)._serialize_state()
    model_keys = {f"direction_{direction}-{key}" for direction in (0, 1) for key in parameter_keys}
    assert description["model"] == model_tag
    assert arrays.keys() == {"entries", "counts"} | model_keys


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schedule": "hmm:2,ibm1:2"}, "in the order"),
        ({"schedule": "ibm1:2,ibm4:1"}, "needs hmm"),
        ({"threshold": float("nan")}, "threshold must be"),
        ({"max_length": 5000}, "to 1,023"),
        ({"decoding": "best"}, "one of posterior"),
    ],
)
def test_fit_rejects_invalid_settings(settings, message):
    with pytest.raises(InputError, match=message):
        Aligner(**settings).fit(["a"], ["b"])


def test_fit_reports_index_of_nan_sentence():
    with pytest.raises(InputError, match="sentence 1: expected a string or a list of strings, got nan"):
        Aligner().fit(["a", float("nan")], ["b", "c"])
