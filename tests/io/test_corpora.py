"""Tables, JSON Lines, CRFsuite's format, and the errors of every format."""

import gzip
import io
import random

import pycrfsuite
import pytest

from dscrf_jax import DscrfError, InputError, limits, read_corpus, read_template
from dscrf_jax.features import fit_pipeline
from dscrf_jax.io import FORMATS, read_crfpp_model, read_crfsuite_model, read_manifest, read_wapiti_model

EXPECTED_TOKENS = [[["Ada"], [","], ['"']], [["New York"]]]
EXPECTED_LABELS = [["B", "O", "O"], ["B"]]
TABLE_TEXT = 'sentence_id,word,tag\n1,Ada,B\n1,",",O\n1,"""",O\n2,New York,B\n'
JSON_LINES = '{"tokens": ["Ada", ",", "\\""], "tags": ["B", "O", "O"]}\n{"tokens": ["New York"], "tags": ["B"]}\n'
CONLLU_TEXT = "# text\n1-2\tdu" + "\t_" * 8 + "\n1\tde\t_\tADP" + "\t_" * 6 + "\n"
CRFSUITE_TEXT = "@weight:2.5\nA\\:1\tw=a\\:b\tn:-1.5\tn:1\tc\\\\:2\td\\e\t\nB\n\n@\tx:\n"
TEMPLATE_TEXT = 'U0:%x[-1,0]/%suffix2[0,0]\n*1:%t[@1,0,"^\\u.*$"]%M[0,0,"a?"]\nB\n'
CRFPP_MODEL_TEXT = "version: 100\ncost-factor: 1\nmaxid: 2\nxsize: 1\n\nA\n\nU:%x[0,0]\nB\n\n0 B\n1 U:a\n\n0.5\n1\n"
SPECIAL_BYTES = [*(bytes([byte]) for byte in b'\t\n\r ,;:"\\[]{}%*?#@-0\0\xff'), b"", b"null", b"1e999", b"9" * 30]
MUTATIONS_PER_FILE = 400


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@pytest.mark.parametrize(
    "text",
    [
        TABLE_TEXT,
        "\ufeffMy corpus\r\n\r\n" + TABLE_TEXT.replace("\n", "\r\n") + ",,\r\n",
        TABLE_TEXT.replace("\n1,", "\n\n1,"),
        'Tag;Token;Sentence #;\nB;Ada;Sentence: 1\nO;,;\nO;"""";\nB;New York;Sentence: 2\n',
        '\tid\tword\tlabel\n0\t7\tAda\tB\n1\t7\t,\tO\n2\t7\t"\tO\n3\t8\tNew York\tB\n',
        'id\tword\tlabel\n1\tAda\tB\n2\t,\tO\n3\t"\tO\n\n1\tNew York\tB\n',
        'sent_id,word,tag_id,tag\n1,Ada,0,B\n1,",",1,O\n1,"""",1,O\n2,New York,0,B\n',
        JSON_LINES,
        "\n" + JSON_LINES.replace("tags", "ner_tags").replace("\n", "\r\n\r\n"),
    ],
)
def test_read_corpus_accepts_common_table_and_json_dialects(monkeypatch, text):
    for file_bytes in (text.encode(), gzip.compress(text.encode())):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(file_bytes))))
        assert read_corpus("-") == (EXPECTED_TOKENS, EXPECTED_LABELS, [1, 1])


def test_table_id_column_that_numbers_tokens_does_not_end_sentences(tmp_path):
    (tmp_path / "file").write_text("id,word,tag\n1,Hi,O\n\n1,Ada,B\n2,sings,O\n")
    assert read_corpus(tmp_path / "file")[1] == [["O"], ["B", "O"]]


