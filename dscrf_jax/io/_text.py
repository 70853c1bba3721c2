"""Reads and writes the lines of text files: plain, gzipped or standard input."""

import codecs
import contextlib
import gzip
import io
import itertools
import os
import re
import select
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

from dscrf_jax import limits
from dscrf_jax.errors import DataWarning, InputError, locate_errors, warn
from dscrf_jax.features import Template
from dscrf_jax.io._atomic_file import replace_atomically
from dscrf_jax.io._compression import READ_ERRORS, check_expansion, is_gzip_file, make_read_error
from dscrf_jax.io._malformed_lines import MalformedLines
from dscrf_jax.serialization import PathLike

_FILE_BLOCK_BYTES = 2**16
_PIPE_BLOCK_BYTES = 2**20
_BLOCKS_PER_MEMORY_CHECK = 256
_PAUSE_TIMEOUT_SECONDS = 0.05
_BYTE_ORDER_MARK = "\ufeff"
_INVALID_CHARACTER_PATTERN = re.compile("[\0\udc80-\udcff]")  # NUL, or the surrogate escape of an undecodable byte.
_STRAY_TEMPLATE_LINE_PATTERN = re.compile(r"\s*[^\sUuBb*#]")
_ENCODING_ADVICE = "give the file's encoding with --encoding (in Python, encoding=)"


def get_source_name(path: PathLike) -> str:
    """Returns the name of an input for messages.

    Args:
        path: A file, or `-` for standard input.

    Returns:
        The path as a string, or `"standard input"`.
    """
    return "standard input" if path == "-" else str(path)


def check_encoding(encoding: str) -> None:
    """Checks the name of a text encoding.

    Args:
        encoding: The name of a Python codec.

    Raises:
        InputError: The codec does not exist, or does not encode text.
    """
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(f"{encoding!r} is not a text encoding that Python supports (--encoding)") from None


def read_template(path: PathLike, encoding: str = "utf-8") -> Template:
    """Reads a feature template in the syntax of CRF++ or Wapiti.

    As in CRF++, a line that starts with no template letter is ignored. It causes a `DataWarning`.

    Args:
        path: A plain or gzipped file, or `-` for standard input.
        encoding: The text encoding of the file.

    Returns:
        The template, for the `features` argument of a tagger.

    Raises:
        InputError: The file is unreadable, or a line is not a valid template.
    """
    lines = read_lines(path, encoding, split_at_cr=True)
    stray_indices = [index for index, line in enumerate(lines) if _STRAY_TEMPLATE_LINE_PATTERN.match(line)]
    # A file in which such lines outnumber those with a macro is not a template, so they stay and cause an error.
    if stray_indices and len(stray_indices) <= sum("%" in line for line in lines):
        first_index = stray_indices[0]
        cause = f"ignored {len(stray_indices):,} line(s) not starting with U, B, * or #: {lines[first_index]!r:.80}"
        warn(InputError(cause, file=get_source_name(path), line=first_index + 1), DataWarning)
        for index in stray_indices:
            lines[index] = ""
    return Template("\n".join(lines), get_source_name(path))


def read_lines(path: PathLike, encoding: str = "utf-8", split_at_cr: bool = False) -> list[str]:
    """Reads all the lines of a file.

    Args:
        path: A plain or gzipped file, or `-` for standard input.
        encoding: The text encoding of the file.
        split_at_cr: As for `stream_lines`.

    Returns:
        The lines, without line terminators or a byte-order mark.

    Raises:
        InputError: The file is unreadable, is not text in `encoding`, or exceeds a size limit.
    """
    return list(stream_lines(path, encoding, split_at_cr))


def stream_lines(path: PathLike, encoding: str = "utf-8", split_at_cr: bool = False) -> Iterator[str]:
    """Reads the lines of a file lazily.

    A line ends at LF, together with any CRs before it. In a file with no LF, it ends at CR.

    Args:
        path: A plain or gzipped file, or `-` for standard input.
        encoding: The text encoding of the file.
        split_at_cr: Whether any other CR also ends a line. If false, such a CR stays in its line, so that line
            numbers agree with those of a parallel file.

    Returns:
        An iterator of the lines, without line terminators or a byte-order mark.

    Raises:
        InputError: The file is unreadable, is not text in `encoding`, or exceeds a size limit.
    """
    return itertools.chain.from_iterable(stream_line_blocks(path, encoding, split_at_cr))


