"""Raw text with character offsets, in the export formats of annotation tools."""

import json

import pytest

from dscrf_jax import DataWarning, InputError, read_corpus

pytestmark = pytest.mark.filterwarnings("error::dscrf_jax.errors.DscrfWarning")

TEXT = "Orla Venn visits Tarn"
SPANS = [(0, 9, "PER"), (17, 21, "LOC")]
EXPECTED_LABELS = ["B-PER", "I-PER", "O", "B-LOC"]
SPAN_OBJECTS = [{"start": start, "end": end, "label": label} for start, end, label in SPANS]
LABEL_STUDIO_VALUES = [
    {"start": start, "end": end, "text": TEXT[start:end], "labels": [label]} for start, end, label in SPANS
]


def create_annotation(values, **fields):
    results = [{"from_name": "label", "to_name": "text", "type": "labels", "value": value} for value in values]
    return {"result": [*results, {"type": "relation"}, {"type": "choices", "value": {"choices": ["a"]}}], **fields}


EXPORTS = {
    "doccano": {"id": 1, "text": TEXT, "label": SPANS, "Comments": []},
    "doccano, key data": {"data": TEXT, "label": SPANS},
    "doccano, relations": {
        "text": TEXT,
        "entities": [{"start_offset": start, "end_offset": end, "label": label} for start, end, label in SPANS],
        "relations": [],
    },
    "Label Studio": [{"data": {"review": TEXT}, "annotations": [create_annotation(LABEL_STUDIO_VALUES)]}],
    "Label Studio, JSON-MIN": [{"text": TEXT, "my_tag": LABEL_STUDIO_VALUES, "annotation_id": 3}],
    "Prodigy": {
        "text": TEXT,
        "tokens": [{"text": TEXT, "start": 0, "end": 21}],
        "spans": SPAN_OBJECTS,
        "answer": "accept",
    },
    "spaCy, pairs": [[TEXT, {"entities": SPANS}]],
    "spaCy, Doc.to_json": {"text": TEXT, "ents": SPAN_OBJECTS, "tokens": [{"id": 0, "start": 0, "end": 4}]},
}


@pytest.fixture
def read_records(tmp_path):
    def read_labels(*records, **keywords):
        (tmp_path / "export").write_text("\n".join(map(json.dumps, records)))
        return read_corpus(tmp_path / "export", **keywords)[1]

    return read_labels


@pytest.mark.parametrize("export_name", EXPORTS)
def test_export_gives_bio_labels(read_records, export_name):
    assert read_records(EXPORTS[export_name]) == [EXPECTED_LABELS]


@pytest.mark.parametrize(
    ("spans", "message", "expected_labels"),
    [
        (
            [(1, 7, "PER")],
            r"1 span\(s\) start or end inside a token.*line 1, PER 'rla Ve'",
            ["B-PER", "I-PER", "O", "O"],
        ),
        ([(5, 9, "LOC"), *SPANS], r"1 span\(s\) share a token.*LOC 'Venn' at 5-9", EXPECTED_LABELS),
        ([(4, 5, "X"), (2, 2, "X"), *SPANS], r"2 span\(s\) contain no token", EXPECTED_LABELS),
    ],
)
def test_spans_that_do_not_fit_the_tokens_are_counted_and_shown(read_records, spans, message, expected_labels):
    with pytest.warns(DataWarning, match=message):
        assert read_records({"text": TEXT, "label": spans}) == [expected_labels]


def test_white_space_and_duplicates_need_no_warning(read_records):
    assert read_records({"text": TEXT, "label": [(0, 10, "PER"), (16, 21, "LOC"), (16, 21, "LOC")]}) == [
        EXPECTED_LABELS
    ]


@pytest.mark.parametrize(("prefix", "offset"), [("😀😀 ", 5), ("a\r\nb\r\n", 4), ("😀😀\r\n", 5)])
@pytest.mark.parametrize("recorded_text", [None, "Tarn"])
def test_browser_offsets_are_converted(read_records, prefix, offset, recorded_text):
    span = {"start": offset, "end": offset + 4, "label": "LOC", "text": recorded_text}
    with pytest.warns(DataWarning, match="count an emoji twice or CRLF once"):
        assert read_records({"text": f"{prefix}Tarn sleeps", "spans": [span]}) == [["O", "O", "B-LOC", "O"]]


