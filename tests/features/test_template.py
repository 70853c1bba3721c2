"""Templates in the languages of CRF++ and Wapiti, the default text features, and gazetteers."""

import collections
import itertools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dscrf_jax import Gazetteer, InputError, Template
from dscrf_jax.features import Pipeline, _patterns, fit_pipeline
from tests.features.helpers import decode_features, decode_names, load_format_1_record

REGEX_BY_WAPITI_ATOM = {"a": "a", "b": "b", ".": ".", r"\d": "[1]", r"\D": "[^1]", r"\$": r"\$", r"\u": "(?:(?!))"}
SHORT_WORDS = ["".join(word) for length in range(5) for word in itertools.product("ab1$", repeat=length)]


def count_reference_attributes(template_lines, sentence, position):
    """Counts the attributes of one token, by substituting each macro as CRF++ does."""

    def substitute_macro(match):
        index = position + int(match[1])
        if index < 0:
            return f"_B{index}"
        if index >= len(sentence):
            return f"_B+{index - len(sentence) + 1}"
        return sentence[index][int(match[2])]

    return dict(collections.Counter(re.sub(r"%x\[(-?\d),(\d)\]", substitute_macro, line) for line in template_lines))


def expand_first_token(template):
    pipeline, _ = fit_pipeline([["Ab", "#c"]], template)
    return decode_names(pipeline, pipeline.encode([["Ab", "#c"]]))[0]


def test_template_expansion_matches_per_token_reference():
    template_lines = ["U0:%x[-2,0]", "U1:%x[0,0]/%x[1,1]", "U:%x[3,1]", "U:%x[-1,1]", "Ubias", "U2:%x[0,1]%x[0,0]{}"]
    rng = np.random.default_rng(0)
    corpus = [rng.choice(["a", "a/", "/a", "%s", "_B-1"], (length, 2)).tolist() for length in rng.integers(0, 7, 50)]
    pipeline, frames = fit_pipeline(corpus, Template("\n".join(["# comment", *template_lines, "", "B"])))
    expected_features = [
        count_reference_attributes(template_lines, sentence, index)
        for sentence in corpus
        for index in range(len(sentence))
    ]
    assert decode_features(pipeline, frames) == expected_features
    assert decode_features(pipeline, pipeline.encode(corpus)) == expected_features
    assert len(set(pipeline.attributes)) == len(pipeline.attributes)


@pytest.mark.parametrize(
    ("template_text", "message"),
    [
        ("U0:%x[0,0]\nX1:%x[0,0]", "line 2: a template line must start"),
        ("U0:%x[0]", "line 1: a macro"),
        ("U0:%y[0,0]", "line 1: a macro"),
        ("U0:%x[101,0]", "line 1: the row of a macro must be from -100 to 100, got 101"),
        ('u:%t[0,0,"a**"]', "nothing to repeat"),
        ("u:%m[0,0]", "line 1: a macro"),
        ("B", "no U line"),
        ("U0:%x[0,0]\nU1:%x[0,2]", "line 2: column 2 does not exist"),
        ("U0:%x[0,1]", "column 1 holds the label"),
    ],
)
def test_invalid_template_is_reported_with_its_line(template_text, message):
    with pytest.raises(InputError, match=message):
        fit_pipeline([[["a", "B"]]], Template(template_text), label_column=1)


def test_text_features_cover_case_shape_and_affixes_in_any_script():
    pipeline, frames = fit_pipeline([["Москва", "東京", "٢٠٢٧", "E\u0301cole"]], "text")
    cyrillic_names, cjk_names, digit_names, accented_names = map(set, decode_names(pipeline, frames))
    assert {"Ulower[0,0]:москва", "Ushape[0,0]:Xxx", "Usuffix2[0,0]:ва", "Ulower[1,0]:東京"} <= cyrillic_names
    assert "Ushape[0,0]:<CJK><CJK>" in cjk_names
    assert "Ushape[0,0]:dd" in digit_names
    assert "Ulower[0,0]:\u00e9cole" in accented_names