def stream_line_blocks(
    path: PathLike, encoding: str = "utf-8", split_at_cr: bool = False, malformed_lines: MalformedLines | None = None
) -> Iterator[list[str]]:
    """Reads the lines of a file lazily, in blocks, and reports when a pipe pauses.

    Args:
        path: A plain or gzipped file, or `-` for standard input.
        encoding: The text encoding of the file.
        split_at_cr: As for `stream_lines`.
        malformed_lines: If given, it records each line with undecodable bytes, which are replaced by U+FFFD.

    Yields:
        Lists of consecutive lines. An empty list means that a pipe has no more input, so the next read may block.

    Raises:
        InputError: The file is unreadable, is not text in `encoding`, or exceeds a size limit.
    """
    splitter = _LineSplitter(encoding, split_at_cr, malformed_lines)
    with locate_errors(file=get_source_name(path)):
        for text in _decode_blocks(path, encoding):
            if not text:
                yield []
                continue
            if lines := splitter.split_block(text):
                yield lines
            splitter.check_incomplete_line()
        if lines := splitter.split_remainder():
            yield lines


def write_lines(path: PathLike, lines: Iterable[str]) -> None:
    """Writes lines as UTF-8. An existing file is replaced atomically, after the new one is complete.

    Args:
        path: The output file. It is gzipped if its name ends in `.gz`.
        lines: The lines, without line terminators.

    Raises:
        InputError: The file cannot be written.
    """
    open_file = gzip.open if Path(path).suffix == ".gz" else open
    with replace_atomically(path) as write_path, open_file(write_path, "wt", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


class _LineSplitter:
    """Splits consecutive blocks of text into validated lines."""

    def __init__(self, encoding: str, split_at_cr: bool, malformed_lines: MalformedLines | None) -> None:
        self._encoding = encoding
        self._malformed_lines = malformed_lines
        self._split_at_cr = split_at_cr
        self._buffer = ""  # The text after the last line terminator.
        self._line_count = 0
        self._has_line_feed = False

    def split_block(self, text: str) -> list[str]:
        """Appends a block, and returns the lines that it completes."""
        self._buffer += text
        if "\n" in text:
            self._has_line_feed = True
            return self._pop_complete_lines(self._split_at_cr, is_final=False)
        # A long prefix without LF shows that CR is the line terminator.
        is_cr_file = not self._has_line_feed and len(self._buffer) > limits.MAX_LINE_CHARACTERS // 16
        if is_cr_file and "\r" in text:
            return self._pop_complete_lines(split_at_cr=True, is_final=False)
        return []

    def split_remainder(self) -> list[str]:
        """Returns the remaining lines at the end of the file."""
        return self._pop_complete_lines(self._split_at_cr or not self._has_line_feed, is_final=True)

    def check_incomplete_line(self) -> None:
        """Rejects a line that exceeds the length limit before its terminator is read."""
        if len(self._buffer) > limits.MAX_LINE_CHARACTERS:
            self._check_lines([self._buffer])

    def _pop_complete_lines(self, split_at_cr: bool, is_final: bool) -> list[str]:
        """Removes the complete lines from the buffer and returns them."""
        text = self._buffer
        has_cr = "\r" in text
        *lines, remainder = text.split("\n")
        if has_cr and split_at_cr and self._has_line_feed:  # Some programs end a line with LF CR.
            lines = [line.lstrip("\r") for line in lines]
            remainder = remainder.lstrip("\r")
        if has_cr:
            lines = [line.rstrip("\r") for line in lines]
        if is_final and remainder:
            lines.append(remainder.removesuffix("\r") if split_at_cr else remainder.rstrip("\r"))
            remainder = ""
        if has_cr and split_at_cr:
            lines = [part for line in lines for part in line.split("\r")]
            stripped_remainder = remainder.rstrip("\r")  # The trailing CRs may belong to an LF in the next block.
            *complete_lines, incomplete_line = stripped_remainder.split("\r")
            lines += complete_lines
            remainder = incomplete_line + remainder[len(stripped_remainder) :]
        if _BYTE_ORDER_MARK in text:
            lines = [line.removeprefix(_BYTE_ORDER_MARK) for line in lines]
        self._check_lines(lines)
        self._buffer = remainder
        self._line_count += len(lines)
        return lines

    def _check_lines(self, lines: list[str]) -> None:
        """Rejects undecodable bytes, NUL, and lines that exceed the length limit."""
        first_line_number = self._line_count + 1
        joined_lines = "\n".join(lines)
        if ("\0" in joined_lines or not joined_lines.isascii()) and _INVALID_CHARACTER_PATTERN.search(joined_lines):
            self._replace_invalid_bytes(lines)
        if len(joined_lines) <= limits.MAX_LINE_CHARACTERS:
            return
        for line_number, line in enumerate(lines, first_line_number):
            if len(line) > limits.MAX_LINE_CHARACTERS:
                cause = f"the line is over the limit of {limits.MAX_LINE_CHARACTERS:,} characters"
                raise InputError(cause, line=line_number)

    def _replace_invalid_bytes(self, lines: list[str]) -> None:
        """Records and repairs each line in place. Without `malformed_lines`, raises `InputError` for the first."""
        for index, line in enumerate(lines):
            if match := _INVALID_CHARACTER_PATTERN.search(line):
                line_number = self._line_count + 1 + index
                cause = f"byte {ord(match[0]) & 0xFF:#04x} is not {self._encoding} text; {_ENCODING_ADVICE}"
                if self._malformed_lines is None:
                    raise InputError(cause, line=line_number)
                self._malformed_lines.record(line_number, cause)
                lines[index] = _INVALID_CHARACTER_PATTERN.sub("\ufffd", line)


def _decode_blocks(path: PathLike, encoding: str) -> Iterator[str]:
    """Yields the text of a file in blocks. An empty block marks a pause of a pipe."""
    check_encoding(encoding)
    # Undecodable bytes become surrogate escapes, so that the error can give their line number.
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as binary_file:
            file = cast(io.BufferedReader, binary_file)
            byte_blocks = _read_gzip_blocks(file) if is_gzip_file(file) else _read_plain_blocks(file)
            for block in _monitor_memory(byte_blocks):
                text = decoder.decode(block)
                if text or not block:
                    yield text
        if text := decoder.decode(b"", final=True):
            yield text
    except READ_ERRORS as error:
        raise make_read_error(error) from None
    except UnicodeError:
        raise InputError(f"the file is not {encoding} text; {_ENCODING_ADVICE}") from None


def _read_plain_blocks(file: io.BufferedReader) -> Iterator[bytes]:
    """Yields the bytes of a file in blocks. An empty block marks a pause of a pipe."""
    is_pipe = not file.seekable()
    while block := file.read1(_PIPE_BLOCK_BYTES if is_pipe else _FILE_BLOCK_BYTES):
        yield block
        # Windows cannot poll a pipe, so there every read counts as a pause.
        if is_pipe and (os.name != "posix" or not select.select([file], [], [], _PAUSE_TIMEOUT_SECONDS)[0]):
            yield b""


class _CountingReader(io.RawIOBase):
    """Counts the bytes read from a file, since a pipe cannot report its position."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self.byte_count = 0

    def read(self, size: int = -1) -> bytes:
        chunk = self._file.read(size)
        self.byte_count += len(chunk)
        return chunk


def _read_gzip_blocks(file: io.BufferedReader) -> Iterator[bytes]:
    """Decompresses and checks large chunks ahead of the parser, whose objects are many times the size of the text."""
    counting_reader = _CountingReader(file)
    expanded_bytes = 0
    with gzip.open(counting_reader) as gzip_file:
        while chunk := gzip_file.read(limits.TEXT_GZIP_FREE_BYTES):
            expanded_bytes += len(chunk)
            check_expansion(
                expanded_bytes,
                counting_reader.byte_count,
                max_ratio=limits.TEXT_GZIP_RATIO,
                exempt_bytes=limits.TEXT_GZIP_FREE_BYTES - 1,  # The first full chunk is checked too.
                advice="if that is expected, decompress the file first",
            )
            for block_start in range(0, len(chunk), _FILE_BLOCK_BYTES):
                yield chunk[block_start : block_start + _FILE_BLOCK_BYTES]


def _monitor_memory(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Yields the blocks, and raises once the process has grown by half of the memory limit while it consumed them."""
    initial_resident_bytes = None
    for block_count, block in enumerate(blocks, 1):
        if block_count % _BLOCKS_PER_MEMORY_CHECK == 0:
            import psutil

            resident_bytes = psutil.Process().memory_info().rss
            if initial_resident_bytes is None:
                initial_resident_bytes = resident_bytes
            memory_limit = limits.get_memory_limit()
            if resident_bytes - initial_resident_bytes > memory_limit / 2:
                raise InputError(
                    f"reading the file takes more than the limit of half of the {memory_limit / 1e9:,.1f} GB of "
                    "memory; use a part of the file, or train a tagger with --stream"
                )
        yield block
