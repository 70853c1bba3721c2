"""The reader of CRFsuite's text format: a label and then `name` or `name:value` fields, separated by tabs."""

import math
import re
from collections.abc import Iterator

from dscrf_jax.errors import InputError
from dscrf_jax.io._reader import Reader, Sentence

_ESCAPED_NAME_PATTERN = re.compile(r"(?:\\[:\\]|[^:])*")
_ESCAPE_SEQUENCE_PATTERN = re.compile(r"\\([:\\])")
_WEIGHT_PREFIX = "@weight:"


class CrfsuiteReader(Reader):
    """Reads one token per line as a feature dict, with a blank line between sentences."""

    @property
    def is_partitionable(self) -> bool:
        """True, since a blank line ends a sentence."""
        return True

    def _parse_sentences(self) -> Iterator[Sentence]:
        labels: list[str] = []
        sentence = Sentence(1, labels=labels)
        for line_number, line in self._numbered_lines:
            sentence.lines.append(line)
            if not line.strip():
                yield sentence
                labels = []
                sentence = Sentence(line_number + 1, labels=labels)
            elif line.startswith(_WEIGHT_PREFIX):
                sentence.weight = self._parse_number(line_number, line.removeprefix(_WEIGHT_PREFIX), line)
                if sentence.weight < 0:
                    raise self._make_error(line_number, f"a weight cannot be negative: {line[:80]!r}")
            else:
                label, *fields = line.strip(" ").split("\t")
                try:
                    features = self._parse_features(line_number, fields)
                except InputError as error:
                    self._malformed_lines.record(line_number, error.cause)
                    continue
                self._append_token(sentence, features)
                labels.append(_ESCAPE_SEQUENCE_PATTERN.sub(r"\1", label))
        yield sentence

    @classmethod
    def matches_format(cls, head_lines: list[str]) -> bool:
        """Returns whether most fields look like features. Lines of equal width could be a column file, and do not."""
        rows = [line.rstrip("\t").split("\t")[1:] for line in head_lines if line.strip()]
        fields = [field for row in rows for field in row]
        feature_count = sum("=" in field or ":" in field for field in fields)
        has_varying_width = len(set(map(len, rows))) > 1
        return has_varying_width and len(fields) > 2 * len(rows) and 2 * feature_count > len(fields)

    def _infer_layout(self, head_lines: list[str]) -> None:
        if any(map(str.strip, head_lines)) and not any("\t" in line for line in head_lines):
            cause = "the file has no tab, and in CRFsuite's format only tabs separate a label and its features"
            raise self._make_error(1, cause)

    def _parse_features(self, line_number: int, fields: list[str]) -> dict[str, float]:
        """Parses `name` and `name:value` fields. The values of a repeated name are summed."""
        features: dict[str, float] = {}
        for field in filter(None, fields):
            feature_name, _, value_text = field.partition(":")
            if "\\" in feature_name and (match := _ESCAPED_NAME_PATTERN.match(field)):
                feature_name = _ESCAPE_SEQUENCE_PATTERN.sub(r"\1", match[0])
                value_text = field[match.end() + 1 :]
            feature_value = self._parse_number(line_number, value_text, field) if value_text else 1
            features[feature_name] = features.get(feature_name, 0) + feature_value
        return features

    def _parse_number(self, line_number: int, number_text: str, field: str) -> float:
        try:
            number = float(number_text)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            cause = f"no number follows the colon in {field[:80]!r}; a colon in a name is written \\:"
            raise self._make_error(line_number, cause)
        return number