def test_wapiti_macros_generate_wapiti_attribute_names():
    template_lines = [
        r'u:a=%t[0,0,"^\u"] # a comment',
        r'u:b=%m[0,0,".?.?$"]',
        r'u:c=%M[0,0,"^\a*\d"]',
        r'u:d=%m[0,0,"\l*"]',
        "u:e=%X[@1,0]/%x[@-1,0]/%x[@3,0]",
        "u:f=%x[-1,0]/%x[6,0]",
        "*:g=%x[0,0]",
        "b",
    ]
    pipeline, frames = fit_pipeline([["Ab12", "x["], ["É"]], Template("\n".join(template_lines)))
    names_by_token = [sorted(name[2:] for name in names) for names in decode_names(pipeline, frames)]
    assert names_by_token[0] == ["a=true", "b=12", "c=ab1", "d=", "e=ab12/x[/_x+1", "f=_x-1/_x+#", "g=Ab12"]
    assert names_by_token[1] == ["a=false", "b=x[", "c=", "d=", "e=ab12/x[/_x+1", "f=Ab12/_x+#", "g=x["]
    assert names_by_token[2][:2] == ["a=true", "b=É"]
    assert pipeline.move_attributes == ["*:g=x["]
    assert frames.move_ids.tolist() == [[-1], [0], [-1]]


@pytest.mark.parametrize(
    ("template_text", "expected_names"),
    [
        ("U:%x[0,0] # was %x[1,0]\nU1:%x[-1,0]", ["u1:_x-1", "u:Ab"]),
        ('U:%m[-1,0,"\\a"]\nU1:%x[-6,0]#comment\nB', ["u1:_x-#", "u:x"]),
        ("U:%X[0,0]\nU1:%x[-1,0]", ["u1:_x-1", "u:ab"]),
        ("U:%x[0,0]\nu:%x[0,0]", ["u:Ab", "u:Ab"]),
        ('U:%t[1,0,"^#"] # a comment', ["u:true"]),
        ("# A comment: %X[0,0]\nU:%x[0,0]#%x[-6,0]\nB", ["U:Ab#_B-6"]),
    ],
)
def test_upper_case_lines_follow_the_detected_dialect(template_text, expected_names):
    assert expand_first_token(Template(template_text)) == expected_names


def test_explicit_dialect_overrides_detection():
    assert expand_first_token(Template("U:%x[-1,0]", dialect="wapiti")) == ["u:_x-1"]
    assert expand_first_token(Template("U:%x[-1,0] # a", dialect="crfpp")) == ["U:_B-1 # a"]


def test_format_1_template_keeps_its_attribute_names():
    template_text = "U:%X[-1,0] # a"
    template = load_format_1_record("Template", {"text": template_text})
    pipeline = Pipeline("tokens", ["U:_b-1 # a"], template=template_text, columns=1)
    assert expand_first_token(template) == ["U:_b-1 # a"]
    assert decode_names(pipeline, pipeline.encode([["Ab"]])) == [["U:_b-1 # a"]]


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(
    st.lists(st.tuples(st.sampled_from(list(REGEX_BY_WAPITI_ATOM)), st.sampled_from(["", "*", "?"])), max_size=6),
    st.sampled_from(["", "^"]),
    st.sampled_from(["", "$"]),
)
def test_linear_matcher_matches_backtracking(atoms, start_anchor, end_anchor):
    pattern = start_anchor + "".join(map("".join, atoms)) + end_anchor
    regex_body = "".join(REGEX_BY_WAPITI_ATOM[atom] + quantifier.replace("*", "*?") for atom, quantifier in atoms)
    search_word = re.compile(start_anchor + regex_body + end_anchor).search
    expected_matches = [match[0] if match else None for match in map(search_word, SHORT_WORDS)]
    assert _patterns.find_first_matches(pattern, SHORT_WORDS) == expected_matches
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_patterns, "_MAX_BACKTRACKING_STEPS", 0)
        assert _patterns.find_first_matches(pattern, SHORT_WORDS) == expected_matches


@pytest.mark.parametrize("pattern", [".*" * 6 + "@", "a?" * 40 + "a" * 40 + "@", r"\a*@"])
def test_find_first_matches_avoids_catastrophic_backtracking(pattern):
    word = "a" * 40
    assert _patterns.find_first_matches(pattern, [word * 2000, word + "@b"]) == [None, word + "@"]


def test_gazetteer_tags_the_longest_match():
    gazetteer = Gazetteer(["New York", "new york city", "東京"])
    assert "".join(gazetteer.marks(["new", "New", "York", "City", "東", "京", "york"])) == "OBIEBEO"


def test_gazetteer_match_does_not_cross_a_sequence_boundary():
    sentences = [["in", "new"], ["york"], ["new", "york"]]
    pipeline, frames = fit_pipeline(sentences, "text", gazetteers={"city": ["New York"]})
    attribute_names = itertools.chain.from_iterable(decode_names(pipeline, frames))
    assert "".join(name[-1] for name in attribute_names if name.startswith("Uin city[0]")) == "OOOBE"
