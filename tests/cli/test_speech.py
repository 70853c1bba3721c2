"""The `dscrf speech` command, on synthetic speech. tests/speech/test_stages.py checks the individual stages."""

import json
import shutil

import numpy as np
import pytest
import soundfile

import dscrf_jax
from dscrf_jax import io, speech
from dscrf_jax.speech import _stages
from tests.speech.small_models import use_small_models
from tests.speech.synthetic_speech import WORDS, synthesize_corpus

CORPUS = synthesize_corpus(range(15))
TRAINING_ROWS = slice(0, 78)
UNTRANSCRIBED_ROWS = slice(78, 84)
TEST_ROWS = slice(84, 90)


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory):
    """Holds the audio, three manifests and a lexicon. The last training utterance is too short for its transcript."""
    directory = tmp_path_factory.mktemp("speech")
    rows = []
    for index, ((samples, sample_rate), words, speaker, _) in enumerate(zip(*CORPUS, strict=True)):
        soundfile.write(directory / f"{index}.wav", samples, sample_rate)
        rows.append(f"{index}.wav\t<s> {' '.join(words).lower()} </s>\tspeaker {speaker}")
    manifests = {
        "train.tsv": [*rows[TRAINING_ROWS], "0.wav\t" + "moss " * 40],
        "untranscribed.tsv": rows[UNTRANSCRIBED_ROWS],
        "test.tsv": rows[TEST_ROWS],
    }
    for file_name, manifest_rows in manifests.items():
        (directory / file_name).write_text("\n".join(["path\ttext\tspeaker", *manifest_rows]))
    lexicon_entries = [f"{word}  {' '.join(phones)}" for word, phones in WORDS.items()]
    lexicon_lines = [";;; a comment", *lexicon_entries, "ME(2) M IY1", "<sil> SIL", "ZOO Z UW"]
    (directory / "words.dic").write_text("\r\n".join(lexicon_lines))
    return directory


@pytest.fixture(scope="module")
def model_path(corpus_directory, tmp_path_factory):
    entries = io.read_manifest(corpus_directory / "train.tsv", label="text")[:66]
    paths, transcripts, speakers = zip(*((entry.path, entry.label, entry.speaker) for entry in entries), strict=True)
    with use_small_models():
        recognizer = speech.Recogniser(stages=[], held_out=0)
        recognizer.fit(paths, transcripts, corpus_directory / "words.dic", speakers)
    path = tmp_path_factory.mktemp("monophones") / "model"
    recognizer.save(path)
    return path


@pytest.fixture
def evaluation_flags(model_path, corpus_directory):
    return ["--model", model_path, "--manifest", corpus_directory / "test.tsv"]


@pytest.fixture
def train_on_manifest(dscrf, corpus_directory, tmp_path):
    """Writes `train.csv`, runs `train` on it, and returns the exit status and the messages."""

    def run_command(manifest_text, *flags):
        (tmp_path / "train.csv").write_text(manifest_text)
        input_flags = ["--manifest", tmp_path / "train.csv", "--lexicon", corpus_directory / "words.dic"]
        exit_status, _, stderr = dscrf("speech", "train", *input_flags, "--model", tmp_path / "model", *flags)
        return exit_status, stderr

    return run_command


def test_train_resumes_after_an_interrupt_and_reports_its_inputs(dscrf, corpus_directory, tmp_path, monkeypatch):
    command = ["speech", "train", "--model", tmp_path / "model", "--stages", "mllr", "--held_out", 0.2, "--json"]
    command += ["--manifest", corpus_directory / "train.tsv", "--lexicon", corpus_directory / "words.dic"]
    command += ["--untranscribed", corpus_directory / "untranscribed.tsv"]

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with use_small_models():
        with monkeypatch.context() as patch:
            patch.setitem(_stages.REFINEMENT_STAGES, "mllr", raise_interrupt)
            assert dscrf(*command)[0] == 130
        monkeypatch.setitem(_stages.REFINEMENT_STAGES, "untranscribed", raise_interrupt)  # It must not run again.
        exit_status, stdout, stderr = dscrf(*command)

    assert exit_status == 0
    assert stderr.count("resumed") == 2
    training_summary = json.loads(stdout)
    assert (training_summary["stage"], training_summary["unaligned"]) == ("mllr", 1)
    assert training_summary["held_out_wer"] < 15
    assert "train.tsv, line 80: 0.wav cannot be aligned" in stderr
    assert '1 word(s) have a phone that training never heard, and will not be recognised: "ZOO"' in stderr
    assert "train.tsv (columns path, text, speaker): 79 recordings, 13 speaker(s)" in stderr.partition("monophones")[0]
    assert [entry.name for entry in tmp_path.iterdir()] == ["model"]


