"""The `Aligner` estimator."""

import dataclasses
import functools
import unicodedata
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Shaped

from dscrf_jax.errors import InputError
from dscrf_jax.estimators import Storable, check_not_forked
from dscrf_jax.features import known_as
from dscrf_jax.serialization import Arrays, Description, prefix_arrays, saved_as, select_arrays
from dscrf_jax.translation._checks import check_direction, warn_skipped_pairs
from dscrf_jax.translation._text import Sentences, encode_text, split_parallel_text
from dscrf_jax.translation.alignment._corpus import MAX_SENTENCE_LENGTH, BlockedCorpus, build_corpus
from dscrf_jax.translation.alignment._lexicon import (
    Lexicon,
    LexiconPrior,
    LexiconWeights,
    estimate_probabilities,
    estimate_weights,
)
from dscrf_jax.translation.alignment._links import SYMMETRIZATION_HEURISTICS, Gold, Links, alignment_error
from dscrf_jax.translation.alignment._models import AlignmentModel, Hmm, Ibm1, Ibm2
from dscrf_jax.translation.alignment._posteriors import PairPosteriors, compute_posteriors, decode_links
from dscrf_jax.translation.alignment._training import parse_schedule, train_models
from dscrf_jax.validation import check_choice, check_integer, check_number

DECODING_METHODS = ("posterior", *SYMMETRIZATION_HEURISTICS)

_UnicodeForm = Literal["NFC", "NFD"] | None


class WordPairs(NamedTuple):
    """The columns of a word translation lexicon. The NULL word is the empty string.

    Attributes:
        source: The source word of each pair.
        target: The target word of each pair.
        forward: `p(target | source)`.
        reverse: `p(source | target)`.
    """

    source: Shaped[np.ndarray, " pairs"]
    target: Shaped[np.ndarray, " pairs"]
    forward: Float[np.ndarray, " pairs"]
    reverse: Float[np.ndarray, " pairs"]


