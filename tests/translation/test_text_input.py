"""Text input: line endings, Unicode forms, raw text, and inputs that do not match a model."""

import contextlib
import dataclasses
import io
import os
import sys
import unicodedata

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import dscrf_jax
from dscrf_jax import Aligner, InputError, Translator, ngram, translation
from dscrf_jax.errors import DataWarning
from dscrf_jax.translation._preprocessing import Preprocessor, fit_text_tokenizer, fit_vocabulary_tokenizer
from dscrf_jax.translation._text import encode_text
from tests.translation.synthetic_corpus import generate_corpus

ACCENT_TRANSLATION_TABLE = str.maketrans("aeo", "\xe4\xe9\u1ed9")
SOURCE_LINES, TARGET_LINES = (
    [" ".join(words).translate(ACCENT_TRANSLATION_TABLE) for words in side] for side in generate_corpus(200)[:2]
)
UNKNOWN_WORDS = ["Zo\xe9", "\ud55c"]
INPUT_WORDS = [*sorted(set(" ".join(SOURCE_LINES).split())), *UNKNOWN_WORDS]
PROPERTY_SETTINGS = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=8,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
ENGLISH_TRAINING_TEXT = (
    "a dog &apos;s ball . a red-haired man . mr. lee doesn &apos;t run 3.5 km in the u.s. &quot; now &quot; ."
)
FRENCH_TRAINING_TEXT = "l&apos; homme , l&apos; \xe9t\xe9 ."


def to_nfc(text):
    return unicodedata.normalize("NFC", text)


def to_nfd(text):
    return unicodedata.normalize("NFD", text)


def train_translator(source, target):
    return Translator(longest=3, order=3, classes=3, class_order=3, beam=10, rounds=1).fit(source, target)


@pytest.fixture(scope="module")
def aligner():
    return Aligner().fit(SOURCE_LINES, TARGET_LINES)


@pytest.fixture(scope="module")
def translator():
    return train_translator(SOURCE_LINES, TARGET_LINES)


@pytest.fixture(scope="module")
def mixed_form_models():
    """An aligner and a translator whose training text has two thirds of its lines in NFD."""
    source = [to_nfd(line) if index % 3 else line for index, line in enumerate(SOURCE_LINES)]
    target = [to_nfd(line) if index % 3 else line for index, line in enumerate(TARGET_LINES)]
    return Aligner().fit(source, target), train_translator(source, target)


@pytest.fixture(scope="module")
def model_directory(aligner, translator, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    aligner.save(directory / "aligner")
    translator.save(directory / "translator")
    return directory


@contextlib.contextmanager
def pipe_to_stdin(input_bytes):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, input_bytes)
    os.close(write_descriptor)
    with io.TextIOWrapper(os.fdopen(read_descriptor, "rb")) as pipe, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(sys, "stdin", pipe)
        yield


SEPARATOR_STRATEGY = st.sampled_from([" ", "\t", "\r", " \r", "\f", "\v", "\x1c", "\x85", "\u2028", "\u2029"])
LINES_STRATEGY = st.lists(
    st.tuples(st.lists(st.sampled_from(INPUT_WORDS), max_size=3), SEPARATOR_STRATEGY), min_size=1, max_size=6
)


