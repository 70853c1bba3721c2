"""`dscrf tag`."""

import csv
import io
import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dscrf_jax
from tests.cli.runner import get_error, get_output, run_command, start_command, wait_for_exit
from tests.cli.sample_data import CORPUS, LAYOUTS, format_rows, write_corpus
from tests.cli.strategies import corpora, property_settings

ALL_OUTPUT_FLAGS = ["--confidence", "--marginals", "--spans", "--probability", "--entropy", "--nbest=2", "--samples=1"]


@pytest.fixture(scope="module")
def tag_text(get_model, tmp_path_factory):
    """Returns a function that tags a text with the model of a layout, and returns the output."""
    path = tmp_path_factory.mktemp("tag") / "input"

    def run_tag(layout_name, input_text, *flags):
        path.write_bytes(input_text.encode())
        return get_output("tag", "--model", get_model(layout_name), path, *flags)

    return run_tag


@pytest.mark.parametrize(
    ("layout_name", "row_format"),
    [
        ("columns", "{word} {pos}"),
        ("columns", "{word} {pos} {label}"),
        ("label first, with pos", "{word} {pos}"),
        ("label first, with pos", "{label} {word} {pos}"),
    ],
)
def test_tag_appends_the_label_with_or_without_a_gold_column(tag_text, layout_name, row_format):
    assert tag_text(layout_name, format_rows(CORPUS, row_format)) == format_rows(CORPUS, row_format + " {label}")


@pytest.mark.parametrize("layout_name", ["crfsuite", "table, with pos", "jsonl"])
def test_tag_keeps_each_input_line(tag_text, layout_name):
    input_text = LAYOUTS[layout_name].format_corpus([[("Ada", "N", "B-PER"), ("visits", "V", "O")]] * 2)
    for input_line, output_line in zip(
        input_text.splitlines(), tag_text(layout_name, input_text).splitlines(), strict=True
    ):
        assert output_line.startswith(input_line.rstrip("}"))
        assert (output_line == input_line) == (input_line == "")


def test_table_columns_are_matched_by_name(tag_text):
    output = tag_text("table, with pos", 'pos;note;word;sentence\nN;"a;b";Zoé;1\nN;;Müller;1\nV;;visits;2\n')
    rows = list(csv.reader(io.StringIO(output), delimiter=";"))
    assert [row[-1] for row in rows] == ["predicted", "B-PER", "I-PER", "O"]
    assert rows[1][1] == "a;b"


def test_table_output_escapes_a_label_that_is_a_spreadsheet_formula(tmp_path):
    corpus = [[(word, pos, label.replace("B-LOC", "=1+1")) for word, pos, label in tokens] for tokens in CORPUS]
    path = write_corpus(tmp_path / "train", "table", corpus)
    get_output("train", "--train", path, "--model", tmp_path / "model")
    assert get_output("tag", "--model", tmp_path / "model", path).splitlines()[4] == "1,=1+1,Köln,'=1+1"


def test_conllu_labels_fill_the_trained_column(tag_text):
    expected_output = "# text\n1-2\tx" + "\t_" * 8 + "\n" + LAYOUTS["conllu"].format_corpus(CORPUS)
    input_text = expected_output.replace("\tB-PER\t", "\t_\t")
    assert tag_text("conllu", input_text) == expected_output
    first_token = tag_text("conllu", input_text, "--confidence").splitlines()[2].split("\t")
    assert first_token[9].startswith("Confidence=0.9")


def test_extra_outputs_match_the_estimator_in_json_and_in_columns(tag_text, get_model):
    input_text = "Zoé N ?\nMüller N B-LOC|O\n"
    tagger = dscrf_jax.load(get_model("columns"))
    [expected_paths] = tagger.predict_nbest([[["Zoé", "N"], ["Müller", "N"]]], 2, [{1: {"B-LOC", "O"}}])
    best_labels, best_probability = expected_paths[0]

    prediction = json.loads(tag_text("columns", input_text, *ALL_OUTPUT_FLAGS, "--pinned", "--json"))
    assert [(path["labels"], path["probability"]) for path in prediction["nbest"]] == expected_paths
    assert prediction["probability"] == pytest.approx(best_probability, rel=1e-4)

    cells = tag_text("columns", input_text, *ALL_OUTPUT_FLAGS, "--pinned").splitlines()[1].split()
    assert len(cells) == 17
    assert cells[3] == best_labels[1]
    assert float(cells[4]) == pytest.approx(prediction["confidence"][1], rel=1e-4)


