"""The interface of the corpus formats: a `Reader` yields sentences, and writes them back with predictions added."""

import abc
import collections
import contextlib
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

from dscrf_jax import limits
from dscrf_jax.columns import ColumnLayout
from dscrf_jax.errors import DataWarning, InputError, warn
from dscrf_jax.features import Tokenizer
from dscrf_jax.io._malformed_lines import MalformedLines

PREDICTION_COLUMN = "predicted"  # The column that `dscrf tag` adds.
GOLD_COPY_COLUMN = "eval_label"  # The column in which `dscrf tag` repeats the gold labels for `dscrf score`.

_PARTITION_BLOCK_CHARACTERS = 2_000_000

# The type of these values depends on the format of the file, which is known only at run time.
type Token = Any  # A list of column values, or a feature dict if `Reader.width` is 0.
type Label = Any  # A string. JSON Lines also has integers and lists of candidates, and None is an unknown label.
type JsonObject = dict[str, Any]
type OutputColumns = dict[str, list[str]]  # For each added column, its name and the value of each token.


@dataclasses.dataclass
class Sentence:
    """Consecutive lines of a file, and the tokens in them. Blank lines and headers give sentences with no tokens.

    Attributes:
        first_line: The line number of `lines[0]`, from 1.
        lines: The text of the lines.
        tokens: Each token, as the list of its columns or as a feature dict.
        token_line_indices: The index in `lines` of each token. Empty if the format has a sentence on each line.
        labels: The labels, if the format stores them apart from the columns.
        weight: The weight of the sentence in training.
        record: The JSON object of the line, if the format has a sentence on each line.
        text: The raw text, if the reader tokenized it.
        exclusion_reason: Why the sentence is neither trained on nor scored, such as `"rejected by the annotator"`.
    """

    first_line: int
    lines: list[str] = dataclasses.field(default_factory=list)
    tokens: list[Token] = dataclasses.field(default_factory=list)
    token_line_indices: list[int] = dataclasses.field(default_factory=list)
    labels: list[Label] | None = None
    weight: float = 1.0
    record: JsonObject | None = None
    text: str | None = None
    exclusion_reason: str | None = None

    @property
    def has_separate_labels(self) -> bool:
        """Whether the format stores labels apart from the columns, even if this sentence has none."""
        return self.labels is not None or self.record is not None

    def get_line_number(self, token_index: int = 0) -> int:
        """Returns the line number of a token.

        Args:
            token_index: The index of the token in the sentence.

        Returns:
            Its line number in the file, or `first_line` if the token has no line of its own.
        """
        line_index = self.token_line_indices[token_index] if token_index < len(self.token_line_indices) else 0
        return self.first_line + line_index


