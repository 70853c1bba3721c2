"""The `Translator` estimator."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np

from dscrf_jax import ngram
from dscrf_jax.errors import InputError, import_optional, locate_errors
from dscrf_jax.estimators import Storable, check_not_forked
from dscrf_jax.serialization import Arrays, Description, saved_as
from dscrf_jax.translation._checks import check_direction, check_language_model, warn_skipped_pairs
from dscrf_jax.translation._features import (
    DECODER_FEATURES,
    DEFAULT_WEIGHTS,
    FEATURES,
    REORDERING_CONSTRAINTS,
    RESCORING_FEATURES,
    NBestList,
    compute_rescoring_features,
)
from dscrf_jax.translation._metrics import compute_bleu_statistics, translation_scores
from dscrf_jax.translation._raw_text import DEFAULT_LANGUAGE, RawTextCodec, is_raw_parallel_text
from dscrf_jax.translation._system import TranslationSystem
from dscrf_jax.translation._text import (
    Sentence,
    SentenceList,
    Sentences,
    map_sentences,
    normalize_sentences,
    split,
    split_parallel_text,
    to_sentence_list,
)
from dscrf_jax.translation._tuning import FeatureWeights, ScoredNBestList, tune_decoder_weights, tune_rescoring_weights
from dscrf_jax.translation.alignment import DECODING_METHODS, Aligner, Links
from dscrf_jax.translation.phrases import MAX_PHRASE_LENGTH, PhraseTable, phrase_table
from dscrf_jax.validation import check_choice, check_integer

_MAX_SENTENCE_WORDS = 1000
_MAX_SENTENCE_CHARACTERS = 100_000
_MAX_NBEST_SIZE = 10_000
_TUNING_NBEST_SIZE = 100


class Translation(NamedTuple):
    """One entry of an N-best list.

    Attributes:
        text: The target words, separated by spaces, or detokenised.
        score: The weighted sum of the features.
        features: The value of each feature. The rescoring features are present only if the list was rescored.
    """

    text: str
    score: float
    features: dict[str, float]


@saved_as("Translator")
@dataclasses.dataclass(eq=False)
class Translator(Storable):
    """A phrase-based statistical translator: a log-linear model over phrase pairs, decoded by beam search.

    It requires the `translation` extra.

    A sentence is a list of words or a string. The training text is raw or tokenised; see `fit`. Every other method
    tokenises a string as the training text was tokenised.

    The search settings (`reordering`, `limit`, `beam`, `options` and `rescore`) may be changed after `fit`, with
    `set_params`.

    References:

    - Koehn, Och and Marcu (2003), "Statistical Phrase-Based Translation".
    - Och and Ney (2002), "Discriminative Training and Maximum Entropy Models for Statistical Machine Translation".

    Args:
        symmetrisation: How the two word alignment directions are combined. It is the `decoding` of `Aligner`.
        longest: The maximum number of words in a phrase, from 1 to 20.
        order: The order of the n-gram language model over words.
        classes: The number of word classes.
        class_order: The order of the n-gram language model over word classes.
        features: The names of the features that get a non-zero weight. None selects all of `translation.FEATURES`.
        rounds: The number of times that tuning decodes the development text.
        reordering: The reordering constraint. `monotone` keeps the source order. `distance` allows no jump of more than
            `limit` words. `itg` also requires an order that swapping adjacent blocks can produce. With `ibm`, a phrase
            starts at one of the first `limit` untranslated words.
        limit: The distortion limit of the reordering constraint, from 1 to 60.
        beam: The number of hypotheses kept for each number of translated source words.
        options: The number of translations tried for each source phrase.
        rescore: The size of the N-best list that is rescored with sentence-level features. 0 disables rescoring.

    Attributes:
        weights_: The weight of each decoder feature, by name.
        rescoring_weights_: The weight of each of `translation.FEATURES` in N-best rescoring, by name.
        history_: The development BLEU of each tuning round, before rescoring. It is empty without tuning.
        codecs_: The tokenizer and truecaser of each language, or None if the training text was tokenised.
    """

    symmetrisation: str = "posterior"
    longest: int = 7
    order: int = 5
    classes: int = 100
    class_order: int = 6
    features: tuple[str, ...] | None = None
    rounds: int = 6
    reordering: str = "distance"
    limit: int = 10
    beam: int = 100
    options: int = 20
    rescore: int = 0

    usage: ClassVar[str] = "translates text: use it with dscrf translate run"

    def fit(
        self,
        source: Sentences,
        target: Sentences,
        dev: tuple[Sentences, Sentences] | None = None,
        *,
        links: Sequence[Links] | None = None,
        table: PhraseTable | None = None,
        language_model: ngram.Model | None = None,
        raw: bool | None = None,
        languages: tuple[str, str] = (DEFAULT_LANGUAGE, DEFAULT_LANGUAGE),
    ) -> Self:
        """Aligns the text, extracts phrase pairs, trains the language models, and optionally tunes the weights.

        Args:
            source: The source sentences.
            target: Their translations.
            dev: The source sentences and the references for `tune`. With None, the weights keep their defaults.
            links: The word links of each pair, to use in place of training an `Aligner`.
            table: A phrase table, to use in place of alignment and phrase extraction.
            language_model: A language model over target words, to use in place of training one.
            raw: Whether to tokenise and truecase the text, by the rules of Moses. If false, it is split at spaces. None
                means true if the sentences of both sides end in attached punctuation, and `links`, `table` and
                `language_model` are None.
            languages: The ISO 639 codes of the source and the target, which select the rules for raw text.

        Returns:
            This translator.

        Raises:
            InputError: A setting is invalid, the sentence counts differ, no phrase pair can be extracted, or `links`,
                `table` or `language_model` does not match the text.
        """
        self.check_settings()
        source, target = map(normalize_sentences, split_parallel_text(source, target))
        if dev:
            _check_dev_text(*dev)
        if raw is None:
            has_components = any(component is not None for component in (links, table, language_model))
            raw = not has_components and is_raw_parallel_text(source, target)
        codecs = None
        if raw:
            if links is not None:
                raise InputError("links refer to the words of a tokenised text, so they cannot be combined with raw")
            source_codec, target_codec = map(RawTextCodec, languages)
            source_codec, source = source_codec.fit_encode(source)
            target_codec, target = target_codec.fit_encode(target)
            codecs = (source_codec, target_codec)
        if language_model is None:
            language_model = _train_language_model(target, self.order)
        else:
            check_language_model(language_model, target)
        if table is None:
            table = self._build_table(source, target, links)
        else:
            check_direction(source, target, (table.source_index, table.target_index), model_name="the phrase table")
        self.system_ = TranslationSystem.train(source, target, table, language_model, self.classes, self.class_order)
        self.codecs_ = codecs
        self.weights_ = self._get_default_weights(DECODER_FEATURES)
        self.rescoring_weights_ = self._get_default_weights(FEATURES)
        self.history_: list[float] = []
        if dev:
            self.tune(*dev)
        return self

    def tune(self, source: Sentences, target: Sentences) -> Self:
        """Tunes the feature weights for BLEU on a development text, starting from the default weights.

        Each round decodes the text into 100-best lists, and the next round's weights maximise the expected BLEU of all
        lists so far. The weights of the round with the highest BLEU are kept. This sets `weights_`,
        `rescoring_weights_` and `history_`.

        Args:
            source: The source sentences, raw or tokenised.
            target: One reference per sentence. A pair with an empty side is skipped, with a `DataWarning`.

        Returns:
            This translator.

        Raises:
            InputError: There is no usable pair, the sentence counts differ, the languages are swapped, or a sentence
                exceeds the length limit.
            NotFittedError: The translator is not fitted.
        """
        self._prepare_decoder()
        _check_dev_text(source, target)
        source, target = self._preprocess_pairs(source, target)
        warn_skipped_pairs(source, target, _MAX_SENTENCE_WORDS, "are left out of tuning")
        dev_pairs = list(filter(_has_words_on_both_sides, zip(source, target, strict=True)))

        def decode_dev_sentence(sentence_index: int, weights: FeatureWeights) -> ScoredNBestList:
            sentence, reference = dev_pairs[sentence_index]
            nbest = self._decode_sentence(sentence, weights, _TUNING_NBEST_SIZE)
            reference_ids = self.system_.encode_target(reference, nbest.copied_words)
            return ScoredNBestList(nbest, compute_bleu_statistics(nbest.target_ids, reference_ids))

        best_round, bleu_history = tune_decoder_weights(
            decode_dev_sentence,
            sentence_count=len(dev_pairs),
            initial_weights=np.array(list(self._get_default_weights(DECODER_FEATURES).values())),
            is_trainable=np.array(list(map(self._is_feature_enabled, DECODER_FEATURES))),
            round_count=self.rounds,
        )
        is_rescoring_trainable = np.array(list(map(self._is_feature_enabled, RESCORING_FEATURES)))
        rescoring_weights = tune_rescoring_weights(best_round, is_rescoring_trainable, self.system_.ibm1_lexicon)
        self.weights_ = dict(zip(DECODER_FEATURES, best_round.weights.tolist(), strict=True))
        self.rescoring_weights_ = dict(zip(FEATURES, rescoring_weights.tolist(), strict=True))
        self.history_ = bleu_history
        return self

    def predict(self, sentences: Sentences, detokenize: bool | None = None) -> list[str]:
        """Translates sentences. Unknown words are copied.

        Args:
            sentences: The source sentences, raw or tokenised.
            detokenize: Whether to attach punctuation, remove escapes and capitalise each sentence. None means true if
                the training text was raw.

        Returns:
            The best translation of each sentence.

        Raises:
            InputError: A sentence has over 1,000 words or 100,000 characters.
            NotFittedError: The translator is not fitted.
        """
        return [translations[0].text for translations in self.nbest(sentences, 1, detokenize)]

    def nbest(self, sentences: Sentences, n: int, detokenize: bool | None = None) -> list[list[Translation]]:
        """Computes an N-best list for each sentence.

        Args:
            sentences: The source sentences, raw or tokenised.
            n: The maximum length of a list, from 1 to 10,000.
            detokenize: As for `predict`.

        Returns:
            From 1 to `n` distinct translations of each sentence, best first.

        Raises:
            InputError: `n` is out of range, or a sentence exceeds the length limit.
            NotFittedError: The translator is not fitted.
        """
        self._prepare_decoder()
        check_integer("n", n, 1, _MAX_NBEST_SIZE)
        decoder_weights = np.array([self.weights_[feature_name] for feature_name in DECODER_FEATURES], float)
        is_rescoring = self.rescore > 0 and any(
            self.rescoring_weights_[feature_name] for feature_name in RESCORING_FEATURES
        )
        if is_rescoring:
            feature_names: Sequence[str] = FEATURES
            ranking_weights = np.array([self.rescoring_weights_[feature_name] for feature_name in FEATURES])
            max_hypotheses = max(n, self.rescore)
        else:
            feature_names = DECODER_FEATURES
            ranking_weights = decoder_weights
            max_hypotheses = n

        if detokenize is None:
            detokenize = self.codecs_ is not None
        target_codec = self.codecs_[1] if self.codecs_ else RawTextCodec()
        format_text: Callable[[str], str] = target_codec.decode if detokenize else str

        def translate_sentence(sentence: Sentence) -> list[Translation]:
            nbest = self._decode_sentence(sentence, decoder_weights, max_hypotheses)
            features = nbest.features
            if is_rescoring:
                rescoring_features = compute_rescoring_features(nbest, decoder_weights, self.system_.ibm1_lexicon)
                features = np.hstack([features, rescoring_features])
            ranking_scores = features @ ranking_weights
            spellings_by_copied_id = self.system_.get_copy_spellings(sentence)
            return [
                Translation(
                    text=format_text(self.system_.format_target(nbest.target_ids[row], spellings_by_copied_id)),
                    score=float(ranking_scores[row]),
                    features=dict(zip(feature_names, features[row].tolist(), strict=True)),
                )
                for row in np.argsort(-ranking_scores, kind="stable")[:n]
            ]

        return map_sentences(translate_sentence, self.tokenize(sentences), "translating")

    def score(self, source: Sentences, target: Sentences) -> float:
        """Computes the BLEU score of `evaluate`.

        Args:
            source: The sentences to translate.
            target: One reference per sentence.

        Returns:
            Corpus-level BLEU, in percent.

        Raises:
            InputError: As for `evaluate`.
            NotFittedError: The translator is not fitted.
        """
        return self.evaluate(source, target)["bleu"]

    def evaluate(self, source: Sentences, target: Sentences) -> dict[str, float]:
        """Translates sentences and scores the translations with sacreBLEU.

        Args:
            source: The sentences to translate.
            target: One reference per sentence. References get the tokenisation and the escapes of the training text,
                and are lower-cased if that is entirely in lower case.

        Returns:
            `bleu` and `ter`, in percent.

        Raises:
            InputError: The sentence counts differ, the languages are swapped, or a sentence exceeds the length limit.
            NotFittedError: The translator is not fitted.
        """
        self._prepare_decoder()
        source, target = self._preprocess_pairs(source, target)
        respell_word = self.system_.target_preprocessor.respell_word
        translations = [list(map(respell_word, split(text))) for text in self.predict(source, detokenize=False)]
        return translation_scores(translations, target)

    def tokenize(self, sentences: Sentences) -> list[list[str]]:
        """Tokenises source sentences as the training text was tokenised.

        Args:
            sentences: Raw or tokenised strings. A list of words is unchanged, unless the training text was raw.

        Returns:
            The tokens that `predict` translates. They are truecased and escaped if the training text was raw.

        Raises:
            InputError: A sentence exceeds the length limit.
            NotFittedError: The translator is not fitted.
        """
        self._check_fitted()
        if self.codecs_:
            return _encode_sentences(sentences, self.codecs_[0])
        return _tokenize_sentences(sentences, self.system_.source_preprocessor.tokenize)

    @property
    def table_(self) -> PhraseTable:
        """The fitted phrase table, pruned to the 100 best translations of each source phrase."""
        return self.system_.table

    @property
    def language_model_(self) -> ngram.Model:
        """The fitted language model over target words."""
        return self.system_.word_lm

    def check_settings(self) -> None:
        """Validates the settings as `fit` does, so that a caller can fail before reading a large text.

        Raises:
            InputError: A setting is invalid.
            DscrfError: The `translation` extra is not installed.
        """
        import_optional("numba", "translation")
        check_choice("symmetrisation", self.symmetrisation, DECODING_METHODS)
        check_choice("reordering", self.reordering, REORDERING_CONSTRAINTS)
        for feature_name in self.features or ():
            check_choice("each name in features", feature_name, FEATURES)
        check_integer("longest", self.longest, 1, MAX_PHRASE_LENGTH)
        check_integer("order", self.order, 1, 20)
        check_integer("class_order", self.class_order, 1, 20)
        check_integer("classes", self.classes, 1, 1000)
        check_integer("rounds", self.rounds, 1, 100)
        check_integer("limit", self.limit, 1, 60)
        check_integer("beam", self.beam, 1, 100_000)
        check_integer("options", self.options, 1, 1000)
        check_integer("rescore", self.rescore, 0, _MAX_NBEST_SIZE)

    def _build_table(self, source: SentenceList, target: SentenceList, links: Sequence[Links] | None) -> PhraseTable:
        """Extracts the phrase pairs. Without `links`, it first trains an aligner."""
        if links is None:
            links = Aligner(decoding=self.symmetrisation).fit_predict(source, target)
        else:
            warn_skipped_pairs(source, target, sys.maxsize, "give no phrases")
        return phrase_table(source, target, links, self.longest)

    def _prepare_decoder(self) -> None:
        """Checks that decoding is possible, and builds the cached structures once instead of in each thread."""
        self._check_fitted()
        check_not_forked()
        self.check_settings()
        _ = self.system_.lm_automata
        _ = self.system_.target_preprocessor

    def _preprocess_pairs(self, source: Sentences, target: Sentences) -> tuple[SentenceList, SentenceList]:
        """Tokenises both sides, and converts the references to the spelling of the target vocabulary."""
        preprocessor = self.system_.target_preprocessor
        if self.codecs_:
            target = _encode_sentences(target, self.codecs_[1])
        source, target = split_parallel_text(self.tokenize(source), _tokenize_sentences(target, preprocessor.tokenize))
        check_direction(source, target, (self.table_.source_index, self.table_.target_index))
        return source, target.replace_sentences(list(map(preprocessor.respell_word, words)) for words in target)

    def _is_feature_enabled(self, feature_name: str) -> bool:
        return self.features is None or feature_name in self.features

    def _get_default_weights(self, feature_names: Sequence[str]) -> dict[str, float]:
        """Returns the untuned weights, with 0 for each disabled feature."""
        return {name: DEFAULT_WEIGHTS[name] if self._is_feature_enabled(name) else 0.0 for name in feature_names}

    def _decode_sentence(self, sentence: Sentence, weights: FeatureWeights, max_hypotheses: int) -> NBestList:
        from dscrf_jax.translation import search  # Deferred, so that `Aligner` imports without numba.

        settings = search.SearchSettings(self.reordering, self.limit, self.beam, self.options)
        return search.decode_sentence(self.system_, weights, settings, sentence, max_hypotheses)

    def _serialize_state(self) -> tuple[Description, Arrays]:
        system_description, arrays = self.system_.serialize()
        description = {
            **system_description,
            "weights": self.weights_,
            "rescoring_weights": self.rescoring_weights_,
            "history": self.history_,
        }
        if self.codecs_:
            description["raw_text"] = [codec.to_description() for codec in self.codecs_]
        return description, arrays

    def _deserialize_state(self, description: Description, arrays: Arrays) -> Self:
        self.system_ = TranslationSystem.deserialize(description, arrays)
        self.codecs_ = None
        if "raw_text" in description:
            source_codec, target_codec = map(RawTextCodec.from_description, description["raw_text"])
            self.codecs_ = (source_codec, target_codec)
        self.weights_ = description["weights"]
        self.rescoring_weights_ = description["rescoring_weights"]
        self.history_ = description["history"]
        return self


def _train_language_model(target: SentenceList, ngram_order: int) -> ngram.Model:
    """Calls `ngram.train`, and adds the file and the line of a rejected sentence to the error."""
    try:
        return ngram.train(target, ngram_order)
    except InputError as error:
        if error.sequence_index is not None:
            error.add_location(**target.get_location(error.sequence_index))
        raise


def _encode_sentences(sentences: Sentences, codec: RawTextCodec) -> SentenceList:
    """Tokenises raw sentences. As in training, that includes lists of words, which `read_parallel` returns."""
    return _tokenize_sentences(sentences, codec.encode, codec.encode_words)


def _tokenize_sentences(
    sentences: Sentences,
    tokenize_line: Callable[[str], list[str]],
    tokenize_words: Callable[[Sentence], Sentence] | None = None,
) -> SentenceList:
    """Converts each sentence to a list of words, and checks the length limits."""
    sentences = to_sentence_list(sentences)
    tokenized_sentences = sentences.replace_sentences([])
    for index, sentence in enumerate(sentences):
        with locate_errors(**sentences.get_location(index)):
            words = sentence
            if isinstance(sentence, str):
                _check_length(len(sentence), _MAX_SENTENCE_CHARACTERS, "characters")
                words = tokenize_line(sentence)
            elif not all(isinstance(word, str) and word for word in words):
                raise InputError(f"every word must be a non-empty string, got {words!r:.60}")
            elif tokenize_words:
                _check_length(sum(map(len, words)), _MAX_SENTENCE_CHARACTERS, "characters")
                words = tokenize_words(words)
            _check_length(len(words), _MAX_SENTENCE_WORDS, "words")
        tokenized_sentences.append(words)
    return tokenized_sentences


def _check_length(length: int, max_length: int, unit: str) -> None:
    if length > max_length:
        raise InputError(f"{length:,} {unit} are over the limit of {max_length:,}; put each sentence on its own line")


def _has_words_on_both_sides(pair: tuple[Sentence, Sentence]) -> bool:
    return len(pair[0]) > 0 and len(pair[1]) > 0


def _check_dev_text(source: Sentences, target: Sentences) -> None:
    """Validates a development text without a fitted tokenizer, so that `fit` can fail before it trains."""
    with locate_errors(dataset="dev"):
        source, target = split_parallel_text(_tokenize_sentences(source, split), _tokenize_sentences(target, split))
        if not any(map(_has_words_on_both_sides, zip(source, target, strict=True))):
            raise InputError("tuning needs at least one pair of non-empty sentences", file=source.file)
