"""`dscrf translate`: trains, runs, scores and exports a phrase-based translator."""

import itertools
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from dscrf_jax import io, ngram, plots, serialization, translation
from dscrf_jax.cli._models import load_model
from dscrf_jax.cli._options import collect_settings
from dscrf_jax.cli._output import print_message, print_results
from dscrf_jax.cli._system_options import (
    SearchSettings,
    TranslateEvalOptions,
    TranslateExportOptions,
    TranslateRunOptions,
    TranslateTrainOptions,
    TranslatorSettings,
)
from dscrf_jax.cli.align import read_gold_links, report_pair_counts
from dscrf_jax.errors import InputError, locate_errors
from dscrf_jax.translation import SentenceList, Translation, Translator
from dscrf_jax.translation.alignment import Links

_LINES_PER_BATCH = 500
_LANGUAGE_SUFFIX_PATTERN = re.compile(r"\.([a-z]{2})$")


def train_translator(options: TranslateTrainOptions) -> None:
    """Runs `dscrf translate train`."""
    start_time = time.perf_counter()
    translator = Translator(**collect_settings(options, TranslatorSettings))
    translator.check_settings()
    serialization.storage.check_target(options.model)

    source_sentences, target_sentences = translation.read_parallel(options.source, options.target, options.encoding)
    dev_pairs = None
    if options.dev_source and options.dev_target:
        dev_pairs = _read_untokenized_pairs(options.dev_source, options.dev_target, options.encoding)
    links = _read_training_links(options.links, source_sentences, target_sentences, options) if options.links else None
    phrase_table = None
    if options.phrase_table:
        phrase_table = translation.read_table(options.phrase_table, options.orientations, options.encoding)
    language_model = ngram.read_arpa(options.lm, options.encoding) if options.lm else None
    report_pair_counts(source_sentences, target_sentences)
    if dev_pairs:
        dev_source, dev_target = dev_pairs
        print_message(f"read {len(dev_source):,} development pairs from {dev_source.file} and {dev_target.file}")

    languages = (
        options.source_language or _infer_language(options.source),
        options.target_language or _infer_language(options.target),
    )
    with locate_errors(file=io.get_source_name(options.target)):
        translator.fit(
            source_sentences,
            target_sentences,
            dev_pairs,
            links=links,
            table=phrase_table,
            language_model=language_model,
            raw=options.raw,
            languages=languages,
        )
    if translator.codecs_:
        print_message(f"tokenised and truecased the raw text by the rules for {' and '.join(languages)}")
    translator.save(options.model)
    training_summary: dict[str, float] = {"phrases": len(translator.table_)}
    if dev_pairs:
        print_message(f"saved {options.model}")
        training_summary["dev_bleu"] = max(translator.history_)
    else:
        print_message(f"saved {options.model}; with no --dev_source, its weights are not tuned")
    training_summary["seconds"] = time.perf_counter() - start_time
    print_results(training_summary, options.json)
    if options.plot:
        plots.save(plots.overview(translator), options.plot)


def translate_file(options: TranslateRunOptions) -> None:
    """Runs `dscrf translate run`."""
    translator = _load_translator(options.model, options)
    detokenize = bool(options.detokenize) if options.nbest else options.detokenize  # Moses's N-best lists have tokens.
    line_count = 0
    for batch in _read_batches(options.file, options.encoding):
        lines = SentenceList(batch, io.get_source_name(options.file), first_line=line_count + 1)
        line_keys = _get_keys(lines) if options.keyed else [""] * len(lines)
        sentences = lines.replace_sentences(
            line.removeprefix(line_key) for line_key, line in zip(line_keys, lines, strict=True)
        )
        nbest_lists = translator.nbest(sentences, 1 if options.nbest is None else options.nbest, detokenize)
        for line_index, (line_key, hypotheses) in enumerate(zip(line_keys, nbest_lists, strict=True), line_count):
            if options.nbest:
                sentence_id = line_key.rstrip("\t") or str(line_index)
                print(*(_format_moses_line(sentence_id, hypothesis) for hypothesis in hypotheses), sep="\n")
            else:
                print(line_key + hypotheses[0].text)
        sys.stdout.flush()
        line_count += len(lines)


def evaluate_translator(options: TranslateEvalOptions) -> None:
    """Runs `dscrf translate eval`."""
    translator = _load_translator(options.model, options)
    source_sentences, target_sentences = _read_untokenized_pairs(options.source, options.target, options.encoding)
    print_results(translator.evaluate(source_sentences, target_sentences), options.json)


def export_tables(options: TranslateExportOptions) -> None:
    """Runs `dscrf translate export`."""
    translator = load_model(Translator, options.model)
    paths = [Path(name) for name in (options.phrase_table, options.orientations, options.lm) if name]
    for index, path in enumerate(paths):
        if path.is_file() or path in paths[:index]:
            raise InputError("writing it would replace a file; choose another name", file=path)
    if options.phrase_table:
        translation.write_table(translator.table_, options.phrase_table, options.orientations)
    if options.lm:
        ngram.write_arpa(translator.language_model_, options.lm)


def _infer_language(path: str) -> str:
    """Returns the code in a name such as `train.de`, `train.de.txt` or `train.de.gz`, or else that of English."""
    match = _LANGUAGE_SUFFIX_PATTERN.search(path.removesuffix(".gz").removesuffix(".txt"))
    return match[1] if match else "en"


def _load_translator(path: str, search_settings: SearchSettings) -> Translator:
    translator = load_model(Translator, path)
    translator.set_params(**collect_settings(search_settings, SearchSettings)).check_settings()
    return translator


def _read_training_links(
    path: str, source_sentences: SentenceList, target_sentences: SentenceList, options: TranslateTrainOptions
) -> list[Links]:
    links = read_gold_links(path, source_sentences, target_sentences, options.encoding, options.links_from_one).possible
    if len(links) != len(source_sentences):
        raise InputError(
            f"the file has links for {len(links):,} pairs, but the text has {len(source_sentences):,}", file=path
        )
    return links


def _read_untokenized_pairs(source_path: str, target_path: str, encoding: str) -> tuple[SentenceList, SentenceList]:
    """Reads each sentence as one string, which the translator tokenizes."""
    source_sentences, target_sentences = translation.read_parallel(source_path, target_path, encoding)
    for sentences in (source_sentences, target_sentences):
        if not any(sentences):
            raise InputError("the file has no sentences", file=sentences.file)
    return source_sentences.replace_sentences(map(" ".join, source_sentences)), target_sentences.replace_sentences(
        map(" ".join, target_sentences)
    )


def _read_batches(path: str, encoding: str) -> Iterator[tuple[str, ...]]:
    """Yields batches of lines. A batch also ends when a pipe pauses, since its writer may be waiting for the output."""
    for _, blocks in itertools.groupby(io.stream_line_blocks(path, encoding), key=bool):
        yield from itertools.batched(itertools.chain.from_iterable(blocks), _LINES_PER_BATCH, strict=False)


def _get_keys(lines: SentenceList) -> list[str]:
    """Returns each line up to and including its first tab. A blank line has an empty key."""
    for index, line in enumerate(lines):
        if line.strip() and "\t" not in line:
            raise InputError("--keyed needs a tab between the key and the words", **lines.get_location(index))
    return [line[: line.find("\t") + 1] for line in lines]


def _format_moses_line(sentence_id: str, hypothesis: Translation) -> str:
    feature_values = " ".join(f"{name}= {value:.6g}" for name, value in hypothesis.features.items())
    return f"{sentence_id} ||| {hypothesis.text} ||| {feature_values} ||| {hypothesis.score:.6g}"
