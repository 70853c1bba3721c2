"""Presents a Parquet file as lines of JSON or CSV, so that the readers of those formats apply."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dscrf_jax import limits
from dscrf_jax.errors import InputError, import_optional
from dscrf_jax.io._csv import format_cells
from dscrf_jax.serialization import PathLike

_PARQUET_MAGIC = b"PAR1"
_ROWS_PER_BLOCK = 4096
_BYTES_PER_VALUE = 64  # A value that has become a Python string in a list.


def is_parquet_file(path: PathLike) -> bool:
    """Returns whether a regular file starts as Parquet does. A pipe is never read."""
    try:
        if path == "-" or not Path(path).is_file():
            return False
        with Path(path).open("rb") as file:
            first_bytes = file.read(len(_PARQUET_MAGIC) + 1)
    except (OSError, ValueError):
        return False  # The text reader reports the error.
    # A Thrift header follows the magic number, so a text that starts with the word PAR1 does not match.
    return first_bytes[:-1] == _PARQUET_MAGIC and first_bytes[-1:] not in b"\t\r\n" and first_bytes[-1:] < b" "


def stream_parquet_blocks(path: PathLike) -> Iterator[list[str]]:
    """Yields the rows in blocks: as JSON Lines if a column holds lists, and otherwise as CSV under a header.

    An integer that Hugging Face's metadata declares as a `ClassLabel` is replaced by its name.

    Raises:
        InputError: The file is damaged, or its values would not fit in memory.
    """
    pyarrow = import_optional("pyarrow", "parquet")
    parquet = import_optional("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(path) as file:
            _check_size(file.metadata, path)
            schema = file.schema_arrow
            names_by_column = _read_class_names(schema.metadata or {})
            has_lists = any(pyarrow.types.is_nested(field.type) for field in schema)
            if not has_lists:
                yield [format_cells(schema.names, ",")]
            for batch in file.iter_batches(_ROWS_PER_BLOCK):
                records = batch.to_pylist()
                for record in records:
                    for column in names_by_column.keys() & record.keys():
                        record[column] = _replace_class_ids(record[column], names_by_column[column])
                yield list(map(_format_json if has_lists else _format_csv, records))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"cannot read it as Parquet: {error}", file=path) from None


def _check_size(metadata: Any, path: PathLike) -> None:
    """Parquet can store millions of equal values in a few bytes."""
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    value_count = sum(group.column(index).num_values for group in row_groups for index in range(group.num_columns))
    limits.check_memory(_BYTES_PER_VALUE * value_count, f"the {value_count:,} values of {path}", "use a part of it")


def _read_class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Returns the names of each column that is a `ClassLabel`, or a list of them."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"].items()
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}
    names_by_column = {}
    for column, feature in features:
        match feature:
            case {"names": list(names)} | {"feature": {"names": list(names)}} | [{"names": list(names)}]:
                names_by_column[column] = list(map(str, names))
    return names_by_column


def _replace_class_ids(value: object, names: list[str]) -> object:
    """Hugging Face marks an unknown label as -1, which becomes None."""
    if isinstance(value, list):
        return [_replace_class_ids(item, names) for item in value]
    if isinstance(value, int) and value < len(names):
        return names[value] if value >= 0 else None
    return value


def _format_json(record: dict[str, object]) -> str:
    return json.dumps(record, ensure_ascii=False, default=str)


def _format_csv(record: dict[str, object]) -> str:
    return format_cells(("" if value is None else str(value) for value in record.values()), ",")
