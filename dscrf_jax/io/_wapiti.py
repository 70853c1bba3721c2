"""Reads the model file of Wapiti."""

import re
from pathlib import Path

import numpy as np

from dscrf_jax._array_types import Float
from dscrf_jax.errors import InputError
from dscrf_jax.features import Template
from dscrf_jax.io._model_files import ImportedModel, check_model_size, convert_to_float32
from dscrf_jax.io._text import check_encoding
from dscrf_jax.serialization import PathLike

# Older versions write neither the model type nor the flag of the pure maximum-entropy mode.
_MODEL_HEADER_PATTERN = re.compile(rb"#mdl#(?:(\d+)#)?(\d+)\s+#rdr#(\d+)/\d+(?:/(\d+))?\s+")
_STRING_TABLE_HEADER_PATTERN = re.compile(rb"#qrk#(\d+)\s+")
_NETSTRING_LENGTH_PATTERN = re.compile(rb"(\d+):")
_NETSTRING_END_PATTERN = re.compile(rb",\s+")
_MEMM_TYPE = b"1"
_STATE_PREFIXES = ("u", "*")
_TRANSITION_PREFIXES = ("b", "*")


def read_wapiti_model(path: PathLike, encoding: str = "utf-8") -> ImportedModel:
    """Reads the model that `wapiti train` writes.

    Args:
        path: The model file: a header, the patterns, the labels, the observations and the nonzero weights.
        encoding: The encoding of its strings.

    Returns:
        The names, the template and the float32 weights.

    Raises:
        InputError: The file is unreadable, is not a Wapiti model with patterns, or exceeds a size limit.
    """
    check_encoding(encoding)
    try:
        return _parse_model(_ModelScanner(Path(path).read_bytes(), encoding))
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}", file=path) from None
    except UnicodeError:
        raise InputError(f"its strings are not {encoding}; pass their encoding with --encoding", file=path) from None
    except (ValueError, IndexError, OverflowError) as error:
        raise InputError(f"not a usable Wapiti model: {error}", file=path) from None


class _ModelScanner:
    """Reads the parts of a model file in order. A string is a netstring, whose length is in bytes."""

    def __init__(self, model_bytes: bytes, encoding: str) -> None:
        self._model_bytes = model_bytes
        self._encoding = encoding
        self._offset = 0

    def read_match(self, pattern: re.Pattern[bytes]) -> re.Match[bytes]:
        match = pattern.match(self._model_bytes, self._offset)
        if match is None:
            raise ValueError(f"unexpected content at byte {self._offset:,}")
        self._offset = match.end()
        return match

    def read_strings(self, string_count: int) -> list[str]:
        strings = []
        for _ in range(string_count):
            byte_count = int(self.read_match(_NETSTRING_LENGTH_PATTERN)[1])
            strings.append(self._model_bytes[self._offset : self._offset + byte_count].decode(self._encoding))
            self._offset += byte_count
            self.read_match(_NETSTRING_END_PATTERN)
        return strings

    def read_string_table(self) -> list[str]:
        return self.read_strings(int(self.read_match(_STRING_TABLE_HEADER_PATTERN)[1]))

    def read_weights(self, nonzero_count: int, weight_count: int) -> Float[np.ndarray, " weights"]:
        """Reads the lines `index=value`, whose values are hexadecimal floating-point numbers."""
        lines = self._model_bytes[self._offset :].decode("latin-1").split()
        if len(lines) != nonzero_count:
            raise ValueError(f"it has {len(lines):,} weights, but its header declares {nonzero_count:,}")
        weights = np.zeros(weight_count)
        for line in lines:
            index, value = line.split("=")
            weights[int(index)] = float.fromhex(value) if "x" in value.lower() else float(value)
        return convert_to_float32(weights)


def _parse_model(scanner: _ModelScanner) -> ImportedModel:
    model_type, nonzero_count, pattern_count, is_pure_maxent = scanner.read_match(_MODEL_HEADER_PATTERN).groups(b"0")
    if model_type == _MEMM_TYPE:
        raise ValueError("it is a MEMM, which is normalized at each token and has no equivalent CRF")
    if int(is_pure_maxent) or not int(pattern_count):
        raise ValueError("it was trained without a pattern file")
    patterns = scanner.read_strings(int(pattern_count))
    labels = scanner.read_string_table()
    observations = scanner.read_string_table()

    # An observation has consecutive weights: one per label if it scores states, and then one per label pair.
    label_count = len(labels)
    state_offsets: dict[str, int] = {}
    transition_offsets: dict[str, int] = {}
    weight_count = 0
    for observation in observations:
        if observation.startswith(_STATE_PREFIXES):
            state_offsets[observation] = weight_count
            weight_count += label_count
        if observation.startswith(_TRANSITION_PREFIXES):
            transition_offsets[observation] = weight_count
            weight_count += label_count**2
    check_model_size(label_count, weight_count // max(1, label_count))
    if not state_offsets:
        raise ValueError("it has no unigram feature")
    weights = scanner.read_weights(int(nonzero_count), weight_count)

    def gather_weights(offsets: list[int], weights_per_feature: int) -> Float[np.ndarray, "features width"]:
        return weights[np.array(offsets, int)[:, None] + np.arange(weights_per_feature)]

    constant_bigrams = [pattern for pattern in patterns if "%" not in pattern and pattern in transition_offsets]
    transition_attributes = [name for name in transition_offsets if name not in constant_bigrams]
    constant_weights = gather_weights([transition_offsets[name] for name in constant_bigrams], label_count**2)
    transition_weights = gather_weights([transition_offsets[name] for name in transition_attributes], label_count**2)
    template = Template("\n".join(patterns), "its patterns", dialect="wapiti")
    return ImportedModel(
        labels=labels,
        attributes=list(state_offsets),
        attribute_weights=gather_weights(list(state_offsets.values()), label_count),
        transitions=constant_weights.sum(0).reshape(label_count, label_count),
        transition_attributes=transition_attributes,
        transition_attribute_weights=transition_weights if transition_attributes else None,
        template=template,
        min_column_count=max(template.columns(), default=0) + 1,
    )
