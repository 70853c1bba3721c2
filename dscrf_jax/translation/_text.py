"""Parallel text: reading it from files, splitting it into words, and encoding the words as integers."""

import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dscrf_jax import progress
from dscrf_jax.batching import map_threads, segment_offsets
from dscrf_jax.errors import InputError, Location
from dscrf_jax.features import intern
from dscrf_jax.io import get_source_name, stream_lines
from dscrf_jax.ngram import normalize_word
from dscrf_jax.serialization import PathLike

Sentence = Sequence[str]  # A list of words, or one string.
Sentences = Sequence[Sentence]

FIELD_SEPARATOR = "|||"  # Separates the fields of a line in the formats of Moses and fast_align.

# A tab, and every character that `str.splitlines` or `str.split` treats as a line or field separator.
_SEPARATOR_PATTERN = re.compile("[\t-\r\x1c-\x1f\x85\u2028\u2029]")


class SentenceList(list):
    """A list of sentences that records its source file, so that errors and warnings can give a line number.

    Args:
        sentences: The sentences.
        file: The name of the file, which has one sentence per line. None if the sentences are not from a file.
        first_line: The line number of the first sentence, counted from 1.
    """

    def __init__(self, sentences: Iterable[Sentence] = (), file: str | None = None, first_line: int = 1) -> None:
        super().__init__(sentences)
        self.file = file
        self.first_line = first_line

    def get_location(self, index: int) -> Location:
        """Locates a sentence.

        Args:
            index: The index of the sentence in this list.

        Returns:
            The location fields for an `InputError`.
        """
        line_number = None if self.file is None else self.first_line + index
        return Location(file=self.file, line=line_number, sequence_index=index, unit="sentence")

    def replace_sentences(self, sentences: Iterable[Sentence]) -> "SentenceList":
        """Attaches this list's location to other sentences.

        Args:
            sentences: One replacement per sentence.

        Returns:
            A new list with the same `file` and `first_line`.
        """
        return SentenceList(sentences, self.file, self.first_line)


class EncodedText(NamedTuple):
    """The concatenated sentences of one language, as word IDs.

    Attributes:
        vocabulary: The NULL word, which is the empty string, and then the words by descending frequency.
        word_ids: The index of each token in `vocabulary`.
        offsets: Sentence `n` is `word_ids[offsets[n]:offsets[n + 1]]`.
    """

    vocabulary: list[str]
    word_ids: Int[np.ndarray, " tokens"]
    offsets: Int[np.ndarray, " sentences+1"]

    @property
    def lengths(self) -> Int[np.ndarray, " sentences"]:
        """The number of tokens in each sentence."""
        return np.diff(self.offsets)


def encode_text(sentences: Sentences, normalize: Callable[[str], str] = normalize_word) -> EncodedText:
    """Builds a vocabulary and encodes the sentences. Words that `normalize` (by default NFC) equates share an ID."""
    spellings, spelling_ids = intern(itertools.chain.from_iterable(sentences))
    for spelling in spellings:
        if not isinstance(spelling, str) or not spelling:
            raise InputError(f"every word must be a non-empty string, got {spelling!r}")
    words, word_index_by_spelling = intern(map(normalize, spellings))
    word_indices = word_index_by_spelling[spelling_ids]
    frequency_order = np.argsort(-np.bincount(word_indices), kind="stable")
    vocabulary = ["", *(words[index] for index in frequency_order)]
    id_by_word_index = 1 + np.argsort(frequency_order).astype(np.int32)
    return EncodedText(vocabulary, id_by_word_index[word_indices], segment_offsets(list(map(len, sentences))))


def split(line: str) -> list[str]:
    r"""Splits a tokenised line into words.

    Args:
        line: Words separated by spaces, tabs or line separators such as CR and U+2028. A no-break space is part of a
            word.

    Returns:
        The words.

    Examples:
        >>> split("das  haus\t.")
        ['das', 'haus', '.']
    """
    if not line.isprintable():
        line = _SEPARATOR_PATTERN.sub(" ", line)
    return list(map(sys.intern, filter(None, line.split(" "))))


