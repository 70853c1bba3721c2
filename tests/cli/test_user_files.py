"""The tagging commands on published corpora, on annotation exports and on time series."""

import html.parser
import importlib.metadata
import json

import numpy as np
import pandas as pd
import pytest

import dscrf_jax
from dscrf_jax.cli._data import Dataset
from dscrf_jax.cli.crossval import assign_folds
from dscrf_jax.prediction import Predictor
from tests.cli.runner import get_error, get_json_output, get_output, run_command
from tests.cli.sample_data import CORPUS, format_annotated_texts, format_rows, format_sensor_table, write_corpus

LABEL_NAMES = ["O", "B-PER", "I-PER", "B-LOC"]


def write_file(path, text):
    path.write_text(text, "utf-8")
    return path


def train_model(directory, text, *flags):
    train_path = write_file(directory / "train", text)
    get_output("train", "--train", train_path, "--model", directory / "model", "--preset=linear", *flags)
    return directory / "model"


def check_score_equals_eval(model_path, path, tmp_path):
    scores = get_json_output("eval", "--model", model_path, path)
    assert (
        get_json_output("score", write_file(tmp_path / "tagged", get_output("tag", "--model", model_path, path)))
        == scores
    )
    return scores


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    return train_model(tmp_path_factory.mktemp("text"), format_annotated_texts(CORPUS))


@pytest.fixture(scope="module")
def sensor_model(tmp_path_factory):
    return train_model(tmp_path_factory.mktemp("sensors"), format_sensor_table())


def test_tag_echoes_comments_and_needs_no_second_gold_column(tmp_path):
    text = format_rows(CORPUS, "{token_id}\t{word}\t{nested}\t{label}", "#\tgazette\t[2001]\t\n")
    model_path = train_model(tmp_path, text, "--label_column=3")
    assert check_score_equals_eval(model_path, tmp_path / "train", tmp_path)["f1"] == 100
    new_path = write_file(tmp_path / "new", "# text = Zoé visits\n1\tZoé\n2\tvisits\n")
    assert get_output("tag", "--model", model_path, new_path) == "# text = Zoé visits\n1\tZoé\tB-PER\n2\tvisits\tO\n"


def test_model_keeps_the_label_names_and_the_label_key(tmp_path):
    records = [
        {
            "tokens": [word for word, _, _ in tokens],
            "tags": [0] * 4,
            "iob": [LABEL_NAMES.index(token[2]) for token in tokens],
        }
        for tokens in CORPUS
    ]
    text = "\n".join(map(json.dumps, records))
    model_path = train_model(tmp_path, text, "--label_column=iob", "--label_names", ",".join(LABEL_NAMES))
    assert check_score_equals_eval(model_path, tmp_path / "train", tmp_path)["f1"] == 100


def test_score_reads_underscore_labels_as_spans(tmp_path):
    path = write_file(tmp_path / "file", "Orla B_PER B_PER\nVenn I_PER O\nvisits O O\nTarn B_LOC B_LOC\n")
    assert get_json_output("score", path)["f1"] == 50


def test_offsets_survive_emoji_crlf_and_combining_marks(text_model, tmp_path):
    text = "👩‍👩‍👧😀\r\nin Ko\u0308ln\r\nZoe\u0301 Mu\u0308ller visits Köln"
    gold_spans = [
        {"start": text.index(name), "end": text.index(name) + len(name), "label": label}
        for name, label in [("Ko\u0308ln", "LOC"), ("Zoe\u0301 Mu\u0308ller", "PER"), ("Köln", "LOC")]
    ]
    path = write_file(tmp_path / "file", json.dumps({"id": 7, "text": text, "spans": gold_spans}))
    record = json.loads(get_output("tag", "--model", text_model, path))
    assert (record["id"], record["text"], record["gold_spans"]) == (7, text, gold_spans)
    predicted_spans = [{key: span[key] for key in ("start", "end", "label")} for span in record["spans"]]
    assert [span for span in predicted_spans if span["start"] >= text.index("in")] == gold_spans
    assert check_score_equals_eval(text_model, path, tmp_path)["recall"] == 100