def test_script_without_spaces_has_a_boundary_at_every_grapheme(read_records):
    assert read_records({"text": "ไปตากกัน", "label": [(2, 5, "LOC")]}) == [
        ["O", "O", "B-LOC", "I-LOC", "I-LOC", "O", "O"]
    ]


@pytest.mark.parametrize(
    ("span", "message"),
    [
        ([17, 40, "LOC"], "line 1: the span 17-40 is not within the text's 21 characters"),
        ({"start": 0, "end": 4, "label": "PER", "text": "Venn"}, "selects 'Orla', not 'Venn'"),
        ([0, 4], "a span needs an integer start and end, and a label"),
    ],
)
def test_invalid_span_is_an_error(read_records, span, message):
    with pytest.raises(InputError, match=message):
        read_records({"text": TEXT, "label": [span]})


def test_rejected_prodigy_texts_are_left_out(read_records):
    with pytest.warns(DataWarning, match=r"line 2: left out 1 text\(s\) that are rejected"):
        labels = read_records({"text": "a", "answer": "accept"}, {"text": TEXT, "spans": SPANS, "answer": "reject"})
    assert labels == [["O"]]


def test_label_studio_reads_the_ground_truth_and_leaves_out_cancelled_tasks(read_records):
    tasks = [
        {"data": {"text": TEXT}, "annotations": [create_annotation(LABEL_STUDIO_VALUES, ground_truth=True), {}]},
        {"data": {"text": TEXT}, "annotations": [{"result": [], "was_cancelled": True}]},
        {"data": {"text": TEXT}, "annotations": [], "predictions": [create_annotation(LABEL_STUDIO_VALUES)]},
    ]
    with pytest.warns(DataWarning, match="left out 2 text"), pytest.warns(DataWarning, match="several annotations"):
        assert read_records(tasks) == [EXPECTED_LABELS]


def test_text_without_spans_has_no_labels(read_records):
    with pytest.raises(InputError, match="there are no labels"):
        read_records({"text": TEXT, "label": ["positive"]})


def test_json_min_leaves_out_unannotated_tasks_and_earlier_annotations(read_records):
    records = [
        {"id": 1, "text": TEXT, "label": LABEL_STUDIO_VALUES, "annotation_id": 8},
        {"id": 1, "text": TEXT, "label": LABEL_STUDIO_VALUES[:1], "annotation_id": 7},
        {"id": 2, "text": TEXT, "annotation_id": None},
        {"id": 3, "text": "hums", "annotation_id": 9},
    ]
    with pytest.warns(DataWarning, match="1 text.*not annotated"), pytest.warns(DataWarning, match="1 text.*earlier"):
        assert read_records(records) == [EXPECTED_LABELS, ["O"]]


def test_json_min_reads_every_labels_tag_unless_one_is_selected(read_records):
    record = {"text": TEXT, "authors": [{"name": "a"}], "annotation_id": 1}
    record |= {"people": LABEL_STUDIO_VALUES[:1], "places": LABEL_STUDIO_VALUES[1:]}
    assert read_records([record]) == [EXPECTED_LABELS]
    assert read_records([record], label_column="places") == [["O", "O", "O", "B-LOC"]]


@pytest.mark.parametrize("export_name", ["Label Studio", "Label Studio, JSON-MIN", "Prodigy"])
def test_label_key_without_spans_causes_a_warning(read_records, export_name):
    with pytest.warns(DataWarning, match="no text has a span under 'typo'"):
        read_records(EXPORTS[export_name], label_column="typo")


def test_text_is_found_beside_metadata(read_records):
    task = {"data": {"Text": TEXT, "source": "a"}, "annotations": [create_annotation(LABEL_STUDIO_VALUES)]}
    assert read_records(task, {"text": TEXT, "label": SPANS, "data": {"source": "a"}}) == [EXPECTED_LABELS] * 2