def to_sentence_list(sentences: Sentences) -> SentenceList:
    """Converts to a `SentenceList`, and checks that each sentence is a string or a list of words."""
    if isinstance(sentences, str):
        raise InputError("expected a list of sentences, got one string")
    sentence_list = sentences if isinstance(sentences, SentenceList) else SentenceList(sentences)
    for index, sentence in enumerate(sentence_list):
        if isinstance(sentence, str):
            continue
        is_sequence = isinstance(sentence, list | tuple | np.ndarray)
        if not is_sequence or (len(sentence) > 0 and not isinstance(sentence[0], str)):
            message = f"expected a string or a list of strings, got {sentence!r:.60}"
            raise InputError(message, **sentence_list.get_location(index))
    return sentence_list


def split_sentences(sentences: Sentences) -> SentenceList:
    """Returns each sentence as a list of words. A sentence that is already a list is unchanged."""
    sentence_list = to_sentence_list(sentences)
    return sentence_list.replace_sentences(
        split(sentence) if isinstance(sentence, str) else sentence for sentence in sentence_list
    )


def split_parallel_text(source: Sentences, target: Sentences) -> tuple[SentenceList, SentenceList]:
    """Applies `split_sentences` to both sides, and checks that they have the same number of sentences."""
    source = split_sentences(source)
    target = split_sentences(target)
    if len(source) != len(target):
        raise InputError(f"there are {len(source):,} source sentences and {len(target):,} target sentences")
    return source, target


def normalize_sentences(sentences: SentenceList) -> SentenceList:
    """Converts every word to NFC."""
    normalize_cached_word = functools.cache(normalize_word)
    return sentences.replace_sentences(list(map(normalize_cached_word, words)) for words in sentences)


def map_sentences[Item, Output](
    function: Callable[[Item], Output], sentences: Sequence[Item], description: str
) -> list[Output]:
    """Maps a function over sentences, or over their indices, in threads and with a progress bar."""
    with progress.create_bar(description, "sentences", len(sentences)) as progress_bar:

        def process_sentence(sentence: Item) -> Output:
            progress_bar.update()
            return function(sentence)

        return map_threads(process_sentence, sentences)


def read_parallel(source: PathLike, target: PathLike, encoding: str = "utf-8") -> tuple[SentenceList, SentenceList]:
    """Reads a parallel text from two tokenised files with one sentence per line.

    Args:
        source: The source-language file, plain or gzipped, or `-` for standard input.
        target: The target-language file. Each line translates the same line of `source`.
        encoding: The text encoding of both files.

    Returns:
        The source sentences and the target sentences. Each sentence is a list of words.

    Raises:
        InputError: A file cannot be read, the line counts differ, or both paths are `-`.
    """
    if source == target == "-":
        raise InputError("only one of source and target can be standard input")
    source_sentences = SentenceList(map(split, stream_lines(source, encoding)), get_source_name(source))
    target_sentences = SentenceList(map(split, stream_lines(target, encoding)), get_source_name(target))
    if len(source_sentences) != len(target_sentences):
        raise InputError(
            f"{source_sentences.file} has {len(source_sentences):,} lines and {target_sentences.file} has "
            f"{len(target_sentences):,}; each line must translate the same line of the other file"
        )
    return source_sentences, target_sentences


def read_joined(path: PathLike, encoding: str = "utf-8") -> tuple[SentenceList, SentenceList]:
    """Reads a parallel text from one tokenised file in the format of fast_align.

    Args:
        path: A file with lines of the form `source ||| target`, plain or gzipped, or `-` for standard input. An empty
            line is a pair of empty sentences.
        encoding: The text encoding of the file.

    Returns:
        The source sentences and the target sentences. Each sentence is a list of words.

    Raises:
        InputError: The file cannot be read, or a non-empty line does not have exactly one `|||`.
    """
    file_name = get_source_name(path)
    source_sentences = SentenceList(file=file_name)
    target_sentences = SentenceList(file=file_name)
    for line_number, words in enumerate(map(split, stream_lines(path, encoding)), 1):
        separator_count = words.count(FIELD_SEPARATOR)
        if words and separator_count != 1:
            message = f"expected one ' {FIELD_SEPARATOR} ' between the languages, found {separator_count}"
            raise InputError(message, file=file_name, line=line_number)
        separator_index = words.index(FIELD_SEPARATOR) if words else 0
        source_sentences.append(words[:separator_index])
        target_sentences.append(words[separator_index + 1 :])
    return source_sentences, target_sentences
