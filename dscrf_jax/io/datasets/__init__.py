"""Public data sets by name. Each is read from `DSCRF_DATA` if that is set, and is otherwise downloaded on first use.

`DATASETS` maps each name to its `DataSet`, which gives the credit, the license and the size without a download.
"""

import os
from pathlib import Path

from dscrf_jax.errors import InputError
from dscrf_jax.io.datasets._download import ensure_cached
from dscrf_jax.io.datasets._readers import READERS, Split, leave_out
from dscrf_jax.io.datasets._readers import Splits as Splits
from dscrf_jax.io.datasets._registry import DATASETS, DataSet
from dscrf_jax.validation import check_choice

__all__ = ["DATASETS", "DataSet", "Split", "folder", "leave_out", "load"]


def folder(name: str) -> Path:
    """Returns the directory of a data set's files, and downloads them if necessary.

    Args:
        name: A key of `DATASETS`. If the environment variable `DSCRF_DATA` is set, any of its subdirectories.

    Returns:
        The subdirectory `name` of `DSCRF_DATA` if that is set, and otherwise of the user's cache.

    Raises:
        InputError: The name is unknown, `DSCRF_DATA` lacks the data set, or the download fails.
    """
    data_root = os.environ.get("DSCRF_DATA")
    if not data_root:
        check_choice("the data set", name, DATASETS)
        return ensure_cached(name, DATASETS[name])
    directory = Path(data_root) / name
    if not directory.is_dir():
        raise InputError(
            f"DSCRF_DATA is {data_root}, which has no directory {name}/; nothing is downloaded while it is set"
        )
    return directory


def load(name: str) -> Splits:
    """Loads the splits of a data set, and downloads it if necessary.

    Args:
        name: A key of `DATASETS`.

    Returns:
        A `Split` for each of `"train"`, `"test"` and, in some data sets, `"dev"`. For a cross-validated data set, a
        `Split` for each fold: `"0"`, `"1"` and so on, or a person's name for `fsdd` and `har_sensors`. For
        `cv3_eval`, `"common_voice"` and `"fleurs"`.

    Raises:
        InputError: The name is unknown, the data set has only files (see `folder`), or it cannot be obtained.
    """
    if name in DATASETS and name not in READERS:
        raise InputError(f"{name} has no splits to load; its files are in folder({name!r})")
    check_choice("the data set", name, READERS)
    return READERS[name](folder(name))
