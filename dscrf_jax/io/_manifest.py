"""Reads manifests, which are tables of recordings or images, and the files that they list."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from dscrf_jax import progress
from dscrf_jax.errors import InputError, Location, locate_errors
from dscrf_jax.io._csv import SEPARATORS, read_rows, split_line
from dscrf_jax.io._text import get_source_name, read_lines
from dscrf_jax.serialization import PathLike
from dscrf_jax.unicode import normalize_nfc

_MEDIA_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".npy", ".png", ".jpg", ".jpeg")


class ManifestEntry(NamedTuple):
    """One row of a manifest.

    Attributes:
        path: The listed file, joined to the directory of the manifest.
        listed_path: The path as the manifest spells it.
        label: The label or transcript in Unicode form NFC, or None if the row has no such cell.
        speaker: The speaker in form NFC, or None.
        location: The file and line of the row, for messages.
    """

    path: Path
    listed_path: str
    label: str | None
    speaker: str | None
    location: Location


def read_manifest(
    path: PathLike, encoding: str = "utf-8", is_labeled: bool = True, label: str = "label"
) -> list[ManifestEntry]:
    """Reads a CSV or TSV file with the columns `path`, a label and optionally `speaker`.

    Args:
        path: The manifest. The paths in it are relative to its directory.
        encoding: The text encoding of the manifest.
        is_labeled: Whether every row must have a label.
        label: The name of the label column.

    Returns:
        The rows, without empty rows and repeated headers.

    Raises:
        InputError: The file is not a manifest, has no rows, or has a malformed row.
    """
    if Path(path).suffix.lower() in _MEDIA_SUFFIXES:
        raise InputError("it is a recording or image; expected a table whose column 'path' lists such files", file=path)
    if Path(path).is_dir():
        raise InputError(f"it is a directory; expected a table with the columns 'path' and {label!r}", file=path)
    file_name = get_source_name(path)
    lines = read_lines(path, encoding, split_at_cr=True)
    required_columns = ("path", label) if is_labeled else ("path",)
    entries = []
    with locate_errors(file=file_name):
        header_line_number, separator, header = _find_header(lines, label)
        if is_labeled and label not in header:
            raise InputError(f"the header has no {label!r} column, only {header}", line=header_line_number)
        for row in read_rows(lines[header_line_number:], separator, len(header), file_name, header_line_number + 1):
            if not any(row.cells) or [cell.lower() for cell in row.cells] == header:
                continue
            location = Location(file=file_name, line=row.first_line)
            if any(row.cells[len(header) :]):
                advice = f"quote a cell that contains {separator!r}"
                raise InputError(f"{len(row.cells)} cells under a header of {len(header)}; {advice}", **location)
            cell_by_column = dict(zip(header, row.cells, strict=False))
            _check_cells(cell_by_column, required_columns, location)
            entries.append(_make_entry(Path(path).parent, cell_by_column, label, location))
        if not entries:
            raise InputError("there are no rows under the header")
    return entries


def read_items[Item, Content](
    read_item: Callable[[Item], Content], items: Sequence[Item], unit: str, locations: Sequence[Location] | None = None
) -> list[Content]:
    """Reads recordings or images one at a time, with a progress bar.

    Args:
        read_item: Reads one item.
        items: The items, such as paths.
        unit: The singular noun for an item, in the progress bar and in messages.
        locations: The location of each item in its manifest.

    Returns:
        The result of `read_item` for each item.

    Raises:
        InputError: `read_item` raised it. The error gets the index and the location of the item.
    """
    item_contents = []
    with progress.create_bar("reading", f"{unit}s", len(items)) as progress_bar:
        for index, item in enumerate(items):
            try:
                item_contents.append(read_item(item))
            except InputError as error:
                # The file name of the item moves into the cause, since the new location is that of the list of items.
                located_error = InputError(str(error), sequence_index=index, unit=unit)
                if locations:
                    located_error.add_location(**locations[index])
                raise located_error from None
            progress_bar.update()
    return item_contents


def _find_header(lines: list[str], label_name: str) -> tuple[int, str, list[str]]:
    """Returns the line number, separator and names of the first line with a cell `path`. Lines above are a title."""
    for line_number, line in enumerate(lines, 1):
        for separator in SEPARATORS:
            column_names = [cell.lower() for cell in split_line(line, separator)]
            if "path" not in column_names:
                continue
            if any(column_names.count(name) > 1 for name in ("path", label_name, "speaker")):
                raise InputError(f"a column is named twice in {column_names}", line=line_number)
            return line_number, separator, column_names
    raise InputError(
        f"there is no header: expected a line with 'path' and {label_name!r}, separated by tabs, commas or semicolons"
    )


def _check_cells(cell_by_column: dict[str, str], required_columns: tuple[str, ...], location: Location) -> None:
    for column_name in required_columns:
        if not cell_by_column.get(column_name):
            raise InputError(f"the {column_name} is empty", **location)
    if "\n" in cell_by_column["path"]:
        raise InputError(
            f"a quotation mark joins several rows into the path {cell_by_column['path']!r:.80}", **location
        )


def _make_entry(directory: Path, cell_by_column: dict[str, str], label_name: str, location: Location) -> ManifestEntry:
    """Normalizes the label and the speaker to NFC, so that equal names compare equal."""
    label = normalize_nfc(cell_by_column[label_name]) if label_name in cell_by_column else None
    speaker = normalize_nfc(cell_by_column["speaker"]) if cell_by_column.get("speaker") else None
    return ManifestEntry(directory / cell_by_column["path"], cell_by_column["path"], label, speaker, location)
