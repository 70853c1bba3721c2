"""`dscrf speech`: trains and runs a speech recogniser and forced aligner."""

import contextlib
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import dscrf_jax
from dscrf_jax import io, ngram, plots
from dscrf_jax.cli._error_locations import locate_in_manifest
from dscrf_jax.cli._models import load_model
from dscrf_jax.cli._options import collect_settings
from dscrf_jax.cli._output import describe_manifest, format_cell, print_message, print_results, quote_value
from dscrf_jax.cli._speech_alignment import check_output_paths, write_alignments
from dscrf_jax.cli._system_options import (
    DecoderOptions,
    RecognizerSettings,
    SpeechAlignOptions,
    SpeechDecodeOptions,
    SpeechEvalOptions,
    SpeechTrainOptions,
)
from dscrf_jax.errors import InputError, format_location, locate_errors
from dscrf_jax.serialization import storage
from dscrf_jax.speech import STAGES, ForcedAligner, MissingWordsError, Recogniser

_MAX_LISTED_WORDS = 5


class _ManifestColumns(NamedTuple):
    paths: list[Path]
    transcripts: list[str]
    speakers: list[str | None]


def train_recognizer(options: SpeechTrainOptions) -> None:
    """Runs `dscrf speech train`. Finished stages are saved in `<model>.stages`, from which a killed run resumes."""
    start_time = time.perf_counter()
    storage.check_target(options.model)
    entries = _read_manifest(options.manifest, options.encoding)
    lexicon = _read_lexicon(options.lexicon, options.encoding)
    language_model = ngram.read_arpa(options.lm, options.encoding) if options.lm else None
    untranscribed_entries = []
    if options.untranscribed:
        untranscribed_entries = io.read_manifest(options.untranscribed, options.encoding, is_labeled=False)
    paths, transcripts, speakers = _get_columns(entries)
    untranscribed_columns = _get_columns(untranscribed_entries)

    word_count = sum(len(transcript.split()) for transcript in transcripts)
    print_message(f"{describe_manifest(options.manifest, entries, 'text')}, {word_count:,} words")
    print_message(f"read {options.lexicon}: {len(lexicon):,} entries")
    if options.untranscribed:
        print_message(describe_manifest(options.untranscribed, untranscribed_entries, None))

    checkpoint_directory = f"{Path(options.model).resolve()}.stages"
    settings = collect_settings(options, RecognizerSettings)
    recognizer = Recogniser(checkpoint=checkpoint_directory, verbose=True, **settings)
    with _locate_utterances(entries, untranscribed_entries):
        recognizer.fit(
            paths,
            transcripts,
            lexicon,
            speakers,
            language_model,
            untranscribed_columns.paths,
            untranscribed_columns.speakers,
        )
    recognizer.set_params(checkpoint=None, verbose=False).save(options.model)
    _remove_stage_checkpoints(Path(checkpoint_directory))

    last_stage_metrics = recognizer.history_[-1]
    if recognizer.held_out and "held_out_wer" not in last_stage_metrics:
        print_message("note: too few words to hold out, so the decoder's weights are not tuned")
    _report_unaligned_recordings(entries, recognizer.skipped_)
    _report_unrecognizable_words(recognizer)
    print_message(f"saved {options.model}")
    training_summary = {
        "utterances": len(entries) - len(recognizer.skipped_),
        "unaligned": len(recognizer.skipped_),
        **last_stage_metrics,
        "seconds": time.perf_counter() - start_time,
    }
    print_results(training_summary, options.json)
    if options.plot:
        plots.save(plots.overview(recognizer), options.plot)


def decode_recordings(options: SpeechDecodeOptions) -> None:
    """Runs `dscrf speech decode`."""
    entries = io.list_recordings(str(options.manifest or options.recordings), options.encoding, label="text")
    recognizer = _load_for_decoding(options)
    paths, _, speakers = _get_columns(entries)
    with _locate_utterances(entries):
        nbest_lists = recognizer.predict_nbest(paths, options.nbest or 1, speakers)
    best_texts = [hypotheses[0][0] for hypotheses in nbest_lists]
    if empty_hypothesis_count := best_texts.count(""):
        print_message(f"note: no word was found in {empty_hypothesis_count:,} of {len(entries):,} recordings")
    hypothesis_rows = [
        (entry.listed_path, text, score)
        for entry, hypotheses in zip(entries, nbest_lists, strict=True)
        for text, score in hypotheses
    ]
    if options.json:
        records = [{"path": path, "text": text, "score": score} for path, text, score in hypothesis_rows]
        print_results({"predictions": records}, as_json=True)
        return
    for path, text, score in hypothesis_rows:
        cells = [path, f"{score:.2f}", text] if options.nbest else [path, text]
        print(*map(format_cell, cells), sep="\t")


def evaluate_recognizer(options: SpeechEvalOptions) -> None:
    """Runs `dscrf speech eval`."""
    entries = _read_manifest(options.manifest, options.encoding)
    recognizer = _load_for_decoding(options)
    with _locate_utterances(entries):
        _report_unknown_words(recognizer, entries)
        word_errors = recognizer.errors(*_get_columns(entries))
    print_results(word_errors._asdict(), options.json)


