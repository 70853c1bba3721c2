"""The trained components of a translator: phrase table, IBM Model 1 lexicon, language models and tokenizers."""

import collections
import dataclasses
import functools
import itertools
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax import ngram
from dscrf_jax.features import Tokenizer, known_as
from dscrf_jax.serialization import Arrays, Description
from dscrf_jax.translation._preprocessing import Preprocessor, fit_text_tokenizer, fit_vocabulary_tokenizer
from dscrf_jax.translation._text import Sentence, Sentences, encode_text
from dscrf_jax.translation.phrases import SCORES, Ibm1Lexicon, PhraseTable, compute_noisy_or_scores

_MAX_TRANSLATIONS_PER_PHRASE = 100
_PRUNING_WEIGHTS = np.array([0.2, 0.2, 1, 0.2])  # Of the first four `SCORES`, mainly p(target phrase | source phrase).
_NOISY_OR_COLUMNS = slice(SCORES.index("source_noisy_or"), SCORES.index("target_noisy_or") + 1)


class EncodedSentence(NamedTuple):
    """A source sentence as word IDs.

    Attributes:
        source_ids: The ID of each word in the source vocabulary, or -1.
        copy_ids: The target ID that each word has if the decoder copies it.
        copied_words: The words that are not in the target vocabulary. Their IDs follow those of the vocabulary.
    """

    source_ids: Int[np.ndarray, " length"]
    copy_ids: Int[np.ndarray, " length"]
    copied_words: list[str]


@dataclasses.dataclass(frozen=True, eq=False)
class TranslationSystem:
    """Everything that decoding requires, except for the feature weights and the search settings.

    Attributes:
        table: The pruned phrase table. Its vocabularies define the source and target word IDs.
        ibm1_lexicon: The lexicon for the noisy-or and rescoring features.
        word_lm: The language model over target words.
        class_lm: The language model over their classes.
        lm_token_ids: The ID of each target word in `word_lm` (row 0) and `class_lm` (row 1). The last column is for
            unknown words.
        source_tokenizer: The token boundaries of the source training text.
        target_tokenizer: The token boundaries of the target training text.
    """

    table: PhraseTable
    ibm1_lexicon: Ibm1Lexicon
    word_lm: ngram.Model
    class_lm: ngram.Model
    lm_token_ids: Int[np.ndarray, "2 target_words+1"]
    source_tokenizer: Tokenizer
    target_tokenizer: Tokenizer

    @classmethod
    def train(
        cls,
        source: Sentences,
        target: Sentences,
        table: PhraseTable,
        word_lm: ngram.Model,
        class_count: int,
        class_order: int,
    ) -> Self:
        """Prunes `table`, adds its noisy-or scores if it has none, and trains the remaining components."""
        table = _prune_table(table)
        ibm1_lexicon = Ibm1Lexicon.train(source, target, table.source_words, table.target_words)
        if not table.scores[:, _NOISY_OR_COLUMNS].any():
            table.scores[:, _NOISY_OR_COLUMNS] = compute_noisy_or_scores(ibm1_lexicon, table.sources, table.targets)
        vocabulary = [*map(ngram.normalize_word, table.target_words), ngram.UNKNOWN]
        class_lm, class_names = _train_class_lm(target, vocabulary, class_count, class_order)
        lm_token_ids = np.stack([word_lm.ids(vocabulary), class_lm.ids(class_names)], dtype=np.int32)
        return cls(
            table, ibm1_lexicon, word_lm, class_lm, lm_token_ids, fit_text_tokenizer(source), fit_text_tokenizer(target)
        )

    @functools.cached_property
    def source_preprocessor(self) -> Preprocessor:
        return Preprocessor(self.table.source_words, self.source_tokenizer)

    @functools.cached_property
    def target_preprocessor(self) -> Preprocessor:
        return Preprocessor(self.table.target_words, self.target_tokenizer)

    @functools.cached_property
    def lm_automata(self) -> tuple[ngram.Automaton, ngram.Automaton]:
        """`word_lm` and `class_lm`, in the form that the search steps through."""
        return ngram.automaton(self.word_lm), ngram.automaton(self.class_lm)

    @functools.cached_property
    def mean_orientations(self) -> Float[np.ndarray, " 6"]:
        """The logarithm of the mean orientation probabilities of the table, which a copied word uses."""
        return np.log(np.exp(self.table.orientations).mean(0, np.float64))

    def get_lm_tokens(self, target_ids: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "2 *shape"]:
        """Converts target word IDs to the IDs of both language models. A copied word maps to the unknown word."""
        return self.lm_token_ids.take(target_ids, 1, mode="clip")

    def encode_source(self, sentence: Sentence) -> EncodedSentence:
        """Encodes a source sentence. A word that the table has only in lower case or escaped gets the ID of that."""
        target_word_index = self.target_preprocessor.word_index
        unknown_words = (ngram.normalize_word(word) for word in sentence if target_word_index.find_word_id(word) < 0)
        copied_words = list(dict.fromkeys(unknown_words))
        source_ids = np.array(list(map(self.source_preprocessor.find_word, sentence)), np.int32)
        return EncodedSentence(source_ids, self.encode_target(sentence, copied_words), copied_words)

    def encode_target(self, sentence: Sentence, copied_words: list[str]) -> Int[np.ndarray, " length"]:
        """Encodes a target sentence. A word that is in neither the vocabulary nor `copied_words` gets -1."""
        ids_by_copied_word = {word: word_id for word_id, word in enumerate(copied_words, len(self.table.target_words))}
        target_word_index = self.target_preprocessor.word_index
        word_ids = []
        for word in sentence:
            copy_id = ids_by_copied_word.get(ngram.normalize_word(word))
            word_ids.append(target_word_index.find_word_id(word) if copy_id is None else copy_id)
        return np.array(word_ids, np.int32)

    def get_copy_spellings(self, sentence: Sentence) -> dict[int, list[str]]:
        """Maps the target ID of each word that the decoder may copy to its spellings in the sentence, in order."""
        source_ids, copy_ids, _ = self.encode_source(sentence)
        max_phrase_length = self.table.sources.shape[1]
        one_word_phrases = np.pad(source_ids[:, None], ((0, 0), (0, max_phrase_length - 1)))
        start_rows, stop_rows = self.table.find(one_word_phrases)
        spellings_by_word_id = collections.defaultdict(list)
        for position in np.flatnonzero(start_rows == stop_rows).tolist():
            spellings_by_word_id[int(copy_ids[position])].append(sentence[position])
        return spellings_by_word_id

    def format_target(
        self, target_ids: Int[np.ndarray, " max_length"], spellings_by_copied_id: dict[int, list[str]]
    ) -> str:
        """Converts a zero-padded hypothesis to text, with each copied word spelled as in the source."""
        spelling_cycle_by_id = {
            word_id: itertools.cycle(spellings) for word_id, spellings in spellings_by_copied_id.items()
        }
        vocabulary = self.table.target_words
        return " ".join(
            next(spelling_cycle_by_id[word_id]) if word_id in spelling_cycle_by_id else vocabulary[word_id]
            for word_id in target_ids.tolist()
            if word_id != 0
        )

    def serialize(self) -> tuple[Description, Arrays]:
        """Returns the saved form of the components."""
        table_description, table_arrays = self.table.stored()
        word_lm_description, word_lm_arrays = self.word_lm.stored("word_lm-")
        class_lm_description, class_lm_arrays = self.class_lm.stored("class_lm-")
        description = {
            **table_description,
            **word_lm_description,
            **class_lm_description,
            "tokenizers": [self.source_tokenizer.to_description(), self.target_tokenizer.to_description()],
        }
        arrays = {
            **table_arrays,
            **word_lm_arrays,
            **class_lm_arrays,
            "keys": self.ibm1_lexicon.keys,
            "probabilities": self.ibm1_lexicon.probabilities,
            "token_ids": self.lm_token_ids,
        }
        return description, arrays

    @classmethod
    def deserialize(cls, description: Description, arrays: Arrays) -> Self:
        """Inverts `serialize`."""
        table = PhraseTable.restored(description, arrays)
        if description["tokenizers"] is None:  # Format 1 has no tokenizers.
            source_tokenizer = fit_vocabulary_tokenizer(table.source_words)
            target_tokenizer = fit_vocabulary_tokenizer(table.target_words)
        else:
            source_tokenizer, target_tokenizer = map(Tokenizer.from_description, description["tokenizers"])
        return cls(
            table=table,
            ibm1_lexicon=Ibm1Lexicon(np.asarray(arrays["keys"]), np.asarray(arrays["probabilities"])),
            word_lm=ngram.Model.restored(description, arrays, "word_lm-"),
            class_lm=ngram.Model.restored(description, arrays, "class_lm-"),
            lm_token_ids=np.asarray(arrays["token_ids"]),
            source_tokenizer=source_tokenizer,
            target_tokenizer=target_tokenizer,
        )


