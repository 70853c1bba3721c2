"""Phrase-based translation of Multi30k from English to German, tuned on val and scored on test_2016.

    python -m experiments.translation [--table default|heuristics|ladder|constraints] [--only PATTERN]

The heuristics and the ladder follow the tables in section 4 of Ney's lecture. Training makes no random choice, so
--seed changes nothing.
"""

import time
from collections.abc import Iterator
from typing import Any

from absl import flags

from dscrf_jax import io, plots, translation
from dscrf_jax.translation import FEATURES, Aligner, Translator
from experiments import _common

_TABLE_FLAG = flags.DEFINE_enum(
    "table", "default", ["default", "heuristics", "ladder", "constraints"], "The table to print."
)
_ROW_PATTERN_FLAG = flags.DEFINE_string("only", "", "Run only the rows whose names match this regular expression.")

# Each row adds the features with these name prefixes, and changes these settings.
_INCREMENTAL_SYSTEMS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "4-gram model, p(source phrase given target)": (
        ("language_model", "source_phrase", "copied"),
        {"order": 4, "reordering": "monotone"},
    ),
    "+ word penalty": (("word_penalty",), {}),
    "+ inverse phrase model": (("target_phrase",), {}),
    "+ phrase penalty": (("phrase_penalty",), {}),
    "+ inverse word model (noisy-or)": (("target_noisy_or",), {}),
    "+ distance-based reordering": (("distance",), {"reordering": "distance"}),
    "+ phrase orientation model": (("before", "after"), {}),
    "+ 6-gram model": ((), {"order": 6}),
    "+ other word models, phrase counts": (("source_noisy_or", "source_lexical", "target_lexical", "rare"), {}),
    "+ class model": (("class_model",), {}),
    "+ rescoring": (FEATURES, {"rescore": 100}),
}
_REORDERING_SETTINGS: dict[str, dict[str, Any]] = {
    "monotone": {"reordering": "monotone"},
    "IBM, 4": {"reordering": "ibm", "limit": 4},
    "distance, 4": {"reordering": "distance", "limit": 4},
    "ITG, 10": {"reordering": "itg", "limit": 10},
    "distance, 10": {"reordering": "distance", "limit": 10},
}
_ROW_NAMES_BY_TABLE = {
    "default": ["default"],
    "heuristics": ["union", "grow-diag-final-and", "grow-diag", "intersection"],
    "ladder": list(_INCREMENTAL_SYSTEMS),
    "constraints": list(_REORDERING_SETTINGS),
}

type _ParallelText = tuple[list[list[str]], list[list[str]]]


def _read_split(split_name: str) -> _ParallelText:
    directory = io.datasets.folder("multi30k")
    return translation.read_parallel(
        directory / f"{split_name}.lc.norm.tok.en.gz", directory / f"{split_name}.lc.norm.tok.de.gz"
    )


def _train_systems(
    row_names: list[str], source_sentences: list[list[str]], target_sentences: list[list[str]], dev_pairs: _ParallelText
) -> Iterator[tuple[str, Translator]]:
    if _TABLE_FLAG.value == "default":
        yield "default", Translator().fit(source_sentences, target_sentences, dev_pairs)
    elif _TABLE_FLAG.value == "constraints":
        translator = Translator().fit(source_sentences, target_sentences, dev_pairs)
        yield from ((row_name, translator.set_params(**_REORDERING_SETTINGS[row_name])) for row_name in row_names)
    elif _TABLE_FLAG.value == "heuristics":
        aligner = Aligner().fit(source_sentences, target_sentences)
        for row_name in row_names:
            yield (
                row_name,
                Translator().fit(
                    source_sentences,
                    target_sentences,
                    dev_pairs,
                    links=aligner.set_params(decoding=row_name).predict(source_sentences, target_sentences),
                ),
            )
    else:
        links = Aligner().fit_predict(source_sentences, target_sentences)
        settings: dict[str, Any] = {}
        feature_prefixes: tuple[str, ...] = ()
        for row_name, (new_prefixes, setting_overrides) in _INCREMENTAL_SYSTEMS.items():
            feature_prefixes += new_prefixes
            settings |= setting_overrides
            if row_name in row_names:
                features = tuple(feature for feature in FEATURES if feature.startswith(feature_prefixes))
                yield (
                    row_name,
                    Translator(features=features, **settings).fit(
                        source_sentences, target_sentences, dev_pairs, links=links
                    ),
                )


def main() -> None:
    row_names = _common.select_names(_ROW_PATTERN_FLAG, _ROW_NAMES_BY_TABLE[_TABLE_FLAG.value])
    train_pairs, dev_pairs, test_pairs = map(_read_split, ("train", "val", "test_2016_flickr"))
    _common.print_header(
        "System", "Phrases", "Val BLEU", "Test BLEU", "Test TER", "Seconds to train", "Sentences per second"
    )
    start_time = time.perf_counter()
    for row_name, translator in _train_systems(row_names, train_pairs[0], train_pairs[1], dev_pairs):
        training_end_time = time.perf_counter()
        translations = translator.predict(test_pairs[0])
        sentences_per_second = len(translations) / (time.perf_counter() - training_end_time)
        scores = translator.score(*dev_pairs), *translation.translation_scores(translations, test_pairs[1]).values()
        _common.print_row(
            row_name,
            f"{len(translator.table_):,}",
            *scores,
            round(training_end_time - start_time),
            round(sentences_per_second),
        )
        _common.save_plot(row_name, plots.overview, translator)
        start_time = time.perf_counter()


if __name__ == "__main__":
    _common.run_main(main)