def align_recordings(options: SpeechAlignOptions) -> None:
    """Runs `dscrf speech align`."""
    entries = _read_corpus(options) if options.corpus else _read_manifest(str(options.manifest), options.encoding)
    check_output_paths(options)
    paths, transcripts, speakers = _get_columns(entries)
    aligner = _load_aligner(options.model) if options.model else ForcedAligner()
    aligner.set_params(guess_pronunciations=options.guess_pronunciations)
    lexicon = _read_lexicon(options.lexicon, options.encoding) if options.lexicon else {}
    if options.model and lexicon:
        with locate_errors(file=options.lexicon):
            aligner.use(lexicon)
    with _locate_utterances(entries):
        if not options.model:
            aligner.fit(paths, transcripts, lexicon, speakers)
        if options.save_model:
            aligner.save(options.save_model)
            print_message(f"saved {options.save_model}")
        results = aligner.align(paths, transcripts, speakers)

    failure_causes = {index: result for index, result in enumerate(results) if isinstance(result, str)}
    _report_unaligned_recordings(entries, failure_causes)
    if failure_causes:
        print_message(f"left out {len(failure_causes)} of {len(entries)} utterances")
    write_alignments(options, entries, results)


def _read_corpus(options: SpeechAlignOptions) -> list[io.ManifestEntry]:
    """Reads the directory `--corpus`, and reports each file that has no counterpart."""
    entries, skipped_files = io.read_transcribed_directory(
        str(options.corpus), options.encoding, options.speaker_characters
    )
    for path, cause in skipped_files.items():
        print_message(f"skipped {format_cell(str(path))}: {cause}")
    speaker_count = len({entry.speaker or entry.path for entry in entries})
    print_message(
        f"read {options.corpus}: {len(entries):,} recordings, {speaker_count:,} speaker(s), "
        f"{len(skipped_files):,} file(s) skipped"
    )
    return entries


def _load_aligner(path: str) -> ForcedAligner:
    model = dscrf_jax.load(path)
    if isinstance(model, Recogniser):
        return ForcedAligner.from_recognizer(model)
    if not isinstance(model, ForcedAligner):
        raise InputError(f"the model at {path} {model.usage}")
    return model


def _read_lexicon(path: str, encoding: str) -> dict[str, list[list[str]]]:
    return io.read_lexicon(path, encoding, keep_stress=True)


def _read_manifest(path: str, encoding: str) -> list[io.ManifestEntry]:
    return io.read_manifest(path, encoding, label="text")


def _get_columns(entries: Sequence[io.ManifestEntry]) -> _ManifestColumns:
    return _ManifestColumns(
        paths=[entry.path for entry in entries],
        transcripts=[entry.label or "" for entry in entries],
        speakers=[entry.speaker for entry in entries],
    )


def _load_recognizer(model_path: str, lexicon_path: str | None, arpa_path: str | None, encoding: str) -> Recogniser:
    """Loads a recogniser, and replaces its lexicon and its language model if their paths are given."""
    lexicon = _read_lexicon(lexicon_path, encoding) if lexicon_path else None
    language_model = ngram.read_arpa(arpa_path, encoding) if arpa_path else None
    recognizer = load_model(Recogniser, model_path)
    with locate_errors(file=lexicon_path or model_path):
        return recognizer.use(lexicon, language_model)


def _load_for_decoding(options: DecoderOptions) -> Recogniser:
    recognizer = _load_recognizer(options.model, options.lexicon, options.lm, options.encoding)
    if options.lexicon or options.lm:
        _report_unrecognizable_words(recognizer)
    if options.beam is not None:
        recognizer.set_params(beam=options.beam)
    return recognizer


def _remove_stage_checkpoints(directory: Path) -> None:
    for stage_directory in directory.iterdir():
        if stage_directory.name.partition("-")[0] in STAGES and storage.exists(stage_directory):
            shutil.rmtree(stage_directory)
    with contextlib.suppress(OSError):  # The directory stays if it also holds the user's files.
        directory.rmdir()


def _report_unknown_words(recognizer: Recogniser, entries: Sequence[io.ManifestEntry]) -> None:
    """Reports reference words that the lexicon lacks. Each is a certain error."""
    transcripts = recognizer.lexicon_.tokenize_transcripts(_get_columns(entries).transcripts, strict=False)
    unknown_word_occurrences = [
        (word, entry)
        for entry, words in zip(entries, transcripts, strict=True)
        for word in words
        if word not in recognizer.lexicon_.entries
    ]
    if unknown_word_occurrences:
        first_word, first_entry = unknown_word_occurrences[0]
        first_occurrence = f"{quote_value(first_word)} in {format_location(**first_entry.location)}"
        print_message(
            f"note: {len(unknown_word_occurrences):,} word(s) of the text are not in the lexicon, "
            f"first {first_occurrence}"
        )


def _report_unrecognizable_words(recognizer: Recogniser) -> None:
    for cause, words in recognizer.unrecognisable().items():
        example_words = " ".join(map(quote_value, words[:_MAX_LISTED_WORDS]))
        if len(words) > _MAX_LISTED_WORDS:
            example_words += " ..."
        print_message(f"note: {len(words):,} word(s) {cause}, and will not be recognised: {example_words}")


def _report_unaligned_recordings(entries: Sequence[io.ManifestEntry], failure_causes: Mapping[int, str]) -> None:
    for entry_index, cause in failure_causes.items():
        entry = entries[entry_index]
        print_message(
            f"{format_location(**entry.location)}: {format_cell(entry.listed_path)} cannot be aligned: {cause}"
        )


@contextlib.contextmanager
def _locate_utterances(
    entries: Sequence[io.ManifestEntry], untranscribed_entries: Sequence[io.ManifestEntry] = ()
) -> Iterator[None]:
    """Replaces the utterance indices in errors by the lines of the manifests, or without a manifest by the paths."""
    try:
        with locate_in_manifest(entries), locate_in_manifest(untranscribed_entries, "X_unlabelled"):
            yield
    except MissingWordsError as error:
        raise InputError(error.format_words(lambda index: format_location(**entries[index].location))) from None
    except InputError as error:
        if error.sequence_index is None or error.line is not None:
            raise
        path = entries[error.sequence_index].path
        raise InputError(error.cause.removeprefix(f"{path}: "), file=path) from None