def _prune_table(table: PhraseTable) -> PhraseTable:
    """Returns a copy with only the best translations of each source phrase. The search would not reach the others."""
    start_rows, _ = table.find(table.sources)
    pruning_costs = -table.scores[:, : len(_PRUNING_WEIGHTS)] @ _PRUNING_WEIGHTS
    sorted_rows = np.lexsort((pruning_costs, start_rows))
    translation_ranks = np.arange(len(table)) - start_rows
    return table.take(sorted_rows[translation_ranks < _MAX_TRANSLATIONS_PER_PHRASE])


def _train_class_lm(
    target: Sentences, vocabulary: list[str], class_count: int, ngram_order: int
) -> tuple[ngram.Model, list[str]]:
    """Clusters the target words. Returns a language model over the classes, and the class of each `vocabulary` word."""
    from dscrf_jax.translation._word_classes import cluster_words  # Deferred, so that `Aligner` imports without numba.

    encoded_target = encode_text(target)
    class_names = cluster_words(encoded_target, class_count + 1).astype(str)
    class_sentences = np.split(class_names[encoded_target.word_ids], encoded_target.offsets[1:-1])
    class_lm = ngram.train([sentence.tolist() for sentence in class_sentences], ngram_order)
    # An unknown word gets the most common class among the rarest quarter of the words.
    rare_word_count = max(1, len(class_names) // 4)
    rare_classes, rare_class_sizes = np.unique(class_names[-rare_word_count:], return_counts=True)
    class_names = np.append(class_names, rare_classes[rare_class_sizes.argmax()])
    return class_lm, class_names[known_as(vocabulary, encoded_target.vocabulary)].tolist()