def test_decode_prints_each_path_and_its_words(dscrf, evaluation_flags):
    _, stdout, _ = dscrf("speech", "decode", *evaluation_flags)
    paths, sentences = zip(*(line.split("\t") for line in stdout.splitlines()), strict=True)
    assert paths == tuple(f"{index}.wav" for index in range(84, 90))
    assert set(" ".join(sentences).split()) <= WORDS.keys()  # The lexicon's spelling, not that of the transcripts.
    word_errors = speech.word_errors(CORPUS.transcripts[TEST_ROWS], sentences)
    assert word_errors.wer < 15
    assert json.loads(dscrf("speech", "eval", *evaluation_flags, "--json")[1])["wer"] == pytest.approx(
        word_errors.wer, abs=0.01
    )


def test_decode_writes_a_path_with_line_breaks_as_json(dscrf, corpus_directory, model_path, tmp_path):
    shutil.copy(corpus_directory / "84.wav", tmp_path / "a\tb\u2028c.wav")
    (tmp_path / "new.csv").write_text('path,speaker\n"a\tb\u2028c.wav",x\n', "utf-8")
    [line] = dscrf("speech", "decode", "--model", model_path, "--manifest", tmp_path / "new.csv")[1].splitlines()
    assert json.loads(line.split("\t")[0]) == "a\tb\u2028c.wav"


def test_align_prints_word_starts_as_ctm(dscrf, evaluation_flags):
    ctm_rows = [line.split() for line in dscrf("speech", "align", *evaluation_flags)[1].splitlines()]
    assert [row[0] for row in ctm_rows[::4]] == list(map(str, range(84, 90)))
    word_starts = np.array([row[2] for row in ctm_rows], float)
    assert np.median(np.abs(word_starts - np.ravel(CORPUS.word_starts[TEST_ROWS]))) < 0.04


def test_align_writes_textgrids_only_to_an_empty_directory(dscrf, evaluation_flags, tmp_path):
    command = ["speech", "align", *evaluation_flags, "--textgrids", tmp_path / "textgrids"]
    assert dscrf(*command)[0] == 0
    assert f'text = "{CORPUS.transcripts[84][0]}"' in (tmp_path / "textgrids" / "84.TextGrid").read_text()
    assert "not an empty" in dscrf(*command)[2]


def test_train_error_names_the_manifest_line_and_the_path(train_on_manifest, corpus_directory, tmp_path):
    (tmp_path / "more.csv").write_text(f"path\n{corpus_directory}/1.wav\nutterance 7.wav\n")
    _, stderr = train_on_manifest(f"path,text\n{corpus_directory}/0.wav,me\n", "--untranscribed", tmp_path / "more.csv")
    assert f"more.csv, line 3: {tmp_path}/utterance 7.wav: No such file" in stderr


def test_train_checks_the_checkpoint_directory_before_reading_audio(train_on_manifest, tmp_path):
    (tmp_path / "model.stages").touch()
    _, stderr = train_on_manifest("path,text\nabsent.wav,me\n")
    assert "model.stages is a file" in stderr


def test_train_lists_all_missing_words_before_reading_audio(train_on_manifest, tmp_path):
    exit_status, stderr = train_on_manifest("path,text\nabsent.wav,me zebra\nabsent.wav,yak zebra\n")
    manifest_path = tmp_path / "train.csv"
    assert exit_status == 1
    assert f"'zebra', first in {manifest_path}, line 2\n  'yak', first in {manifest_path}, line 3" in stderr


def test_decode_accepts_a_file_or_a_directory(dscrf, corpus_directory, model_path, tmp_path):
    path = shutil.copy(corpus_directory / "84.wav", tmp_path)
    _, stdout, _ = dscrf("speech", "decode", "--model", model_path, path)
    assert stdout == f"{path}\t{dscrf_jax.load(model_path).predict([path])[0]}\n"
    assert dscrf("speech", "decode", "--model", model_path, tmp_path)[1] == stdout


def test_recognizer_aligns_punctuation_and_an_unknown_word(dscrf, corpus_directory, model_path, tmp_path):
    text = "{}, 42 {} {}.".format(*np.delete(CORPUS.transcripts[84], 1))
    (tmp_path / "new.tsv").write_text(f"path\ttext\n{corpus_directory}/84.wav\t{text}\n")
    _, stdout, _ = dscrf("speech", "align", "--model", model_path, "--manifest", tmp_path / "new.tsv")
    word_starts = [float(line.split()[2]) for line in stdout.splitlines()]
    np.testing.assert_allclose(word_starts, CORPUS.word_starts[84], atol=0.06)
