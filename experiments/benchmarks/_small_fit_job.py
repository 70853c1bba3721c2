"""A user's script: reads a column file, makes feature dicts, fits a CRF, and prints the objective.

Usage: MODULE FILE, where MODULE is dscrf_jax or sklearn_crfsuite
"""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path


def extract_word_features(sentence: Sequence[Sequence[str]]) -> list[dict[str, object]]:
    """Returns typical feature dicts: the word, its suffixes and case, any other column, and those of its neighbours."""
    token_features: list[dict[str, object]] = [
        {"word": word.lower(), "title": word.istitle(), "upper": word.isupper()}
        | {f"column{index}": cell for index, cell in enumerate(other_columns)}
        for word, *other_columns in sentence
    ]
    feature_dicts = []
    for position, (word, *_) in enumerate(sentence):
        feature_dict = token_features[position] | {
            "bias": 1.0,
            "end3": word[-3:],
            "end2": word[-2:],
            "digits": word.isdigit(),
        }
        for offset in (-1, 1):
            neighbor_features = (
                token_features[position + offset] if 0 <= position + offset < len(sentence) else {"edge": True}
            )
            feature_dict |= {f"{offset:+d}:{name}": value for name, value in neighbor_features.items()}
        feature_dicts.append(feature_dict)
    return feature_dicts


def main(module_name: str, path: str) -> None:
    blocks = Path(path).read_text(encoding="utf-8").strip().split("\n\n")
    sentences = [[line.split("\t") for line in block.split("\n")] for block in blocks]
    X = [extract_word_features([row[:-1] for row in sentence]) for sentence in sentences]
    y = [[row[-1] for row in sentence] for sentence in sentences]
    crf = importlib.import_module(module_name).CRF(c2=1).fit(X, y)
    print(crf.result_.objective if module_name == "dscrf_jax" else crf.training_log_.last_iteration["loss"])


if __name__ == "__main__":
    main(*sys.argv[1:])
