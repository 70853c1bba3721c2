"""Hierarchical keys for saved arrays: `<component>-<component>-<name>`, each in snake_case."""

from collections.abc import Mapping

import numpy as np

type Arrays = dict[str, np.ndarray]


def prefix_arrays(key_prefix: str, arrays: Mapping[str, np.typing.ArrayLike]) -> Arrays:
    """Nests arrays under a component's key, as NumPy arrays.

    >>> list(prefix_arrays("mixtures", {"means": [0.0]}))
    ['mixtures-means']
    """
    return {f"{key_prefix}-{key}": np.asarray(array) for key, array in arrays.items()}


def select_arrays(key_prefix: str, arrays: Arrays) -> Arrays:
    """Inverts `prefix_arrays`. The result is empty if the component was not saved."""
    prefix = f"{key_prefix}-"
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
