"""Opens a data file as the flags of a tagging command say. It does not import JAX."""

from collections.abc import Callable

from dscrf_jax import io
from dscrf_jax.cli._options import InputOptions
from dscrf_jax.errors import InputError


def open_file(
    path: str,
    options: InputOptions,
    label_column: str | None,
    default_format: str = "columns",
    on_pause: Callable[[], None] | None = None,
) -> io.Reader:
    """Opens a text or Parquet file as the flags say. `label_column` applies here only to JSON."""
    file_format = options.format or ("series" if default_format == "series" else None)
    reader = io.open_corpus(path, file_format, options.encoding, default_format, on_pause, options.skip_malformed)
    reader.label_key = label_column
    if options.label_names is not None:
        if isinstance(reader, io.SeriesReader):
            raise InputError("--label_names does not apply to a time series", file=reader.name)
        reader.label_names = io.read_label_names(options.label_names, options.encoding)
    return reader
