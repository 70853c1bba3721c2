"""The equivalent of `dscrf train` with a template, by python-crfsuite.

Usage: FILE TEMPLATE MODEL PARAMETERS-AS-JSON
"""

import json
import sys
from pathlib import Path

import pycrfsuite

from experiments.benchmarks._crfsuite_tagger import compile_template


def train_model(path: str, template_path: str, model_path: str, parameters_json: str) -> None:
    extract_features = compile_template(Path(template_path).read_text())
    trainer = pycrfsuite.Trainer(params=json.loads(parameters_json), verbose=False)
    for sentence_text in Path(path).read_text().strip().split("\n\n"):
        rows = list(map(str.split, sentence_text.split("\n")))
        trainer.append(extract_features(rows), [row[-1] for row in rows])
    trainer.train(model_path)
    last_iteration = trainer.logparser.last_iteration
    print(json.dumps({"objective": last_iteration["loss"], "iterations": last_iteration["num"]}))


if __name__ == "__main__":
    train_model(*sys.argv[1:])
