"""`dscrf speech align` on a directory: training, TextGrids, scores, unknown words and long recordings."""

import csv
import json
from unittest import mock

import numpy as np
import pytest
import soundfile
from praatio import textgrid

from dscrf_jax.speech import _aligner_training, _bootstrap, _segmentation, _unknown_words
from tests.cli.runner import get_error, get_json_output, run_command
from tests.speech.synthetic_speech import SAMPLE_RATE, WORDS, synthesize_corpus, synthesize_utterance

CORPUS = synthesize_corpus(range(11))
SWAPPED_INDICES = {3: 40, 40: 3}


def add_stress(phones):
    return [f"{phone}1" if phone[0] in "AEI" else phone for phone in phones]


def read_tier(path, tier):
    return textgrid.openTextgrid(str(path), includeEmptyIntervals=False).getTier(tier).entries


@pytest.fixture(scope="module", autouse=True)
def use_small_sizes():
    """Each mixture size and each window size is a separate XLA compilation."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_aligner_training, "_MIXUP_SCHEDULE", (2, 2))
        patch.setattr(_aligner_training, "_BOOTSTRAP_FRAMES", 3000)
        patch.setattr(_segmentation, "_WINDOW_FRAMES", 512)
        patch.setattr(_segmentation, "_WINDOW_NODES", 256)
        patch.setattr(_bootstrap, "_BAUM_WELCH_PREFIX_FRAMES", (512,) * 5)
        patch.setattr(_bootstrap, "_VITERBI_PREFIX_FRAMES", (1000, 2000))
        yield


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    """Has a corpus with two swapped transcripts, and the outputs of one command that trains and aligns."""
    directory = tmp_path_factory.mktemp("alignment")
    for index, ((samples, sample_rate), _, speaker, _) in enumerate(zip(*CORPUS, strict=True)):
        audio_path = directory / f"corpus/speaker {speaker}/take.{index}.wav"
        audio_path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(audio_path, samples, sample_rate)
        sentence = "“{}, {}” — {}-{}.".format(*CORPUS.transcripts[SWAPPED_INDICES.get(index, index)]).title()
        audio_path.with_suffix(".lab" if index % 2 else ".txt").write_text(sentence, "utf-8")
    soundfile.write(directory / "corpus/untranscribed.wav", *CORPUS.recordings[0])
    lexicon_lines = [f"{word} {' '.join(add_stress(phones))}" for word, phones in WORDS.items()]
    (directory / "words.dic").write_text("\n".join(lexicon_lines))
    input_flags = ["--corpus", directory / "corpus", "--lexicon", directory / "words.dic"]
    output_flags = ["--textgrids", directory / "textgrids", "--save_model", directory / "model"]
    command_result = run_command("speech", "align", *input_flags, *output_flags)
    assert command_result.exit_status == 0, command_result.stderr
    (directory / "stderr").write_text(command_result.stderr, "utf-8")
    return directory


@pytest.fixture
def write_recording(tmp_path):
    """Writes a corpus of one recording of `words`, and returns the start of each word."""

    def write_files(words, text):
        samples, word_starts = synthesize_utterance(np.random.default_rng(0), words)
        soundfile.write(tmp_path / "a.flac", samples, SAMPLE_RATE)
        (tmp_path / "a.lab").write_text(text)
        return word_starts

    return write_files


def test_textgrids_have_the_relative_paths_the_word_times_and_stress_marks(workdir):
    start_errors = []
    for index, (_, words, speaker, word_starts) in enumerate(zip(*CORPUS, strict=True)):
        path = workdir / f"textgrids/speaker {speaker}/take.{index}.TextGrid"
        if index not in SWAPPED_INDICES:
            assert [word.label for word in read_tier(path, "words")] == words
            expected_phones = add_stress(phone for word in words for phone in WORDS[word])
            assert [phone.label for phone in read_tier(path, "phones")] == expected_phones
            start_errors += list(np.subtract([word.start for word in read_tier(path, "words")], word_starts))
    assert np.mean(np.abs(start_errors)) < 0.03


def test_swapped_transcripts_have_the_lowest_scores(workdir):
    rows = list(csv.DictReader((workdir / "textgrids/scores.tsv").read_text().splitlines(), delimiter="\t"))
    assert len(rows) == len(CORPUS.recordings)
    assert {row["path"] for row in rows[:2]} == {"speaker 0/take.3.wav", "speaker 6/take.40.wav"}


def test_recording_without_a_transcript_is_reported(workdir):
    assert "untranscribed.wav: there is no .lab or .txt file" in (workdir / "stderr").read_text("utf-8")


def test_unknown_words_are_guessed_or_aligned_as_spoken_noise(workdir, write_recording, tmp_path, monkeypatch):
    g2p_model = mock.Mock(**{"pronounce.return_value": [["M", "EH1", "S"]]})  # tests/speech/test_g2p.py trains one.
    monkeypatch.setattr(_unknown_words, "LetterToPhonemeModel", lambda lexicon: g2p_model)
    word_starts = write_recording(["MOSS", "SUN", "SHE", "MESS"], "Moss, 42 she Mes!")
    flags = ["--corpus", tmp_path, "--model", workdir / "model"]
    [record] = get_json_output("speech", "align", *flags, "--guessed_words", tmp_path / "new.dic")["alignments"]
    assert (tmp_path / "new.dic").read_text() == "42\tspn\nmes\tM EH1 S\n"
    assert [label for label, _, _ in record["words"]] == ["MOSS", "42", "SHE", "mes"]
    np.testing.assert_allclose([start for _, start, _ in record["words"]], word_starts, atol=0.06)
    assert f"'42', first in {tmp_path / 'a.lab'}" in get_error("speech", "align", *flags, "--noguess_pronunciations")


def test_error_in_a_directory_names_the_audio_file_once(workdir, tmp_path):
    (tmp_path / "a.lab").write_text("sun")
    (tmp_path / "a.wav").touch()
    command = ["speech", "align", "--corpus", tmp_path, "--model", workdir / "model"]
    assert f"dscrf: {tmp_path / 'a.wav'}: not readable as audio" in get_error(*command)


LONG_TRANSCRIPT = np.random.default_rng(1).choice(list(WORDS), 160).tolist()


def test_long_recording_recovers_after_untranscribed_speech(workdir, write_recording, tmp_path):
    word_starts = write_recording(LONG_TRANSCRIPT, " ".join(LONG_TRANSCRIPT[:80] + LONG_TRANSCRIPT[90:]))
    [record] = get_json_output("speech", "align", "--corpus", tmp_path, "--model", workdir / "model")["alignments"]
    starts = [start for _, start, _ in record["words"]]
    assert record["duration"] > _segmentation.MAX_UNSEGMENTED_FRAMES / 100
    np.testing.assert_allclose(starts[:75] + starts[-65:], word_starts[:75] + word_starts[-65:], atol=0.06)
    assert word_starts[80] - 3 < record["worst_time"] < word_starts[90]
    assert record["worst_score"] < 2 * record["score"]


def test_transcript_far_longer_than_its_recording_is_reported(workdir, write_recording, tmp_path):
    write_recording(LONG_TRANSCRIPT, " ".join(LONG_TRANSCRIPT * 5))
    message = get_error("speech", "align", "--corpus", tmp_path, "--model", workdir / "model")
    assert "frames are too few for its" in message


def test_training_needs_no_short_recording(workdir, write_recording, tmp_path):
    word_starts = write_recording(LONG_TRANSCRIPT, " ".join(LONG_TRANSCRIPT))
    [record] = get_json_output("speech", "align", "--corpus", tmp_path, "--lexicon", workdir / "words.dic")[
        "alignments"
    ]
    assert np.mean(np.abs(np.subtract([start for _, start, _ in record["words"]], word_starts))) < 0.03


@pytest.mark.parametrize(
    ("second_word", "expected_label", "expected_phone"), [("tor.", "tor", "T"), ("wex", "wex", "spn")]
)
def test_manifest_with_punctuation_or_an_unknown_word_is_aligned(tmp_path, second_word, expected_label, expected_phone):
    rng = np.random.default_rng(0)
    frames_by_word = {"silence": [0, 0], "blim": [9, 0], "tor": [0, 9]}
    for name, words in {"a": ["blim", "tor"], "b": ["tor", "blim"]}.items():
        means = np.repeat([frames_by_word[word] for word in ("silence", *words, "silence")], 30, 0)
        np.save(tmp_path / name, rng.normal(means))
    (tmp_path / "list.tsv").write_text(f"path\ttext\na.npy\tBlim, {second_word}\nb.npy\ttor blim\n")
    (tmp_path / "words.dic").write_text("blim B\ntor T\n")
    flags = ["--manifest", tmp_path / "list.tsv", "--lexicon", tmp_path / "words.dic", "--json"]
    output = json.loads(run_command("speech", "align", *flags).stdout)
    assert output["unaligned"] == 0
    assert [label for label, _, _ in output["alignments"][0]["words"]] == ["blim", expected_label]
    assert [label for label, _, _ in output["alignments"][0]["phones"]] == ["B", expected_phone]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lexicon words.dic", "exactly one of --corpus and --manifest"),
        ("--corpus corpus", "--lexicon is required to train"),
        ("--corpus corpus --model model --save_model new", "cannot be combined"),
        ("--corpus corpus --model model --guessed_words words.dic", "would replace a file"),
        ("--corpus corpus --model model --textgrids corpus", "not an empty directory"),
    ],
)
def test_align_rejects_invalid_flags(workdir, monkeypatch, flags, message):
    monkeypatch.chdir(workdir)
    assert message in get_error("speech", "align", *flags.split())