@saved_as("Aligner")
@dataclasses.dataclass(eq=False)
class Aligner(Storable):
    """An unsupervised word aligner: IBM Models 1 to 5 and the HMM, trained by EM in both directions.

    The forward model generates the target from the source, and the reverse model does the opposite.

    A sentence is a list of words or a space-separated string. A link is a tuple of a source position and a target
    position, counted from 0. A pair with an empty side, or with over `max_length` words on a side, gets no links and
    causes a `DataWarning`. Canonically equivalent Unicode spellings are the same word.

    References:

    - Brown, Della Pietra, Della Pietra and Mercer (1993), "The Mathematics of Statistical Machine Translation:
      Parameter Estimation".
    - Vogel, Ney and Tillmann (1996), "HMM-Based Word Alignment in Statistical Translation".
    - Liang, Taskar and Klein (2006), "Alignment by Agreement".

    Args:
        schedule: Comma-separated stages of the form `model:iterations`, in the order `ibm1`, `ibm2`, `hmm`, `ibm3`,
            `ibm4`, `ibm5`. Any may be omitted, but the last three require `hmm` and the `translation` extra.
        agreement: Whether to train both directions on the product of their link posteriors.
        decoding: How the two directions are combined. `posterior` links two words if the geometric mean of their two
            posteriors exceeds `threshold`. Any heuristic of `symmetrise` instead combines the most probable link of
            each word.
        threshold: The threshold of `posterior` decoding, from 0.01 to 1. A higher value gives fewer links.
        lowercase: Whether to convert words to lower case.
        prefix: Words are truncated to this many characters. 0 disables truncation.
        empty: The HMM's fixed probability of the NULL (empty) word, from 0.001 to 0.9.
        smoothing: The pseudo-count of every word pair.
        identical: An additional pseudo-count for two words whose spellings are equal after removing accents.
        max_length: The maximum number of words on each side of a pair, up to 1,023.
    """

    schedule: str = "ibm1:2,hmm:4"
    agreement: bool = True
    decoding: str = "posterior"
    threshold: float = 0.3
    lowercase: bool = True
    prefix: int = 6
    empty: float = 0.3
    smoothing: float = 3e-4
    identical: float = 1.0
    max_length: int = 255

    usage: ClassVar[str] = "aligns words: use it with dscrf align"

    def fit(self, source: Sentences, target: Sentences) -> Self:
        """Trains both directions.

        Args:
            source: The source sentences.
            target: Their translations.

        Returns:
            This aligner.

        Raises:
            InputError: A setting is invalid, the sentence counts differ, no pair is usable, or the estimated memory
                exceeds the limit.
        """
        self._train_models(self._build_corpus(source, target, is_training=True))
        return self

    def fit_predict(self, source: Sentences, target: Sentences) -> list[Links]:
        """Trains on a text and aligns it. This is faster than `fit` followed by `predict`, with the same result.

        Args:
            source: The source sentences.
            target: Their translations.

        Returns:
            The sorted links of each sentence pair.

        Raises:
            InputError: As for `fit`.
        """
        corpus = self._build_corpus(source, target, is_training=True)
        self._train_models(corpus)
        return self._decode_links(corpus)

    def predict(self, source: Sentences, target: Sentences) -> list[Links]:
        """Aligns sentence pairs. The links of a pair do not depend on the other pairs.

        Args:
            source: The source sentences.
            target: Their translations.

        Returns:
            The sorted links of each sentence pair.

        Raises:
            InputError: The sentence counts differ, or the languages are swapped relative to training.
            NotFittedError: The aligner is not fitted.
        """
        self._check_fitted()
        return self._decode_links(self._build_corpus(source, target))

    def posteriors(self, source: Sentences, target: Sentences) -> list[PairPosteriors]:
        """Computes the posterior probability of every link.

        Args:
            source: The source sentences.
            target: Their translations.

        Returns:
            For each pair, an array of shape `(2, source_length, target_length)`, with the posteriors of the forward
            model and then those of the reverse model. The array of a skipped pair is zero.

        Raises:
            InputError: As for `predict`.
            NotFittedError: The aligner is not fitted.
        """
        self._check_fitted()
        corpus = self._build_corpus(source, target)
        lexicon_weights, models = self._get_parameters(corpus)
        return compute_posteriors(corpus, lexicon_weights, models)

    def score(self, source: Sentences, target: Sentences, gold: Gold) -> float:
        """Scores the predicted links against reference links.

        Args:
            source: The source sentences.
            target: Their translations.
            gold: The reference links of all pairs, or of the first pairs.

        Returns:
            100 minus the alignment error rate in percent, so that higher is better.

        Raises:
            InputError: As for `predict`, or `gold` has more pairs than the text.
            NotFittedError: The aligner is not fitted.
        """
        return 100 - alignment_error(self.predict(source, target), gold)["aer"]

    def lexicon(self) -> WordPairs:
        """Lists the learned word translation probabilities.

        Returns:
            The word pairs with a non-negligible count, lower-cased and truncated according to the settings.

        Raises:
            NotFittedError: The aligner is not fitted.
        """
        self._check_fitted()
        source_vocabulary, target_vocabulary = self.lexicon_.vocabularies
        source_ids, target_ids = self.lexicon_.entries
        forward_probs, reverse_probs = estimate_probabilities(self.lexicon_, self._prior)
        return WordPairs(
            source=np.array(source_vocabulary, object)[source_ids],
            target=np.array(target_vocabulary, object)[target_ids],
            forward=forward_probs,
            reverse=reverse_probs,
        )

    def check_settings(self) -> None:
        """Validates the settings as `fit` does, so that a caller can fail before reading a large text.

        Raises:
            InputError: A setting is invalid.
        """
        parse_schedule(self.schedule)
        check_choice("decoding", self.decoding, DECODING_METHODS)
        check_number("threshold", self.threshold, 0.01, 1.0)
        check_number("empty", self.empty, 0.001, 0.9)
        check_number("smoothing", self.smoothing, 0.0, 1e3)
        check_number("identical", self.identical, 0.0, 1e3)
        check_integer("prefix", self.prefix, 0, 1000)
        check_integer("max_length", self.max_length, 1, MAX_SENTENCE_LENGTH)

    @property
    def _prior(self) -> LexiconPrior:
        return LexiconPrior(self.smoothing, self.identical)

    def _normalize_word(self, unicode_form: _UnicodeForm, word: str) -> str:
        """Converts a word to the form that the lexicon stores."""
        if self.lowercase:
            word = word.lower()
        if unicode_form is not None:
            word = unicodedata.normalize(unicode_form, word)
        return word[: self.prefix] if self.prefix else word

    def _build_corpus(self, source: Sentences, target: Sentences, is_training: bool = False) -> BlockedCorpus:
        """Validates, normalises and lays out a parallel text."""
        check_not_forked()
        self.check_settings()
        source, target = split_parallel_text(source, target)
        unicode_forms: list[_UnicodeForm] = ["NFC", "NFC"]
        if not is_training:
            unicode_forms = list(map(_detect_unicode_form, self.lexicon_.vocabularies))
        normalizers = [functools.partial(self._normalize_word, unicode_form) for unicode_form in unicode_forms]
        source_text = encode_text(source, normalizers[0])
        target_text = encode_text(target, normalizers[1])
        if not is_training:
            check_direction(source, target, list(map(set, self.lexicon_.vocabularies)), normalizers)
        warn_skipped_pairs(source, target, self.max_length, "have no links")
        return build_corpus(source_text, target_text, self.max_length)

    def _train_models(self, corpus: BlockedCorpus) -> None:
        if not corpus.blocks:
            raise InputError(
                f"there is nothing to train on: no pair has from 1 to {self.max_length} words on each side"
            )
        lexicon, models = train_models(corpus, parse_schedule(self.schedule), self._prior, self.empty, self.agreement)
        # Most counts are far below the smoothing pseudo-count, and have no effect on the probabilities.
        self.lexicon_ = lexicon.prune_entries(min_count=self.smoothing / 10)
        self.models_ = models

    def _get_parameters(self, corpus: BlockedCorpus) -> tuple[LexiconWeights, Sequence[AlignmentModel]]:
        """Returns the fitted parameters, indexed by the entries and the word IDs of `corpus`."""
        source_id_map, target_id_map = map(known_as, corpus.vocabularies, self.lexicon_.vocabularies)
        forward_model, reverse_model = self.models_
        models = [
            forward_model.reindex_words(source_id_map, target_id_map),
            reverse_model.reindex_words(target_id_map, source_id_map),
        ]
        return estimate_weights(self.lexicon_, corpus, self._prior), models

    def _decode_links(self, corpus: BlockedCorpus) -> list[Links]:
        lexicon_weights, models = self._get_parameters(corpus)
        return decode_links(corpus, lexicon_weights, models, self.decoding, self.threshold)

    def _serialize_state(self) -> tuple[Description, Arrays]:
        model_tag, forward_arrays = self.models_[0].serialize()
        _, reverse_arrays = self.models_[1].serialize()
        description = {"words": self.lexicon_.vocabularies, "model": model_tag}
        arrays = {
            "entries": np.stack(self.lexicon_.entries),
            "counts": self.lexicon_.counts,
            **prefix_arrays("direction_0", forward_arrays),
            **prefix_arrays("direction_1", reverse_arrays),
        }
        return description, arrays

    def _deserialize_state(self, description: Description, arrays: Arrays) -> Self:
        source_vocabulary, target_vocabulary = description["words"]
        source_ids, target_ids = np.asarray(arrays["entries"])
        self.lexicon_ = Lexicon(
            vocabularies=(source_vocabulary, target_vocabulary),
            entries=(source_ids, target_ids),
            counts=np.asarray(arrays["counts"]),
        )
        self.models_ = [
            _deserialize_model(description["model"], select_arrays("direction_0", arrays)),
            _deserialize_model(description["model"], select_arrays("direction_1", arrays)),
        ]
        return self


def _deserialize_model(model_tag: str, arrays: Arrays) -> AlignmentModel:
    """Inverts `AlignmentModel.serialize`. `load` reports the `KeyError` of an unknown tag as a newer format."""
    if model_tag == "Ibm1":
        return Ibm1()
    if model_tag == "Ibm2":
        return Ibm2.deserialize(arrays)
    if model_tag == "Hmm":
        return Hmm.deserialize(arrays)
    if model_tag == "Fertility":
        from dscrf_jax.translation.alignment._fertility import FertilityModel  # Only this one requires numba.

        return FertilityModel.deserialize(arrays)
    raise KeyError(model_tag)


def _detect_unicode_form(vocabulary: list[str]) -> _UnicodeForm:
    """Returns the form of a saved vocabulary, or None if it is mixed. Only a format 1 model can differ from NFC."""
    joined_words = " ".join(vocabulary)
    if unicodedata.is_normalized("NFC", joined_words):
        return "NFC"
    if unicodedata.is_normalized("NFD", joined_words):
        return "NFD"
    return None
