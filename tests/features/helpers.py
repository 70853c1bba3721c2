"""Decodes frames back to attribute names, and loads records in the first saved format."""

import collections

import numpy as np

from dscrf_jax.serialization import from_json, migrate


def load_format_1_record(record_type, fields):
    """Loads a record as it is loaded from a model of format 1."""
    description, _ = migrate(
        1, {"estimator": "CRF", "settings": {}, "value": {"record": record_type, "fields": fields}}, {}
    )
    return from_json(description["value"])


def decode_features(pipeline, frames):
    """Returns a dict for each token, from an attribute name to the sum of its values."""
    token_features = [collections.Counter() for _ in frames.ids]
    for (frame_index, slot), attribute_id in np.ndenumerate(frames.ids):
        if attribute_id >= 0:
            value = 1 if frames.values is None else frames.values[frame_index, slot]
            token_features[frame_index][pipeline.attributes[attribute_id]] += value
    return list(map(dict, token_features))


def decode_names(pipeline, frames):
    """Returns the sorted attribute names of each token, with repetitions."""
    return [sorted(pipeline.attributes[index] for index in row if index >= 0) for row in frames.ids]