class Reader(abc.ABC):
    """Parses one file in one format. It is an iterable of `Sentence` that can be consumed once.

    Args:
        name: The name of the file, for messages.
        head_lines: The first lines of the file, from which the layout is inferred.
        lines: All the lines of the file, including `head_lines`.
        malformed_lines: Collects the errors of single lines.

    Attributes:
        name: The name of the file.
        width: The number of columns of a token, or 0 for feature dicts.
        header: The normalized column names, or an empty list.
        feature_columns: With a header, the columns that the default features read, word first.
        label_column: With a header, the default label column.
        is_label_named: Whether the header or the format states that `label_column` holds the labels.
        unknown_labels: For each column that has one, the value that marks an unknown label.
        label_key: For JSON, the key of the labels, or None for the usual keys. Assign it before iterating.
        label_names: The name of each integer label, or an empty list to keep the integers.
        tokenizer: Splits raw text into tokens. Assign a model's tokenizer before iterating.
        is_partitioned: Whether `read_partition` was called.
    """

    _has_fixed_order = False

    def __init__(self, name: str, head_lines: list[str], lines: Iterator[str], malformed_lines: MalformedLines) -> None:
        self.name = name
        self.width = 0
        self.header: list[str] = []
        self.feature_columns: list[int] = []
        self.label_column: int | None = None
        self.is_label_named = False
        self.unknown_labels: dict[int, str] = {}
        self.label_key: str | None = None
        self.label_names: list[str] = []
        self.tokenizer = Tokenizer.for_character_spans()
        self.is_partitioned = False
        self._line_checksum = 0
        self._malformed_lines = malformed_lines
        self._numbered_lines: Iterator[tuple[int, str]] = enumerate(lines, 1)
        self._block_first_line = 1  # The line number at which the current block of a partition starts.
        with self._prefer_earlier_errors():
            self._infer_layout(head_lines)

    def __iter__(self) -> Iterator[Sentence]:
        """Yields sentences that together hold every line of the file. After a malformed line, it only finds more."""
        with self._prefer_earlier_errors():
            for sentence in self._parse_sentences():
                if self._malformed_lines.should_stop:
                    break
                if not self._malformed_lines.is_fatal:
                    yield sentence
        self._malformed_lines.report()

    def iterate_examples(self) -> Iterator[Sentence]:
        """Reads the sentences for training or scoring, and issues a `DataWarning` that counts the excluded ones.

        Yields:
            The sentences that have tokens and no `exclusion_reason`.
        """
        line_numbers_by_reason = collections.defaultdict(list)
        for sentence in self:
            if sentence.exclusion_reason:
                line_numbers_by_reason[sentence.exclusion_reason].append(sentence.first_line)
            elif sentence.tokens:
                yield sentence
        for reason, line_numbers in line_numbers_by_reason.items():
            cause = f"left out {len(line_numbers):,} text(s) that are {reason}, of which this is the first"
            warn(self._make_error(line_numbers[0], cause), DataWarning)

    @property
    def is_partitionable(self) -> bool:
        """Whether the ends of sentences can be found without parsing, as `read_partition` requires."""
        return False

    def read_partition(self, part_index: int, part_count: int) -> tuple[list[Sentence], Iterator[Sentence]]:
        """Divides the file into blocks of whole sentences, and parses only the first and every `part_count`-th.

        Args:
            part_index: The remainder of the indices of the blocks to parse.
            part_count: The number of parts.

        Returns:
            The examples of the first block, which every part gets, and a lazy iterator of those of the others.
        """
        self.is_partitioned = True
        block_first_lines: list[int] = []
        self._numbered_lines = self._filter_blocks(self._numbered_lines, part_index, part_count, block_first_lines)
        examples = self.iterate_examples()
        first_block: list[Sentence] = []
        for sentence in examples:
            if block_first_lines and sentence.first_line >= block_first_lines[0]:
                return first_block, itertools.chain([sentence], examples)
            first_block.append(sentence)
        return first_block, examples

    def get_line_checksum(self) -> int:
        """Identifies the content of a partitioned file.

        Returns:
            The CRC-32 of the lines that `read_partition` has scanned so far, including those of the other parts.
        """
        return self._line_checksum

    def _filter_blocks(
        self, lines: Iterator[tuple[int, str]], part_index: int, part_count: int, block_first_lines: list[int]
    ) -> Iterator[tuple[int, str]]:
        """Replaces each block of another part by one blank line, and lists where the blocks after the first start."""
        is_selected = True
        character_count = 0
        for line_number, line in lines:
            self._line_checksum = zlib.crc32(f"{line}\n".encode(errors="replace"), self._line_checksum)
            if is_selected:
                yield line_number, line
            character_count += len(line) + 1
            if character_count >= _PARTITION_BLOCK_CHARACTERS and self._can_end_block(line):
                block_first_lines.append(line_number + 1)
                self._block_first_line = line_number + 1
                if not is_selected:
                    yield line_number, ""
                is_selected = len(block_first_lines) % part_count == part_index
                character_count = 0

    def _can_end_block(self, line: str) -> bool:
        """Returns whether no sentence continues after this line."""
        return not line.strip()

    @classmethod
    def matches_format(cls, head_lines: list[str]) -> bool:
        """Returns whether the first lines of a file identify this format.

        Args:
            head_lines: The first lines.

        Returns:
            False for a format that has no distinctive syntax.
        """
        return False

    @functools.cached_property
    def layout(self) -> ColumnLayout:
        """The default roles of the columns. Without a header, the label is last and no feature column is named."""
        return ColumnLayout(
            width=self.width,
            feature_columns=tuple(self.feature_columns),
            label_column=self.label_column if self.header else self.width - 1,
            header=tuple(self.header),
            has_fixed_order=self._has_fixed_order,
        )

    def read_sentences(self) -> list[Sentence]:
        """Reads the rest of the file.

        Returns:
            The sentences of `iterate_examples`.

        Raises:
            InputError: The file is malformed or has no tokens.
        """
        sentences = list(self.iterate_examples())
        if not sentences:
            raise InputError("it has no tokens", file=self.name)
        return sentences

    def format_sentence(self, sentence: Sentence, fields: OutputColumns, label_name: str | None = None) -> list[str]:
        """Formats a sentence in the format of the file, with columns added.

        Args:
            sentence: A sentence from this reader.
            fields: For each added column, its name and the value of each token.
            label_name: The name of the label column in training. CoNLL-U writes the predictions into that column.

        Returns:
            The output lines.
        """
        output_lines = list(sentence.lines)
        for token_index, line_index in enumerate(sentence.token_line_indices):
            cells = {name: values[token_index] for name, values in fields.items()}
            output_lines[line_index] = self._append_cells(output_lines[line_index], cells, label_name)
        return output_lines

    @abc.abstractmethod
    def _parse_sentences(self) -> Iterator[Sentence]:
        """Implements `__iter__`. The error of a single line is recorded in `_malformed_lines`, and not raised."""

    @contextlib.contextmanager
    def _prefer_earlier_errors(self) -> Iterator[None]:
        """Replaces an `InputError` by that of the malformed lines, since a wrong encoding causes further errors."""
        try:
            yield
        except InputError:
            if self._malformed_lines.is_fatal:
                self._malformed_lines.report()
            raise

    @abc.abstractmethod
    def _infer_layout(self, head_lines: list[str]) -> None:
        """Sets `width` and the other layout attributes from the first lines."""

    def _append_cells(self, line: str, cells: dict[str, str], label_name: str | None) -> str:
        """Returns the line of one token with the cells appended, using the line's own separator."""
        line = line.rstrip(" \t")
        separator = " " if self.width > 1 and "\t" not in line else "\t"
        return separator.join([line, *cells.values()])

    def _append_token(self, sentence: Sentence, token: Token) -> None:
        """Appends the token of the last line in `sentence.lines`."""
        if len(sentence.tokens) == limits.MAX_SEQUENCE_TOKENS:
            cause = f"the sequence is over the limit of {limits.MAX_SEQUENCE_TOKENS:,} tokens; split it"
            raise self._make_error(sentence.first_line, cause)
        sentence.tokens.append(token)
        sentence.token_line_indices.append(len(sentence.lines) - 1)

    def _make_error(self, line_number: int, cause: str) -> InputError:
        return InputError(cause, file=self.name, line=line_number)
