"""`dscrf align`: aligns the words of parallel sentences."""

import sys
from collections.abc import Sequence

from dscrf_jax import plots, serialization, translation
from dscrf_jax.cli._models import load_model
from dscrf_jax.cli._options import collect_settings
from dscrf_jax.cli._output import print_message, print_results
from dscrf_jax.cli._system_options import AlignerSettings, AlignOptions
from dscrf_jax.errors import InputError, locate_errors
from dscrf_jax.translation import Aligner, Gold, SentenceList
from dscrf_jax.translation.alignment import Links

_PREDICTION_SETTINGS = ("decoding", "threshold", "max_length")  # These may be changed after training.


def align_sentences(options: AlignOptions) -> None:
    """Runs `dscrf align`."""
    uses_saved_model = bool(options.model and serialization.storage.exists(options.model) and not options.train)
    aligner = _create_aligner(options, uses_saved_model)
    source_sentences, target_sentences = _read_sentence_pairs(options)
    gold_links = (
        read_gold_links(options.gold, source_sentences, target_sentences, options.encoding, options.links_from_one)
        if options.gold
        else None
    )
    if options.plot and not 0 < options.plot_line <= len(source_sentences):
        raise InputError(
            f"--plot_line is {options.plot_line}, but {source_sentences.file} has {len(source_sentences):,} lines"
        )
    report_pair_counts(source_sentences, target_sentences)

    with locate_errors(file=source_sentences.file):
        links = (
            aligner.predict(source_sentences, target_sentences)
            if uses_saved_model
            else aligner.fit_predict(source_sentences, target_sentences)
        )
    if uses_saved_model:
        print_message(f"aligned with the saved model {options.model}")
    elif options.model:
        aligner.save(options.model)
        print_message(f"saved {options.model}")

    if gold_links:
        print_results(_score_annotated_pairs(links, gold_links), options.json)
    elif options.json:
        print_results({"links": links}, as_json=True)
    else:
        sys.stdout.writelines(f"{translation.format_links(pair_links)}\n" for pair_links in links)
    if options.plot:
        plotted_pair_index = options.plot_line - 1
        plotted_gold_links = (
            (gold_links.sure[plotted_pair_index], gold_links.possible[plotted_pair_index])
            if gold_links and plotted_pair_index < len(gold_links.sure)
            else ()
        )
        with locate_errors(file=source_sentences.file, line=options.plot_line):
            figure = translation.plot_alignment(
                source_sentences[plotted_pair_index],
                target_sentences[plotted_pair_index],
                links[plotted_pair_index],
                *plotted_gold_links,
            )
        plots.save(figure, options.plot)


def read_gold_links(
    path: str, source_sentences: SentenceList, target_sentences: SentenceList, encoding: str, from_one: bool
) -> Gold:
    """Reads a file of links, and checks them against the lengths of the sentences."""
    pair_lengths = list(zip(map(len, source_sentences), map(len, target_sentences), strict=True))
    return translation.read_links(path, pair_lengths, encoding, from_one)


def report_pair_counts(source_sentences: SentenceList, target_sentences: SentenceList) -> None:
    """Prints the numbers of sentence pairs and words on standard error."""
    print_message(
        f"read {len(source_sentences):,} pairs: "
        f"{sum(map(len, source_sentences)):,} source words from {source_sentences.file}, "
        f"{sum(map(len, target_sentences)):,} target words from {target_sentences.file}"
    )


def _create_aligner(options: AlignOptions, uses_saved_model: bool) -> Aligner:
    """Returns the saved aligner or a new one, with the settings of the command line."""
    settings = collect_settings(options, AlignerSettings)
    aligner = Aligner()
    if options.model and uses_saved_model:
        aligner = load_model(Aligner, options.model)
        for setting_name, value in settings.items():
            if setting_name not in _PREDICTION_SETTINGS and value != getattr(aligner, setting_name):
                raise InputError(
                    f"the model at {options.model} was trained with another --{setting_name}; --train replaces it"
                )
    elif options.model:
        serialization.storage.check_target(options.model)
    aligner.set_params(**settings).check_settings()
    return aligner


def _read_sentence_pairs(options: AlignOptions) -> tuple[SentenceList, SentenceList]:
    if options.file:
        return translation.read_joined(options.file, options.encoding)
    assert options.source and options.target  # `AlignOptions` has checked this.
    return translation.read_parallel(options.source, options.target, options.encoding)


def _score_annotated_pairs(links: Sequence[Links], gold: Gold) -> dict[str, float]:
    """Scores the pairs that have gold links. A blank last line or a gap in the pair numbers is not an annotation."""
    annotated_indices = [index for index, pair_links in enumerate(gold.possible) if pair_links]
    print_message(f"scored the {len(annotated_indices):,} of {len(links):,} pairs that have gold links")
    annotated_gold = Gold(
        [gold.sure[index] for index in annotated_indices], [gold.possible[index] for index in annotated_indices]
    )
    return translation.alignment_error([links[index] for index in annotated_indices], annotated_gold)
