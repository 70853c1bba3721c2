"""Adds the file and line to errors and warnings from library code, which knows only sequence indices."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dscrf_jax import io
from dscrf_jax.errors import DscrfWarning, InputError


@contextlib.contextmanager
def locate_in_file(
    file_name: str, sentences: Sequence[io.Sentence] | Mapping[int, io.Sentence] = (), dataset_name: str | None = None
) -> Iterator[None]:
    """Adds a location to each `InputError` and `DscrfWarning` of the block that has no file yet.

    Args:
        file_name: The name of the file.
        sentences: The file's sentences by sequence index, which give the line of the error's token.
        dataset_name: Only errors about this data set are changed. None is the main one.
    """

    def add_location(error: InputError) -> None:
        if error.file is not None or error.dataset != dataset_name:
            return
        error.add_location(file=file_name)
        if sentences and error.sequence_index is not None:
            with contextlib.suppress(LookupError):  # A stream keeps only its latest sentences.
                error.add_location(line=sentences[error.sequence_index].get_line_number(error.token_index or 0))

    def show_located_warning(message: Warning | str, *arguments: Any, **keyword_arguments: Any) -> None:
        if isinstance(message, DscrfWarning) and message.error is not None:
            add_location(message.error)
        original_show_warning(message, *arguments, **keyword_arguments)

    original_show_warning = warnings.showwarning
    warnings.showwarning = show_located_warning
    try:
        yield
    except InputError as error:
        add_location(error)
        raise
    finally:
        warnings.showwarning = original_show_warning


@contextlib.contextmanager
def locate_in_manifest(entries: Sequence[io.ManifestEntry], dataset_name: str | None = None) -> Iterator[None]:
    """Adds the file and line of the manifest row to an `InputError` about a recording of `dataset_name`."""
    try:
        yield
    except InputError as error:
        if error.file is None and error.dataset == dataset_name and error.sequence_index is not None:
            error.add_location(**entries[error.sequence_index].location)
        raise
