"""Query tagging, citation fields and parts of speech, beside a tuned CRFsuite that is given the same features."""

import statistics
import tempfile
import time

from absl import flags

from dscrf_jax import DeepCRF, metrics
from dscrf_jax.estimators import PRESETS
from dscrf_jax.features import fit_pipeline
from dscrf_jax.io import datasets
from dscrf_jax.io.datasets import Split
from experiments import _common

PUBLISHED_SCORE_BY_DATASET = {
    "mit_restaurant": "79.84 (BiLSTM-CRF with GloVe)",
    "mit_movie_eng": "87.61 (the same)",
    "atis": "95.74 (the same)",
    "cora_citations": "",
    "ud_english_partut": "",
}
PEER_PENALTY_GRID = ((0, 1.0), (0, 0.1), (0, 0.01), (0.1, 0.1), (0.05, 0.01))
PEER_ITERATIONS = 150

_DATASETS_FLAG = flags.DEFINE_list("sets", list(PUBLISHED_SCORE_BY_DATASET), "The data sets.")
_SYSTEMS_FLAG = flags.DEFINE_list("systems", ["crfsuite", "linear", "deep"], "crfsuite, and presets.")


def compute_score(test_split: Split, predicted_labels: list[list[str]]) -> float:
    """Returns span F1, or accuracy where labels are not spans."""
    scores = metrics.report(test_split.y, predicted_labels)
    return scores.get("f1", scores["accuracy"])


def run_crfsuite(train_split: Split, test_split: Split, c1: float, c2: float) -> float:
    import pycrfsuite

    pipeline, _ = fit_pipeline(train_split.X, "text")

    def convert_to_crfsuite_input(split: Split) -> list[list[list[str]]]:
        token_attribute_ids = iter(pipeline.encode(split.X).ids.tolist())  # type: ignore[union-attr]
        return [
            [
                ["bias", *(str(attribute_id) for attribute_id in next(token_attribute_ids) if attribute_id >= 0)]
                for _ in sequence
            ]
            for sequence in split.X
        ]

    settings = {"c1": c1, "c2": c2, "max_iterations": PEER_ITERATIONS, "feature.possible_transitions": True}
    trainer = pycrfsuite.Trainer(params=settings, verbose=False)
    tagger = pycrfsuite.Tagger()
    for sequence, labels in zip(convert_to_crfsuite_input(train_split), train_split.y, strict=True):
        trainer.append(sequence, labels)
    with tempfile.TemporaryDirectory() as directory:
        trainer.train(f"{directory}/model")
        tagger.open(f"{directory}/model")
        return compute_score(test_split, [tagger.tag(sequence) for sequence in convert_to_crfsuite_input(test_split)])


def run_tuned_crfsuite(train_split: Split, dev_split: Split | None, test_split: Split) -> tuple[float, float]:
    """Returns the test score with the penalties that do best on development data, and the seconds of the search."""
    start_time = time.perf_counter()
    tuning_split, validation_split = (train_split, dev_split) if dev_split else _common.split_train_dev(train_split)
    best_penalties = max(
        PEER_PENALTY_GRID, key=lambda penalties: run_crfsuite(tuning_split, validation_split, *penalties)
    )
    return run_crfsuite(train_split, test_split, *best_penalties), time.perf_counter() - start_time


def main() -> None:
    dataset_names = _common.select_names(_DATASETS_FLAG, PUBLISHED_SCORE_BY_DATASET)
    system_names = _common.select_names(_SYSTEMS_FLAG, ["crfsuite", *PRESETS])
    _common.print_header("set", "system", "F1 or accuracy", "seconds", "published")
    for dataset_name in dataset_names:
        splits = datasets.load(dataset_name)
        train_test_pairs = (
            [(splits["train"], splits["test"])]
            if "test" in splits
            else [datasets.leave_out(splits, fold) for fold in splits]
        )
        for system_name in system_names:
            fold_results = []
            for fold, (train_split, test_split) in enumerate(train_test_pairs):
                if system_name == "crfsuite":
                    fold_results.append(run_tuned_crfsuite(train_split, splits.get("dev"), test_split))
                else:
                    tagger, seconds = _common.fit_or_restore(
                        f"{dataset_name}-{system_name}-{fold}",
                        DeepCRF(preset=system_name, features="text", random_state=_common.get_seed()),
                        train_split,
                        test_split,
                    )
                    fold_results.append((compute_score(test_split, tagger.predict(test_split.X)), seconds))
            mean_score, seconds = map(statistics.fmean, zip(*fold_results, strict=True))
            _common.print_row(
                dataset_name, system_name, mean_score, round(seconds), PUBLISHED_SCORE_BY_DATASET[dataset_name]
            )


if __name__ == "__main__":
    _common.run_main(main)