@pytest.mark.parametrize(
    "text",
    [
        "sentence_id,seq,word,tag\n1,1,a,X\n1,2,b,Y\n2,1,c,X\n",
        "line,sentence_id,word,tag\n1,1,a,X\n2,1,b,Y\n2,2,c,X\n",
        "seq_id,line,word,tag\n1,1,a,X\n1,2,b,Y\n2,3,c,X\n",
        "doc_id,sent_id,word,tag\n1,1,a,X\n1,1,b,Y\n2,1,c,X\n",
        "seq,word,tag\n1,a,X\n2,b,Y\n\n1,c,X\n",
    ],
)
def test_table_prefers_sentence_ids_to_token_numbers(path, text):
    path.write_text(text)
    assert read_corpus(path)[:2] == ([[["a"], ["b"]], [["c"]]], [["X", "Y"], ["X"]])


def test_table_keeps_quoted_line_breaks_and_literal_quotes(path):
    path.write_text('sentence_id,word,note,tag\n1,Ada,"two\n\nlines",B\n1,",,O\n1,sings,,O\n1,",,O\n')
    assert read_corpus(path)[:2] == ([[["Ada"], ['"'], ["sings"], ['"']]], [["B", "O", "O", "O"]])


def test_crfsuite_reader_parses_escapes_values_and_weights(tmp_path):
    (tmp_path / "file").write_text(CRFSUITE_TEXT)
    expected_features = [[{"w=a:b": 1, "n": -0.5, "c\\": 2, "d\\e": 1}, {}], [{"x": 1}]]
    assert read_corpus(tmp_path / "file", "crfsuite") == (expected_features, [["A:1", "B"], ["@"]], [2.5, 1])


@pytest.mark.parametrize(
    ("file_name", "text", "error_pattern"),
    [
        ("a.csv", "1,Ada,B\n", "no header"),
        ("a", TABLE_TEXT + "2,1,5,O\n", "line 6: 4 cells under a header of 3"),
        ("a", TABLE_TEXT + "2,,O\n", "line 6: the word is empty"),
        ("a", JSON_LINES + '{"tokens": ["a"], "tags": []}', "line 3: 1 tokens need as many tags"),
        ("a", JSON_LINES + '{"tokens": ["a"]}', "line 3: there are no labels"),
        ("a", CONLLU_TEXT + "\n2" + "\t_" * 9, "line 5: a sentence begins with ID '2'"),
        ("a", "text,label\nAda sings,B O\n", "line 2: each row seems to hold a sentence"),
        ("a", "turn,word,tag\n" + "1,a,O\n" * 301, "no column is named sentence_id"),
        ("a.jsonl", "{\n}", "line 1: not JSON"),
        ("a.crfsuite", "A\tw:a\n", "line 1: no number follows the colon"),
        ("a.crfsuite", "A w=a\n", "only tabs"),
        ("a", "a B\n" + "b" * 200 + " I", "line 2: the line is over the limit of 100 characters"),
        ("a", "\n" + "a B\n" * 6, "line 2: the sequence is over the limit of 5 tokens"),
    ],
)
def test_read_corpus_locates_malformed_input(tmp_path, monkeypatch, file_name, text, error_pattern):
    monkeypatch.setattr(limits, "MAX_LINE_CHARACTERS", 100)
    monkeypatch.setattr(limits, "MAX_SEQUENCE_TOKENS", 5)
    (tmp_path / file_name).write_text(text)
    with pytest.raises(InputError, match=error_pattern):
        read_corpus(tmp_path / file_name)


