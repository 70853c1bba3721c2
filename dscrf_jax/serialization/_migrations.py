"""Upgrades a saved model from any earlier format version, one version at a time.

A migration works on JSON values and named arrays only, so it stays valid when the classes change. To change the
format, append a function to `_MIGRATIONS`, and add small models in the outgoing format to the tests.
"""

import re
from collections.abc import Callable

from dscrf_jax.serialization._arrays import Arrays
from dscrf_jax.serialization._json import Description, from_json
from dscrf_jax.serialization._schema import find_tag, rename_pickled_fields

type Migration = Callable[[Description, Arrays], tuple[Description, Arrays]]

# Keys that format 1 may lack, with the values that keep such a model's behaviour.
_FORMAT_1_RECORD_DEFAULTS: dict[str, Description] = {
    "FrontEnd": {"remove_silence": False, "convert_samples": False},
    "Pipeline": {
        "token_boundaries": {"record": "dict", "fields": [["keeps_graphemes", False]]},
        "decode_bytes": False,
    },
    "Template": {"dialect": "crfpp"},
}
_FORMAT_1_STATE_DEFAULTS: dict[str, Description] = {
    "GaussianClassifier": {"clip_bounds": [], "feature_names": []},
    "LogLinearClassifier": {"feature_names": []},
    "Translator": {"tokenizers": None},
}
# Regular expressions and their replacements, applied in order to each top-level key of the description and the arrays.
_STACK_KEY_RULES = (
    (r"^(layers-)?(\d+)_([a-z]+)_places$", r"\1layer_\2-\3-indices"),
    (r"^(layers-)?(\d+)_([a-z]+)_shape$", r"\1layer_\2-\3-shape"),
    (r"^(layers-)?(\d+)_([a-z]+)$", r"\1layer_\2-\3"),
)
_FORMAT_1_KEY_RULES = {
    **dict.fromkeys(("CRF", "DeepCRF", "HiddenCRF", "DeepCRFClassifier"), _STACK_KEY_RULES),
    "Recogniser": (*_STACK_KEY_RULES, (r"^layers-", "stack-"), (r"^ngram_", "lm-")),
    "Translator": ((r"^words_", "word_lm-"), (r"^classes_", "class_lm-")),
    "Aligner": ((r"^(.+)_([01])$", r"direction_\2-\1"),),
}


def _migrate_1_to_2(description: Description, arrays: Arrays) -> tuple[Description, Arrays]:
    """Format 2 has hierarchical array keys, writes every key, and holds no local path."""
    tag = description["estimator"]

    def rename_key(key: str) -> str:
        for pattern, replacement in _FORMAT_1_KEY_RULES.get(tag, ()):
            key = re.sub(pattern, replacement, key)
        return key

    description = _FORMAT_1_STATE_DEFAULTS.get(tag, {}) | {rename_key(key): value for key, value in description.items()}
    description["settings"].pop("checkpoint", None)
    if tag == "DeepCRFClassifier":
        description.setdefault("front_end", description["settings"]["front_end"])
    _upgrade_format_1_records(description)
    return description, {rename_key(key): array for key, array in arrays.items()}


def _upgrade_format_1_records(value: object) -> None:
    """Adds the default keys to every record below a JSON value, and removes local paths, in place."""
    if isinstance(value, dict):
        tag = value.get("record")
        # A dict with the user's keys, such as a lexicon, may have "record" too.
        if isinstance(tag, str) and isinstance(value.get("fields"), dict):
            value["fields"] = _FORMAT_1_RECORD_DEFAULTS.get(tag, {}) | value["fields"]
            if tag == "Template":
                value["fields"].pop("source", None)
        for child in value.values():
            _upgrade_format_1_records(child)
    elif isinstance(value, list):
        for child in value:
            if isinstance(child, dict | list):
                _upgrade_format_1_records(child)


_MIGRATIONS: tuple[Migration, ...] = (_migrate_1_to_2,)  # Entry `i` upgrades version `i + 1`.
FORMAT_VERSION = len(_MIGRATIONS) + 1


def migrate(version: int, description: Description, arrays: Arrays) -> tuple[Description, Arrays]:
    """Upgrades a model's description and arrays from format `version` to `FORMAT_VERSION`."""
    for migration in _MIGRATIONS[version - 1 :]:
        description, arrays = migration(description, arrays)
    return description, arrays


def migrate_pickled_record(version: int, record: object) -> None:
    """Upgrades the fields of a record from a pickle of format `version`, in place. Other objects are unchanged."""
    if version == 1:
        for key, value in _FORMAT_1_RECORD_DEFAULTS.get(find_tag(type(record)) or "", {}).items():
            vars(record).setdefault(key, from_json(value))
    rename_pickled_fields(record)