@pytest.mark.filterwarnings("ignore::dscrf_jax.errors.DataWarning")
@PROPERTY_SETTINGS
@given(
    lines=LINES_STRATEGY,
    line_end=st.sampled_from(["\n", "\r\n", "\r\r\n"]),
    is_keyed=st.booleans(),
    is_pipe=st.booleans(),
)
def test_commands_write_one_output_line_per_input_line(
    lines, line_end, is_keyed, is_pipe, aligner, translator, model_directory, dscrf
):
    def run_command(input_lines, *arguments):
        input_bytes = "".join(text + line_end for text in input_lines).encode()
        (model_directory / "input").write_bytes(input_bytes)
        with pipe_to_stdin(input_bytes):
            exit_status, stdout, _ = dscrf(*arguments, "-" if is_pipe else model_directory / "input")
        assert exit_status == 0
        return stdout.split("\n")

    sentences = [words for words, _ in lines]
    input_lines = [separator.join(["", *words]) for words, separator in lines]
    key_prefixes = [
        f"e\u0301 {index}\t" if is_keyed and (words or index % 2) else "" for index, words in enumerate(sentences)
    ]
    arguments = ["translate", "run", f"--model={model_directory / 'translator'}", f"--keyed={is_keyed}"]
    expected_lines = [key + text for key, text in zip(key_prefixes, translator.predict(sentences), strict=True)]
    assert run_command(map(str.__add__, key_prefixes, input_lines), *arguments) == [*expected_lines, ""]
    joined_lines = [f"{text} ||| {text}" if text else "" for text in input_lines]
    expected_lines = map(translation.format_links, aligner.predict(sentences, sentences))
    assert run_command(joined_lines, "align", f"--model={model_directory / 'aligner'}") == [*expected_lines, ""]


def test_read_parallel_ends_lines_only_at_line_feed(tmp_path):
    (tmp_path / "source").write_bytes("a \rb\r\r\n\r\r\nc\u2028d\r\r\n".encode())
    (tmp_path / "target").write_bytes(b"w\n\nx\fy \rz\n")
    parallel_text = translation.read_parallel(tmp_path / "source", tmp_path / "target")
    assert parallel_text == ([["a", "b"], [], ["c", "d"]], [["w"], [], ["x", "y", "z"]])


@PROPERTY_SETTINGS
@given(st.lists(st.tuples(st.sampled_from(INPUT_WORDS), st.booleans()), min_size=1, max_size=6))
def test_predictions_are_independent_of_unicode_form(aligner, translator, mixed_form_models, typed_words):
    words = [to_nfd(word) if is_decomposed else word for word, is_decomposed in typed_words]
    line = " ".join(words) + "!"
    [expected_translation] = translator.predict([to_nfc(line)])
    expected_links = aligner.predict([to_nfc(line)], [expected_translation])
    for tested_aligner, tested_translator in ((aligner, translator), mixed_form_models):
        [translated_text] = tested_translator.predict([line])
        assert to_nfc(translated_text) == expected_translation
        assert all(word in translated_text.split() for word in words if to_nfc(word) in UNKNOWN_WORDS)
        assert tested_aligner.predict([line], [to_nfd(expected_translation)]) == expected_links
    assert translation.translation_scores([to_nfd(expected_translation)], [expected_translation])["ter"] == 0


def test_model_with_nfd_vocabulary_reads_both_forms(translator):
    description, arrays = translator._serialize_state()
    description["tokenizers"] = None  # As after the migration from format 1.
    description["source_words"] = list(map(to_nfd, description["source_words"]))
    restored_translator = dataclasses.replace(translator)._deserialize_state(description, arrays)
    assert restored_translator.predict([to_nfd(SOURCE_LINES[0]), SOURCE_LINES[0]]) == translator.predict(
        [SOURCE_LINES[0]] * 2
    )