def test_fit_on_raw_text_equals_the_command(text_model):
    records = list(map(json.loads, format_annotated_texts(CORPUS).splitlines()))
    texts, span_lists = [record["text"] for record in records], [record["label"] for record in records]
    tagger = dscrf_jax.DeepCRF(preset="linear").fit(texts, span_lists)
    assert [
        [[span.start, span.end, span.label] for span in spans] for spans in tagger.predict_spans(texts)
    ] == span_lists
    assert tagger.score(texts, span_lists) == 1
    for model in (tagger, dscrf_jax.load(text_model)):  # A tokenizer that is fitted to the words would keep 3.5 whole.
        assert model.pipeline_.tokenizer.split("Köln 3.5") == ["Köln", "3", ".", "5"]


def test_eval_counts_spans_that_do_not_fit_the_tokens(text_model, tmp_path):
    record = {"text": "Zoé Müller visits Köln", "label": [[0, 10, "PER"], [4, 10, "LOC"], [18, 20, "LOC"]]}
    _, output, messages = run_command(
        "eval", "--model", text_model, write_file(tmp_path / "file", json.dumps(record)), "--json"
    )
    assert (json.loads(output)["misaligned_spans"], json.loads(output)["overlapping_spans"]) == (1, 1)
    assert "LOC 'Kö' at 18-20" in messages


