"""A bigram HMM against CRFs for parts of speech on ParTUT, each with Viterbi and with posterior decoding."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Literal

from dscrf_jax import CRF, from_hmm, generative, metrics, plots, to_hmm
from dscrf_jax.estimators import Tagger
from dscrf_jax.io import datasets
from dscrf_jax.io.datasets import Split
from experiments import _common

type _Decoding = Literal["viterbi", "posterior"]


@dataclasses.dataclass
class HmmTagger:
    """An HMM with its tag and word vocabularies. None in `words` stands for every unknown word."""

    hmm: generative.HMM
    tags: list[str]
    words: list[str | None]

    def predict(self, X: list[list[str]], decode: _Decoding = "viterbi") -> list[list[str]]:
        paths = self.hmm.decode(encode_symbols(X, self.words), decode)
        return [[self.tags[state] for state in path] for path in paths]


def encode_symbols(sequences: list[list[str]], vocabulary: Sequence[str | None]) -> list[list[int]]:
    index_of_symbol = {symbol: index for index, symbol in enumerate(vocabulary)}
    return [
        [index_of_symbol[symbol if symbol in index_of_symbol else None] for symbol in sequence]
        for sequence in sequences
    ]


def estimate_hmm(train_split: Split, smoothing: float) -> HmmTagger:
    """Estimates an HMM by counting. A word that occurs once is counted a second time, as the unknown word."""
    word_counts = collections.Counter(metrics.flatten(train_split.X))
    tags = sorted(set(metrics.flatten(train_split.y)))
    words = [*word_counts, None]
    masked_sentences = [[word if word_counts[word] > 1 else "" for word in sentence] for sentence in train_split.X]
    observations = encode_symbols(train_split.X + masked_sentences, words)
    tag_ids = encode_symbols(train_split.y * 2, tags)
    return HmmTagger(generative.count_hmm(observations, tag_ids, smoothing=smoothing, symbols=len(words)), tags, words)


def select_best[T: HmmTagger | Tagger](candidates: Iterable[T], dev_split: Split) -> T:
    return max(candidates, key=lambda tagger: metrics.accuracy(dev_split.y, tagger.predict(dev_split.X)))


def extract_words(split: Split) -> Split:
    return Split([[word for [word] in sentence] for sentence in split.X], split.y)


def main() -> None:
    seed = _common.get_seed()
    splits = datasets.load("ud_english_partut")
    train_split, dev_split, test_split = (
        extract_words(splits[system_name]) for system_name in ("train", "dev", "test")
    )
    count_based_tagger = select_best(
        (estimate_hmm(train_split, smoothing) for smoothing in (1e-4, 1e-3, 1e-2, 1e-1)), dev_split
    )
    mmi_crf = select_best(
        (
            from_hmm(
                count_based_tagger.hmm, count_based_tagger.tags, count_based_tagger.words, c2=c2, random_state=seed
            ).fit(train_split.X, train_split.y)
            for c2 in (0.003, 0.03, 0.3)
        ),
        dev_split,
    )
    mmi_hmm, mmi_words = to_hmm(mmi_crf)
    assert mmi_words is not None
    text_crf = select_best(
        (CRF(features="text", c2=c2, random_state=seed).fit(train_split.X, train_split.y) for c2 in (0.03, 0.3)),
        dev_split,
    )
    taggers_by_name: dict[str, HmmTagger | Tagger] = {
        "HMM, by counting": count_based_tagger,
        "the same, converted to a CRF": from_hmm(
            count_based_tagger.hmm, count_based_tagger.tags, count_based_tagger.words
        ),
        "that CRF, trained by MMI": mmi_crf,
        "the same, converted back to an HMM": HmmTagger(mmi_hmm, mmi_crf.states_, mmi_words),
        "CRF with the default text features": text_crf,
    }
    _common.print_header("model", "token error, Viterbi", "posterior", "sentence error, Viterbi", "posterior")
    for system_name, tagger in taggers_by_name.items():
        predictions = [tagger.predict(test_split.X, decode="viterbi"), tagger.predict(test_split.X, decode="posterior")]
        token_error_rates = [100 - 100 * metrics.accuracy(test_split.y, tags) for tags in predictions]
        sentence_error_rates = [100 - 100 * metrics.sequence_accuracy_score(test_split.y, tags) for tags in predictions]
        _common.print_row(system_name, *token_error_rates, *sentence_error_rates)
        _common.save_plot(system_name, plots.confusion, test_split.y, predictions[0])


if __name__ == "__main__":
    _common.run_main(main)
