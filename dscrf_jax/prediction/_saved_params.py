"""Reads the weights of a stack from the named arrays of a saved model."""

import numpy as np

from dscrf_jax.serialization import Arrays, select_arrays

# The field of `LayerParams` for each saved key.
FIELD_NAME_BY_SAVED_KEY = {
    "sparse": "sparse",
    "dense": "dense",
    "bias": "bias",
    "transitions": "transitions",
    "start": "start",
    "end": "end",
    "moves": "moves",
}


def read_layer_weights(arrays: Arrays, layer_index: int) -> dict[str, np.ndarray]:
    """Returns a layer's weights by the field of `LayerParams`. An array that was saved whole is not copied."""
    return {
        FIELD_NAME_BY_SAVED_KEY[key]: weights
        for key, weights in expand_arrays(select_arrays(f"layer_{layer_index}", arrays)).items()
    }


def expand_arrays(arrays: Arrays) -> Arrays:
    """Restores each array that was saved as its nonzero values with `-indices` and `-shape`."""
    expanded_arrays = {key: array for key, array in arrays.items() if not key.endswith(("-indices", "-shape"))}
    for key, values in expanded_arrays.items():
        if f"{key}-indices" in arrays:
            expanded_arrays[key] = np.zeros(arrays[f"{key}-shape"], values.dtype)
            expanded_arrays[key].ravel()[arrays[f"{key}-indices"]] = values
    return expanded_arrays
