"""The saved format: its schema, its migrations, atomic storage and checkpoints. Importing it does not import JAX."""

from dscrf_jax.serialization import storage
from dscrf_jax.serialization._arrays import Arrays, prefix_arrays, select_arrays
from dscrf_jax.serialization._compatibility import check_format_version, report_unknown_keys
from dscrf_jax.serialization._file_system import PathLike, check_output_file
from dscrf_jax.serialization._json import Description, from_json, to_json
from dscrf_jax.serialization._mapped_file import read_mapped_file, write_mapped_file
from dscrf_jax.serialization._migrations import FORMAT_VERSION, migrate, migrate_pickled_record
from dscrf_jax.serialization._schema import SCHEMAS, saved_as

__all__ = [
    "FORMAT_VERSION",
    "SCHEMAS",
    "Arrays",
    "Description",
    "PathLike",
    "check_format_version",
    "check_output_file",
    "from_json",
    "migrate",
    "migrate_pickled_record",
    "prefix_arrays",
    "read_mapped_file",
    "report_unknown_keys",
    "saved_as",
    "select_arrays",
    "storage",
    "to_json",
    "write_mapped_file",
]
