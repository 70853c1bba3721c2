"""The equivalent of `dscrf tag` by python-crfsuite, with a template's features made in Python.

Usage: FILE TEMPLATE MODEL. Like a user's script, it imports neither NumPy nor this library.
"""

import functools
import operator
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import pycrfsuite

_MACRO_PATTERN = re.compile(r"%([a-z]+)(\d?)\[(-?\d+),(\d+)\]")

type FeatureFunction = Callable[[Sequence[Sequence[str]]], list[tuple[str, ...]]]


@functools.cache
def _compute_shape(word: str) -> str:
    character_classes = "".join(
        "X" if letter.isupper() else "x" if letter.islower() else "d" if letter.isdigit() else letter for letter in word
    )
    return re.sub(r"(.)\1\1+", r"\1\1", character_classes)


def _apply_view(view: str, affix_length: str, words: Sequence[str]) -> Sequence[str]:
    if view == "x":
        return words
    if view == "shape":
        return list(map(_compute_shape, words))
    if view == "lower":
        return list(map(str.lower, words))
    affix_slice = slice(int(affix_length)) if view == "prefix" else slice(-int(affix_length), None)
    return list(map(operator.itemgetter(affix_slice), map(str.lower, words)))


def compile_template(template_text: str) -> FeatureFunction:
    """Returns a function from the tokens of an ASCII sentence to the attribute names of each token."""
    lines = [line for line in template_text.splitlines() if line.startswith("U")]
    format_strings = [_MACRO_PATTERN.sub("%s", line) for line in lines]
    macro_lists = [
        [((view, length, int(column)), int(row)) for view, length, row, column in _MACRO_PATTERN.findall(line)]
        for line in lines
    ]
    view_keys = {view_key for macros in macro_lists for view_key, _ in macros}
    padding = max(abs(row) for macros in macro_lists for _, row in macros)
    left_padding = [f"_B{row}" for row in range(-padding, 0)]
    right_padding = [f"_B+{row + 1}" for row in range(padding)]

    def extract_features(tokens: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
        columns = list(zip(*tokens, strict=True))
        padded_views = {
            (view, length, column): [*left_padding, *_apply_view(view, length, columns[column]), *right_padding]
            for view, length, column in view_keys
        }
        name_columns = []
        for format_string, macros in zip(format_strings, macro_lists, strict=True):
            value_columns = [padded_views[key][padding + row : padding + row + len(tokens)] for key, row in macros]
            name_columns.append([format_string % values for values in zip(*value_columns, strict=True)])
        return list(zip(*name_columns, strict=True))

    return extract_features


def tag_file(path: str, template_path: str, model_path: str) -> None:
    extract_features = compile_template(Path(template_path).read_text())
    tagger = pycrfsuite.Tagger()
    tagger.open(model_path)
    for sentence_text in Path(path).read_text().strip().split("\n\n"):
        lines = sentence_text.split("\n")
        labels = tagger.tag(extract_features(list(map(str.split, lines))))
        sys.stdout.write("\n".join(map(" ".join, zip(lines, labels, strict=True))) + "\n\n")


if __name__ == "__main__":
    tag_file(*sys.argv[1:])