class PageParser(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.text += text


def test_eval_lists_errors_in_context_and_escapes_the_page(get_model, tmp_path):
    text = "Zoé N B-PER\nMüller N O\nvisits V B-<img>\nKöln N B-PER\n\n<script> N B-X\nKöln N O\n"
    arguments = ["eval", "--model", get_model("columns"), write_file(tmp_path / "file", text), "--errors"]
    results = get_json_output(*arguments, "--html", tmp_path / "errors.html")
    [type_error] = [error for error in results["errors"] if error["kind"] == "type" and error["sequence"] == 0]
    assert (type_error["line"], type_error["gold"]["text"], type_error["predicted"][0]["label"]) == (4, "Köln", "LOC")
    assert sum(results["error_counts"].values()) == len(results["errors"])
    assert "gold       [PER Zoé] Müller visits Köln\n    predicted  [PER Zoé Müller] visits Köln" in get_output(
        *arguments
    )
    page = PageParser((tmp_path / "errors.html").read_text("utf-8"))
    assert page.tags.isdisjoint({"script", "img", "link"})
    assert "<script>" in page.text and "<img>" in page.text
    assert "must be a .html file" in get_error(*arguments, "--html", tmp_path / "file")


def test_eval_partial_scores_only_what_is_known(get_model, tmp_path):
    path = write_file(tmp_path / "file", "Zoé N B-PER|B-LOC\nMüller N I-PER\nvisits V ?\nKöln N O|B-PER\n")
    scores = get_json_output("eval", "--model", get_model("columns"), path, "--partial")
    assert (scores["tokens"], round(scores["accuracy"]), scores["correct_spans"]) == (3, 67, 1)


def test_eval_names_an_unlabeled_file(get_model, tmp_path):
    assert "no labels" in get_error("eval", "--model", get_model("columns"), write_file(tmp_path / "file", "Zoé N\n"))


@pytest.mark.parametrize(("flags", "expected_decoding"), [((), None), (("--noposterior",), "viterbi")])
@pytest.mark.parametrize("command_name", ["tag", "eval"])
def test_decoding_is_the_models_unless_a_flag_is_given(
    get_model, tmp_path, monkeypatch, command_name, flags, expected_decoding
):
    model_path = get_model("columns")
    decodings = []
    monkeypatch.setattr(Predictor, "_build_gain_matrix", lambda _, decode, loss=None: decodings.append(decode))
    get_output(command_name, "--model", model_path, write_corpus(tmp_path / "file", "columns"), *flags)
    assert decodings == [expected_decoding]


def test_time_series_is_tagged_in_place_and_scored(sensor_model, tmp_path):
    table = pd.read_csv(sensor_model.parent / "train").sort_values("time", kind="stable")
    table[table.columns[::-1]].to_csv(tmp_path / "file", index=False)
    scores = check_score_equals_eval(sensor_model, tmp_path / "file", tmp_path)
    assert (scores["tokens"], scores["accuracy"]) == (71, 100)
    assert pd.read_csv(tmp_path / "tagged")["predicted"].tolist() == table["label"].fillna("sit").tolist()
    table.drop(columns="acc_y").to_csv(tmp_path / "file", index=False)
    assert "['acc_y'], which the table lacks" in get_error("tag", "--model", sensor_model, tmp_path / "file")


def test_time_series_gives_segments_probabilities_and_named_weights(sensor_model):
    path = sensor_model.parent / "train"
    header, *rows = get_output("tag", "--model", sensor_model, path, "--segments").splitlines()
    assert header == "sequence,label,first,last,confidence,start_time,end_time"
    tagger = dscrf_jax.load(sensor_model)
    probabilities = tagger.predict_proba(dscrf_jax.read_time_series(path).X)[0]
    assert rows[1] == f"s0/r0,walk,5,12,{probabilities[5:, 1].mean(dtype=float):.6g},0.5,1.1"
    np.testing.assert_allclose(probabilities.sum(1), np.ones(12), atol=1e-5)
    weights = {(weight.feature, weight.label): weight.value for weight in tagger.weights() if weight.kind == "dense"}
    assert max(weights, key=weights.get) == ("acc_x", "walk")
    assert {("acc_y is missing", "sit"), ("hand=left", "sit")} <= weights.keys()


def test_warm_start_keeps_the_encoding_of_a_table(sensor_model, tmp_path):
    write_file(tmp_path / "file", format_sensor_table().replace(",,", ",0,").replace("right", "left"))
    get_output("train", "--train", tmp_path / "file", "--warm_start", sensor_model, "--model", tmp_path / "model")
    pipelines = [dscrf_jax.load(path).pipeline_ for path in (sensor_model, tmp_path / "model")]
    assert pipelines[0].table_encoder == pipelines[1].table_encoder


def test_folds_hold_out_each_group_once():
    groups = list("abcabdeefg")
    folds = assign_folds(Dataset("file", groups, groups, [], groups=groups), 3, seed=0)
    assert sorted(index for _, test_indices in folds for index in test_indices) == list(range(10))
    for train_indices, test_indices in folds:
        assert {groups[index] for index in train_indices} == set(groups) - {groups[index] for index in test_indices}


def test_crossval_scores_only_held_out_groups(tmp_path):
    # Each of the two subjects has the opposite labels, so a model that has not seen a subject gets every step wrong.
    table = pd.read_csv(write_file(tmp_path / "file", format_sensor_table())).dropna(subset="label")
    flipped_table = table.assign(label=table["label"].map({"sit": "walk", "walk": "sit"}))
    pd.concat([table.assign(lab="a"), flipped_table.assign(lab="b")]).to_csv(tmp_path / "file", index=False)
    arguments = ["crossval", "--train", tmp_path / "file", "--preset=linear", "--group_column=lab"]
    results = get_json_output(*arguments, "--folds=2")
    assert (results["tokens"], results["accuracy"], len(results["folds"])) == (142, 0, 2)
    assert results["intervals"] == {"accuracy": {"score": 0, "low": 0, "high": 0}}
    assert "only 2 group(s)" in get_error(*arguments)


def test_version_is_printed():
    assert get_output("--version") == f"dscrf {importlib.metadata.version('dscrf-jax')}\n"