def test_raw_text_spans_have_character_offsets(tag_text):
    output = tag_text("jsonl", "Zoé Müller visits Köln\n\n", "--format=text", "--spans")
    sentence, empty_sentence = map(json.loads, output.splitlines())
    assert [(span["start"], span["text"]) for span in sentence["spans"]] == [(0, "Zoé Müller"), (18, "Köln")]
    assert empty_sentence["predicted"] == []


@pytest.mark.parametrize("layout_name", ["columns", "table", "crfsuite"])
@property_settings
@given(
    corpus=corpora,
    line_end=st.sampled_from(["\r\n", "\r\r\n", "\r", "\n\r"]),
    normal_form=st.sampled_from(["NFD", "NFC"]),
)
def test_tag_is_independent_of_line_ends_and_normal_form(tag_text, layout_name, corpus, line_end, normal_form):
    input_text = LAYOUTS[layout_name].format_corpus(corpus)
    expected_output = unicodedata.normalize(normal_form, tag_text(layout_name, input_text, "--confidence"))
    assert (
        tag_text(layout_name, unicodedata.normalize(normal_form, input_text).replace("\n", line_end), "--confidence")
        == expected_output
    )


@property_settings
@given(st.lists(st.text("Zoé in.\r\u2028\x0c\x85", max_size=6), min_size=1, max_size=4))
def test_raw_text_gives_one_output_line_per_input_line(tag_text, lines):
    output = tag_text("jsonl", "".join(f"{line}\n" for line in lines), "--format=text")
    assert [json.loads(line)["text"] for line in output.splitlines()] == [line.rstrip("\r") for line in lines]


@pytest.mark.parametrize(
    ("layout_name", "input_text", "flags", "expected_message"),
    [
        ("table, with pos", "word,sentence\nthe,1\n", [], "column 'pos'"),
        ("columns", "sid,word\n1,a\n", [], "trained on 2"),
        ("columns", "visits V O\nMüller N I-PER\n", ["--pinned"], "line 2: the constraints and pins allow no"),
    ],
)
def test_tag_rejects_invalid_input(get_model, tmp_path, layout_name, input_text, flags, expected_message):
    (tmp_path / "input").write_text(input_text, "utf-8")
    assert expected_message in get_error("tag", "--model", get_model(layout_name), tmp_path / "input", *flags)


def test_tag_rejects_a_missing_model(tmp_path):
    assert "no model at" in get_error("tag", "--model", tmp_path / "model", tmp_path / "input")


def test_tag_prints_a_full_batch_before_it_reads_on(get_model, tmp_path, monkeypatch):
    monkeypatch.setattr("dscrf_jax.cli.tag._FIRST_BATCH_TOKENS", 4)
    path = tmp_path / "input"
    path.write_text(format_rows(CORPUS * 100, "{word} {pos}") + "three more columns here\n", "utf-8")
    command_result = run_command("tag", "--model", get_model("columns"), path)
    assert command_result.exit_status == 1
    assert command_result.stdout.startswith(format_rows(CORPUS, "{word} {pos} {label}"))


def test_tag_prints_each_sentence_when_a_pipe_pauses(get_model):
    with start_command("tag", "--model", get_model("jsonl")) as process:
        # The second write ends inside a sentence, which must not delay the one before it.
        for input_text, expected_line in [
            ("Zoé\n\n", "Zoé\tB-PER\n"),
            ("Köln\n\nvis", "Köln\tB-LOC\n"),
            ("its\n\n", "visits\tO\n"),
        ]:
            process.stdin.write(input_text)
            process.stdin.flush()
            assert [process.stdout.readline(), process.stdout.readline()] == [expected_line, "\n"]
        wait_for_exit(process)
