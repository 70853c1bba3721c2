"""The input of `dscrf classify` from a table with one row per time step and one label per sequence."""

import contextlib
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dscrf_jax import io
from dscrf_jax.cli._error_locations import locate_in_file, locate_in_manifest
from dscrf_jax.cli._output import describe_manifest
from dscrf_jax.cli._training_data import describe_table_columns
from dscrf_jax.errors import InputError
from dscrf_jax.features import Pipeline


class ClassifierInput(NamedTuple):
    """The sequences that a manifest lists or that a table holds.

    Attributes:
        X: The path or the table of each sequence.
        names: The name of each sequence in the output.
        labels: The label of each sequence, if labels were requested.
        groups: The speaker or group of each sequence, or None.
        description: A message that says what was read.
        source: The rows of the manifest, or the time series.
    """

    X: list[Any]
    names: list[str]
    labels: list[Any]
    groups: list[Hashable] | None
    description: str
    source: list[io.ManifestEntry] | io.TimeSeries

    @contextlib.contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Adds the file and the line to an `InputError` about one sequence."""
        if isinstance(self.source, io.TimeSeries):
            context = locate_in_file(str(self.source.table.file_name), self.source.locate_sequences())
        else:
            context = locate_in_manifest(self.source)
        with context:
            yield


def read_classifier_input(
    path: str, encoding: str, pipeline: Pipeline | None = None, is_labeled: bool = True, **column_roles: Any
) -> ClassifierInput:
    """Reads a time series, or else a manifest or other source of recordings.

    Args:
        path: The file or directory.
        encoding: The encoding of the file.
        pipeline: The pipeline of the fitted model, or None for training.
        is_labeled: Whether every sequence needs a label.
        **column_roles: For training, the keyword arguments of `io.split_table`.

    Raises:
        InputError: The input is malformed, or `column_roles` are set for a manifest.
    """
    reader = _open_series(path, encoding)
    if reader is None:
        if set_flags := [flag_name for flag_name, value in column_roles.items() if value]:
            raise InputError(f"--{set_flags[0]} is for a table with one row per time step, not a manifest", file=path)
        entries = io.read_manifest(path, encoding) if is_labeled else io.list_recordings(path, encoding)
        return ClassifierInput(
            X=[entry.path for entry in entries],
            names=[entry.listed_path for entry in entries],
            labels=[entry.label for entry in entries],
            groups=[entry.speaker for entry in entries],
            description=describe_manifest(path, entries, "label" if is_labeled else None),
            source=entries,
        )
    table = reader.read_table()
    series = io.split_table(table, **column_roles) if pipeline is None else io.split_table_for_model(table, pipeline)
    return ClassifierInput(
        X=series.X,
        names=series.names,
        labels=series.get_sequence_labels() if is_labeled else [],
        groups=None if series.groups is None else list(series.groups),
        description=f"read {len(series.X):,} sequences; {describe_table_columns(series.X[0])}",
        source=series,
    )


def _open_series(path: str, encoding: str) -> io.SeriesReader | None:
    """A manifest may have numeric columns too, but it has a column `path`. A pipe is always a manifest."""
    if not Path(path).is_file():
        return None
    with contextlib.suppress(InputError):  # The reader of manifests reports the error.
        reader = io.open_corpus(path, encoding=encoding)
        if isinstance(reader, io.SeriesReader) and "path" not in reader.header:
            return reader
    return None
