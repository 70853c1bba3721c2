"""Small corpora, recordings and images for the tests of the command and of the manual."""

import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits

DIGIT_IMAGES = (load_digits().images * 15).astype(np.uint8)
DIGIT_LABELS = load_digits().target

# A token is a word, a part of speech and a label. Most tests train on this corpus, and so share compiled programs.
TOKENS = [
    ("Zoé", "N", "B-PER"),
    ("Müller", "N", "I-PER"),
    ("visits", "V", "O"),
    ("Köln", "N", "B-LOC"),
    ("in", "P", "O"),
]
CORPUS = [TOKENS[:4], [TOKENS[4], TOKENS[3], TOKENS[0], TOKENS[2]]] * 2


class Layout(NamedTuple):
    """A way to write a corpus to a file, with the flags that `dscrf train` and `dscrf tag | dscrf score` need."""

    format_corpus: Callable
    train_flags: tuple = ()
    tag_flags: tuple = ()


def format_rows(corpus, row_format, header="", sentence_end="\n"):
    """Formats one line per token. `{nested}` is a second layer of span labels."""
    corpus_text = header
    for sentence_id, sentence in enumerate(corpus, 1):
        for token_id, (word, pos, label) in enumerate(sentence, 1):
            nested_label = "B-LOC" if token_id == 2 else "O"
            row = row_format.format(
                sentence_id=sentence_id, token_id=token_id, word=word, pos=pos, label=label, nested=nested_label
            )
            corpus_text += f"{row}\n"
        corpus_text += sentence_end
    return corpus_text


def format_json_lines(corpus):
    records = [
        {"id": 7, "tokens": [word for word, _, _ in sentence], "tags": [label for _, _, label in sentence]}
        for sentence in corpus
    ]
    return "".join(f"{json.dumps(record)}\n\n" for record in records)


def create_formatter(row_format, header=""):
    """Returns a `Layout.format_corpus`. A table, which has a header, has no blank line after a sentence."""
    return lambda corpus: format_rows(corpus, row_format, header, sentence_end="" if header else "\n")


LAYOUTS = {
    "columns": Layout(create_formatter("{word} {pos} {label}")),
    "label first": Layout(create_formatter("{label}\t{word}"), ("--label_column=0",)),
    "label first, with pos": Layout(create_formatter("{label} {word} {pos}"), ("--label_column=0",)),
    "two label columns": Layout(create_formatter("{token_id}\t{word}\t{label}\t{nested}"), ("--label_column=2",)),
    "dash last": Layout(create_formatter("{word} {label} -"), ("--label_column=1", "--feature_columns=0")),
    "table": Layout(create_formatter("{sentence_id},{label},{word}", "sid,tag,word\n")),
    "table, with pos": Layout(create_formatter("{sentence_id},{label},{word},{pos}", "Sentence,Tag,Word,POS\n")),
    "table, two labels": Layout(
        create_formatter("{sentence_id},{word},{label},{nested}", "sid,word,outer,tag\n"), ("--label_column=outer",)
    ),
    "jsonl": Layout(format_json_lines),
    "crfsuite": Layout(create_formatter("{label}\tw={word}\tp={pos}"), ("--format=crfsuite",)),
    "conllu": Layout(create_formatter("{token_id}\t{word}\t_\t{label}" + "\t_" * 6), tag_flags=("--json",)),
}


def write_corpus(path, layout_name, corpus=CORPUS):
    path.write_text(LAYOUTS[layout_name].format_corpus(corpus), "utf-8")
    return path


def format_annotated_texts(corpus):
    """Returns doccano's JSON Lines for sentences whose tokens start with a word and end with a BIO label."""
    lines = []
    for index, sentence in enumerate(corpus):
        text = ""
        spans = []
        for word, *_, label in sentence:
            if label.startswith("B-"):
                spans.append([len(text), None, label[2:]])
            text += f"{word} "
            if label != "O":
                spans[-1][1] = len(text) - 1
        lines.append(json.dumps({"text": text.strip(), "label": spans, "document": index // 2}))
    return "".join(f"{line}\n" for line in lines)


def format_sensor_table(has_one_label_per_recording=False):
    """Returns a CSV file of 3 subjects with 2 recordings of 12 steps each. Two values and one label are missing."""
    rng = np.random.default_rng(0)
    lines = ["recording,subject,time,acc_x,acc_y,hand,label"]
    for recording_index in range(6):
        for step in range(12):
            is_walking = recording_index % 2 if has_one_label_per_recording else step >= 5
            acc_x, acc_y = (f"{value:.2f}" for value in rng.normal([2 * is_walking, 0], 0.2))
            cells = [f"r{recording_index}", f"s{recording_index // 2}", f"{step / 10}", acc_x]
            cells += ["" if step == 3 and recording_index % 4 == 0 else acc_y, ["left", "right"][step % 2]]
            cells.append("" if (recording_index, step) == (0, 1) else ["sit", "walk"][is_walking])
            lines.append(",".join(cells))
    return "".join(f"{line}\n" for line in lines)


def synthesize_sweep(direction, sample_rate, rng):
    """Returns half a second of a harmonic tone whose pitch is `"rising"` or `"falling"`."""
    times = np.arange(sample_rate // 2) / sample_rate
    octaves_per_second = 2 if direction == "rising" else -1
    pitch = rng.uniform(180, 220) * 2 ** (times * octaves_per_second)
    phase = 2 * np.pi * np.cumsum(pitch) / sample_rate
    tone = sum(0.05 * np.sin(harmonic * phase) for harmonic in range(1, 7))
    return tone + 0.002 * rng.normal(size=len(times))


def encode_idx(array):
    """Returns the bytes of an IDX file of unsigned bytes."""
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()