@pytest.mark.parametrize(
    ("text", "error_pattern"),
    [
        ("id,text\n1,find a cheap place\n2,sushi open late\n", "each row seems to hold a sentence"),
        ("id,text\n1,我想找一家便宜的餐厅\n2,寿司店开到很晚吗\n", "each row seems to hold a sentence"),
        ("seq,word,tag\n1,a,X\n2,b,Y\n1,c,X\n", "'seq' numbers the tokens"),
        ('{"sentences": [["Ada", "sings"]]}\n', "expected one object per line"),
        ('[\n  {\n    "tokens": ["a"]\n  },\n]\n', "line 5: not JSON"),
        ('{"tokens": [' + '{"a": ' * 200 + "1" + "}" * 200 + '], "tags": ["X"]}\n', "nested deeper"),
        ("sid,word,tag\n1,a,X\n2,c,X\n1,b,Y\n", "line 4: the rows of sentence 1 are not adjacent"),
        ("sid,token_id,word,tag\n1,1,a,X\n1,10,c,X\n1,2,b,Y\n", "line 4: token 2 follows token 10"),
        ("sid,word,tag,ner\n1,Ada,N,B-PER\n1,sings,V,O\n", "ambiguous: column tag .* or column ner"),
        ('{"tokens": ["Ada"], "tags": ["N"], "ner_tags": ["B-PER"]}\n', "'tags' or 'ner_tags'"),
        ("Ada B-PER\n\nLee I-PER\n\n" * 4, "a blank line follows every token"),
        ("TOKEN OUTER INNER\nAda B-PER O\nLee I-PER B-LOC\n", "ambiguous: column outer .* or column inner"),
        ("1 Ada B-PER O\n2 Lee I-PER B-LOC\n", "ambiguous: column 2 .* or column 3"),
        ("1 Ada B-PER - -\n2 Lee I-PER - -\n", "ambiguous: column 2 .* or column 4"),
        ("sid,word,outer,inner\n1,Ada,B-PER,O\n1,Lee,I-PER,B-LOC\n", "ambiguous: column outer .* or column inner"),
    ],
)
def test_read_corpus_rejects_an_ambiguous_layout(path, text, error_pattern):
    path.write_text(text)
    with pytest.raises(InputError, match=error_pattern):
        read_corpus(path)


def mutate_bytes(rng, file_bytes):
    """Replaces up to four short ranges by special bytes, or by a suffix of the data."""
    for _ in range(rng.randint(1, 4)):
        offset = rng.randrange(len(file_bytes) + 1)
        suffix = file_bytes[rng.randrange(len(file_bytes) + 1) :]
        file_bytes = (
            file_bytes[:offset] + rng.choice([*SPECIAL_BYTES, suffix]) + file_bytes[offset + rng.randrange(4) :]
        )
    return file_bytes


@pytest.mark.filterwarnings("ignore::dscrf_jax.errors.DataWarning")
def test_readers_raise_only_dscrf_errors_on_mutated_files(path):
    trainer = pycrfsuite.Trainer(verbose=False)
    trainer.append([["a"], ["b"]], ["A", "B"])
    trainer.train(str(path))
    reader_cases = [
        *((text.encode(), read_corpus) for text in (TABLE_TEXT, JSON_LINES, CONLLU_TEXT, "a DT B\nb NN I\n\nc V O\n")),
        *(
            (JSON_LINES.encode(), lambda path, format_name=format_name: read_corpus(path, format_name))
            for format_name in FORMATS
        ),
        (b'[["Ada sings", {"entities": [[0, 3, "PER"]]}], {"text": "a", "spans": []}]', read_corpus),
        (b'{"data": {"text": "a"}, "annotations": [{"result": [{"type": "labels", "value": {}}]}]}', read_corpus),
        (b"trial,time,x,kind,label\n1,0,1.5,a,sit\n1,1,,b,run\n2,0,2,a,\n", read_corpus),
        (b"# global.columns = ID FORM NE\n# text = a\n1\ta\tB-X\n2\tb\tO\n", read_corpus),
        (b"#mdl#2#1\n#rdr#1/1/0\n9:u:%x[0,0],\n#qrk#1\n1:O,\n#qrk#1\n3:u:a,\n0=0x1p+0\n", read_wapiti_model),
        (CRFSUITE_TEXT.encode(), lambda path: read_corpus(path, "crfsuite")),
        (TEMPLATE_TEXT.encode(), lambda path: fit_pipeline([["Ab", "c"]], read_template(path))),
        (b'path,label,speaker\n"a,b.wav",x,1\n', read_manifest),
        (CRFPP_MODEL_TEXT.encode(), read_crfpp_model),
        (path.read_bytes(), read_crfsuite_model),
    ]
    rng = random.Random(0)
    error_count = 0
    for file_bytes, read_file in reader_cases * MUTATIONS_PER_FILE:
        path.write_bytes(mutate_bytes(rng, file_bytes))
        try:
            read_file(path)
        except DscrfError:
            error_count += 1
    assert 0 < error_count < MUTATIONS_PER_FILE * len(reader_cases)
