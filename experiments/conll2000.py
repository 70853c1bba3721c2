"""Chunking on CoNLL-2000: the models of CRFsuite and CRF++, and the presets with the default text features."""

import itertools

import jax
import numpy as np
from absl import flags

from dscrf_jax import CRF, DeepCRF, metrics, read_template
from dscrf_jax.estimators import PRESETS
from dscrf_jax.io import datasets
from dscrf_jax.io.datasets import Split
from experiments import _common

PUBLISHED_F1_BY_SYSTEM = {
    "crfsuite": "93.56",
    "crf++": "93.74, at objective 9042.07 with 1,679,700 weights",
    "deep": "95.06 (NCRF++)",
}

_SYSTEMS_FLAG = flags.DEFINE_list(
    "systems", ["crfsuite", "crf++", *PRESETS], "crfsuite, crf++, a preset, span-ends or second-order."
)
_DEV_FLAG = flags.DEFINE_bool("dev", False, "Score on the last fifth of the training set instead of the test set.")


def create_tagger(system_name: str) -> CRF | DeepCRF:
    template = read_template(datasets.folder("crfpp_examples") / "chunking/template")
    if system_name == "crfsuite":
        return CRF(features=template)
    if system_name == "crf++":  # crf_learn -c 1 -f 3
        return CRF(features=template, c2=0.5, min_freq=3, all_possible_states=True, all_possible_transitions=True)
    if system_name in PRESETS:
        return DeepCRF(features="text", preset=system_name)
    return DeepCRF(features="text", preset="linear", span_ends=system_name == "span-ends")


def convert_to_second_order(train_split: Split) -> tuple[Split, set[tuple[str, str]]]:
    """A second-order chain is a first-order one over pairs of labels, where neighbouring pairs must agree."""
    y = [
        [f"{previous_label} {label}" for previous_label, label in itertools.pairwise(["O", *labels])]
        for labels in train_split.y
    ]
    label_pairs = set(metrics.flatten(y))
    return Split(train_split.X, y), {
        (previous_pair, pair)
        for previous_pair in label_pairs
        for pair in label_pairs
        if previous_pair.split()[1] == pair.split()[0]
    }


def main() -> None:
    system_names = _common.select_names(_SYSTEMS_FLAG, ["crfsuite", "crf++", *PRESETS, "span-ends", "second-order"])
    splits = datasets.load("conll2000")
    train_split, test_split = (
        _common.split_train_dev(splits["train"]) if _DEV_FLAG.value else (splits["train"], splits["test"])
    )
    _common.print_header("system", "F1", "accuracy", "objective", "weights", "seconds", "published F1")
    for system_name in system_names:
        tagger = create_tagger(system_name).set_params(random_state=_common.get_seed())
        system_train_split = train_split
        if system_name == "second-order":
            system_train_split, allowed_transitions = convert_to_second_order(train_split)
            tagger.set_params(constraints=allowed_transitions)
        tagger, training_seconds = _common.fit_or_restore(
            f"conll2000-{system_name}",
            tagger,
            system_train_split,
            test_split if system_train_split is train_split else None,
        )
        scores = metrics.report(
            test_split.y, [[label.split()[-1] for label in labels] for labels in tagger.predict(test_split.X)]
        )
        weight_count = sum(int(np.count_nonzero(array)) for array in jax.tree.leaves(tagger.params_))
        result_cells = (
            scores["f1"],
            scores["accuracy"],
            tagger.result_.objective,
            f"{weight_count:,}",
            round(training_seconds),
        )
        _common.print_row(system_name, *result_cells, PUBLISHED_F1_BY_SYSTEM.get(system_name, ""))


if __name__ == "__main__":
    _common.run_main(main)
