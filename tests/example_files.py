"""Synthetic files with the names that the commands in the manual use."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import sklearn_crfsuite
import soundfile
from PIL import Image

from tests.cli.sample_data import (
    DIGIT_IMAGES,
    DIGIT_LABELS,
    encode_idx,
    format_annotated_texts,
    format_rows,
    format_sensor_table,
    synthesize_sweep,
)
from tests.speech.synthetic_speech import SAMPLE_RATE, WORDS, synthesize_utterance
from tests.translation.synthetic_corpus import generate_corpus


def write_example_files(sentences):
    """Writes every file to the working directory. `sentences` is the fixture of that name."""
    rng = np.random.default_rng(0)
    _write_tagging_files(sentences)
    _write_guide_files(sentences)
    _write_clips(rng)
    _write_speech_corpus(rng)
    _write_parallel_text()
    _write_images()


def _write_lines(file_name, *lines):
    Path(file_name).write_text("".join(f"{line}\n" for line in lines))


def _write_tagging_files(sentences):
    labeled_text = format_rows(sentences, "{word} {pos} {label}")
    for split_name in ("train", "dev", "test"):
        Path(f"{split_name}.txt").write_text(labeled_text)
    Path("new.txt").write_text(format_rows(sentences, "{word} {pos}"))
    Path("corpus.txt.gz").write_bytes(gzip.compress(labeled_text.encode()))
    sklearn_crfsuite.CRF(model_filename="old.crfsuite").fit([[["a"], ["b"]]], [["X", "Y"]])
    crfpp_sections = ["version: 100\ncost-factor: 1\nmaxid: 2\nxsize: 1", "X\nY", "U0:%x[0,0]", "0 U0:a", "1\n0"]
    Path("crfpp-model.txt").write_text("\n\n".join(crfpp_sections))


def _write_guide_files(sentences):
    Path("published.tsv").write_text(format_rows(sentences, "{token_id}\t{word}\t{label}\t{nested}", "# id = 1\n"))
    label_names = ["O", "B-NP", "I-NP", "B-VP"]
    Path("names.txt").write_text("\n".join(label_names))
    records = [
        {"tokens": [word for word, _, _ in tokens], "ner_tags": [label_names.index(label) for _, _, label in tokens]}
        for tokens in sentences
    ]
    _write_lines("integer-tags.jsonl", *map(json.dumps, records))
    Path("export.jsonl").write_text(format_annotated_texts(sentences))
    Path("held-out.jsonl").write_text(format_annotated_texts(sentences))
    _write_lines("new-texts.jsonl", *(json.dumps({"text": " ".join(record["tokens"])}) for record in records))
    Path("sensors.csv").write_text(format_sensor_table())
    Path("new-sensors.csv").write_text(format_sensor_table())
    # Each half has the shape of sensors.csv, so two folds need no compilation of their own.
    Path("study.csv").write_text(format_sensor_table() + re.sub(r",s(\d)", r",t\1", format_sensor_table()))
    Path("gestures.csv").write_text(format_sensor_table(has_one_label_per_recording=True))


def _write_clips(rng):
    manifest_rows = []
    for index, direction in enumerate(["rising", "falling"] * 9):
        soundfile.write(f"clip-{index}.wav", synthesize_sweep(direction, SAMPLE_RATE, rng), SAMPLE_RATE)
        manifest_rows.append(f"clip-{index}.wav,{direction}")
    _write_lines("clips.csv", "path,label", *manifest_rows[:12])
    _write_lines("new-clips.csv", "path,label", *manifest_rows[12:])


def _write_speech_corpus(rng):
    manifest_rows = []
    for index in range(18):
        words = rng.choice(list(WORDS), 4).tolist()
        samples, _ = synthesize_utterance(rng, words, speaker=index // 4)
        soundfile.write(f"utterance-{index}.wav", samples, SAMPLE_RATE)
        corpus_path = Path(f"corpus/speaker-{index // 4}/{index}.wav")
        corpus_path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(corpus_path, samples, SAMPLE_RATE)
        corpus_path.with_suffix(".lab").write_text(f"{' '.join(words).capitalize()}.")
        manifest_rows.append(f"utterance-{index}.wav\t{' '.join(words)}\tspeaker {index // 4}")
    for split_name, split_rows in {
        "train": manifest_rows[:16],
        "test": manifest_rows[16:],
        "new": manifest_rows[16:],
    }.items():
        _write_lines(f"{split_name}.tsv", "path\ttext\tspeaker", *split_rows)
    _write_lines("words.dic", *(" ".join([word, *phones]) for word, phones in WORDS.items()))


def _write_parallel_text():
    source_sentences, target_sentences, links = generate_corpus(120)
    source_lines = list(map(" ".join, source_sentences))
    target_lines = list(map(" ".join, target_sentences))
    for split_name, line_range in {"train": slice(100), "val": slice(100, 110), "test": slice(110, None)}.items():
        _write_lines(f"{split_name}.en", *source_lines[line_range])
        _write_lines(f"{split_name}.de", *target_lines[line_range])
    _write_lines("raw.en", *(f"{line.capitalize()}." for line in source_lines[:100]))
    _write_lines("raw.de", *(f"{line.capitalize()}." for line in target_lines[:100]))
    joined_lines = list(map(" ||| ".join, zip(source_lines, target_lines, strict=True)))
    _write_lines("pairs.txt", *joined_lines[:100])
    _write_lines("new-pairs.txt", *joined_lines[100:])
    _write_lines("gold.txt", *(" ".join(f"{i}-{j}" for i, j in pair_links) for pair_links in links[:10]))


def _write_images():
    manifest_rows = []
    for index in range(50):
        file_name = "seven.png" if index == 7 else f"{index}.png"
        Image.fromarray(DIGIT_IMAGES[index]).save(file_name)
        manifest_rows.append(f"{file_name},{DIGIT_LABELS[index]}")
    _write_lines("scans.csv", "path,label", *manifest_rows[:40])
    _write_lines("new-scans.csv", "path,label", *manifest_rows[40:])
    Path("t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(encode_idx(DIGIT_IMAGES[50:60])))
    Path("t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(encode_idx(DIGIT_LABELS[50:60])))