@pytest.mark.parametrize("is_from_vocabulary", [False, True])
@pytest.mark.parametrize(
    ("training_text", "raw_line", "expected_line"),
    [
        (ENGLISH_TRAINING_TEXT, "Mr. Lee's ball, 10.25 km.", "mr. lee &apos;s ball , 10.25 km ."),
        (
            ENGLISH_TRAINING_TEXT,
            'A "well-fed" dog doesn\u2019t run in the U.S.',
            "a &quot; well-fed &quot; dog doesn &apos;t run in the u.s.",
        ),
        (ENGLISH_TRAINING_TEXT, "(\u201cnow\u201d) <unk>", "( &quot; now &quot; ) <unk>"),
        (FRENCH_TRAINING_TEXT, "L'e\u0301te\u0301, l'arbre\xa0!", "l&apos; \xe9t\xe9 , l&apos; arbre !"),
        ("He does n't , -LRB- no -RRB- .", "He isn't (no).", "He is n't -LRB- no -RRB- ."),
        ("a well @-@ fed dog - no .", "a dog-fed dog - no.", "a dog @-@ fed dog - no ."),
        ("a street . a street . street. a .", "A street.", "a street ."),
        ("yes, a dog, a cat.", "No, a cat.", "no, a cat."),
    ],
)
def test_preprocessor_tokenizes_like_training_text(training_text, raw_line, expected_line, is_from_vocabulary):
    sentences = [training_text.split()]
    vocabulary = encode_text(sentences).vocabulary
    tokenizer = fit_vocabulary_tokenizer(vocabulary) if is_from_vocabulary else fit_text_tokenizer(sentences)
    preprocessor = Preprocessor(vocabulary, tokenizer)
    assert list(map(preprocessor.respell_word, preprocessor.tokenize(raw_line))) == expected_line.split()
    for tokenized_line in (training_text, expected_line, "etc. x/dog &apos;ll ."):
        assert preprocessor.tokenize(tokenized_line) == tokenized_line.split()


@pytest.fixture
def raw_text_paths(tmp_path):
    """The paths of the first nine source and target sentences, capitalised and with an attached full stop."""
    for file_name, lines in (("source", SOURCE_LINES), ("target", TARGET_LINES)):
        (tmp_path / file_name).write_text("".join(f"{line.capitalize()}.\n" for line in lines[:9]), "utf-8")
    return tmp_path / "source", tmp_path / "target"


def test_translate_run_tokenizes_raw_input(model_directory, raw_text_paths, dscrf):
    source_path, _ = raw_text_paths
    model_flag = f"--model={model_directory / 'translator'}"
    _, stdout, _ = dscrf("translate", "run", model_flag, "--reordering=monotone", source_path)
    expected_words = [sorted([*line.split(), "."]) for line in TARGET_LINES[:9]]
    assert [sorted(line.split()) for line in stdout.splitlines()] == expected_words


def test_translate_eval_tokenizes_raw_sources_and_references(model_directory, raw_text_paths, dscrf):
    source_path, target_path = raw_text_paths
    model_path = model_directory / "translator"
    tokenized_source = [f"{line} ." for line in SOURCE_LINES[:9]]
    tokenized_target = [f"{line} ." for line in TARGET_LINES[:9]]
    expected_bleu = dscrf_jax.load(model_path).score(tokenized_source, tokenized_target)
    flags = [f"--model={model_path}", f"--source={source_path}", f"--target={target_path}"]
    _, stdout, _ = dscrf("translate", "eval", *flags)
    assert expected_bleu > 80
    assert f"{expected_bleu:.2f}" in stdout


def test_translator_warns_once_per_cause_of_skipped_pairs():
    with pytest.warns(DataWarning) as caught_warnings:
        translator = train_translator([*SOURCE_LINES, "a", "a " * 256], [*TARGET_LINES, "", "b"])
        translator.tune([SOURCE_LINES[0], SOURCE_LINES[1]], [TARGET_LINES[0], ""])
    assert [str(record.message) for record in caught_warnings] == [
        "1 pair(s) with an empty side have no links; the first is sentence 200",
        "1 pair(s) with over 255 words on a side have no links; the first is sentence 201",
        "1 pair(s) with an empty side are left out of tuning; the first is sentence 1",
    ]


def test_swapped_languages_are_rejected(aligner, translator):
    def train_with_table(source, target):
        return Translator().fit(source, target, table=translator.table_)

    for process_parallel_text in (aligner.predict, translator.score, translator.tune, train_with_table):
        with pytest.raises(InputError, match="the source and the target are swapped"):
            process_parallel_text(TARGET_LINES, SOURCE_LINES)


def test_fit_rejects_language_model_of_other_language():
    with pytest.raises(InputError, match="the language model has 0 of the first"):
        Translator().fit(
            SOURCE_LINES, TARGET_LINES, language_model=ngram.train([line.split() for line in SOURCE_LINES])
        )
