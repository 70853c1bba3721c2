"""Variants of the hidden layer on the OCR letters, and pre-training with few labels. Both test on fold 1."""

from typing import Any

import numpy as np
from absl import flags

from dscrf_jax import DeepCRF, LayerSpec
from dscrf_jax.io import datasets
from dscrf_jax.io.datasets import Split
from dscrf_jax.training import Pretraining
from experiments import _common

TOP_LAYER = LayerSpec(chain=True)
SINGLE_SOFTMAX = LayerSpec(states=128)
GROUPED_SOFTMAX = LayerSpec(states=4, groups=32)
SETTINGS_BY_VARIANT: dict[str, dict[str, Any]] = {
    "one softmax of 128 states": {"layers": [SINGLE_SOFTMAX, TOP_LAYER]},
    "the same, passing logs": {"layers": [LayerSpec(states=128, log=True), TOP_LAYER]},
    "32 groups of 4 states": {"layers": [GROUPED_SOFTMAX, TOP_LAYER]},
    "the same, without dropout": {"layers": [GROUPED_SOFTMAX, TOP_LAYER], "dropout": 0, "input_dropout": 0},
    "the same, with a window of ±2": {"layers": [GROUPED_SOFTMAX, LayerSpec(chain=True, posterior_window=2)]},
}
INITIALIZATIONS: dict[str, Pretraining | bool] = {
    "random": False,
    "k-means": Pretraining(epochs=0),
    "alternating entropies": Pretraining(k_means=False),
}
EPOCHS_BY_LABELED_PERCENT = {1: 100, 10: 50, 100: 20}
# The number of hidden layers, and whether each layer reads the observations and all layers below it, as in the paper.
STACK_SHAPES = ((1, True), (2, True), (4, True), (2, False), (3, False), (4, False))

_TABLES_FLAG = flags.DEFINE_list("tables", None, "The tables to print, of layers and labels; by default both.")
_PERCENTS_FLAG = flags.DEFINE_list("percents", ["1", "10"], "The labeled percentages of the words, of 1, 10 and 100.")


def measure_error(
    model_name: str,
    train_split: Split,
    test_split: Split,
    settings: dict[str, Any],
    unlabeled_sequences: list[np.ndarray] | None = None,
) -> float:
    estimator = DeepCRF(learning_rate=0.01, epochs=20, random_state=_common.get_seed()).set_params(**settings)
    tagger, _ = _common.fit_or_restore(model_name, estimator, train_split, test_split, X_unlabelled=unlabeled_sequences)
    return 100 * (1 - tagger.score(test_split.X, test_split.y))


def build_stack(hidden_layer_count: int, is_tandem: bool) -> list[LayerSpec]:
    connections: dict[str, Any] = {} if is_tandem else {"observations": False, "reach": 1}
    upper_layers = [LayerSpec(states=64, **connections)] * (hidden_layer_count - 1)
    return [LayerSpec(states=64), *upper_layers, LayerSpec(chain=True, **connections)]


def print_pretraining_table(train_split: Split, test_split: Split, labeled_percents: list[int]) -> None:
    _common.print_header("labeled", "hidden layers of 64 states", "tandem", *INITIALIZATIONS)
    example_order = np.random.default_rng(_common.get_seed()).permutation(len(train_split))
    for percent in labeled_percents:
        labeled_split, unlabeled_split = map(
            train_split.take, np.split(example_order, [len(train_split) * percent // 100])
        )
        linear_settings = {"preset": "linear", "epochs": 0, "learning_rate": None}
        linear_error = measure_error(f"labels-{percent}-linear", labeled_split, test_split, linear_settings)
        _common.print_row(f"{percent}%", 0, "", linear_error, "", "")
        for layer_count, is_tandem in STACK_SHAPES:
            settings = {"layers": build_stack(layer_count, is_tandem), "epochs": EPOCHS_BY_LABELED_PERCENT[percent]}
            error_rates = [
                measure_error(
                    f"labels-{percent}-{layer_count}{'-tandem' if is_tandem else ''}-{index}",
                    labeled_split,
                    test_split,
                    settings | {"pretrain": pretraining},
                    unlabeled_split.X if pretraining else None,
                )
                for index, pretraining in enumerate(INITIALIZATIONS.values())
            ]
            _common.print_row(f"{percent}%", layer_count, "yes" if is_tandem else "no", *error_rates)


def main() -> None:
    table_names = _common.select_names(_TABLES_FLAG, ("layers", "labels"))
    labeled_percents = list(map(int, _common.select_names(_PERCENTS_FLAG, EPOCHS_BY_LABELED_PERCENT)))
    train_split, test_split = datasets.leave_out(datasets.load("ocr_letters"), "1")
    if "layers" in table_names:
        _common.print_header("hidden layer, trained jointly", "letter error")
        for index, (variant_name, settings) in enumerate(SETTINGS_BY_VARIANT.items()):
            _common.print_row(variant_name, measure_error(f"variant-{index}", train_split, test_split, settings))
    if "labels" in table_names:
        print_pretraining_table(train_split, test_split, labeled_percents)


if __name__ == "__main__":
    _common.run_main(main)
