"""The header names that identify the role of a column. All are in the form of `normalize_column_name`."""

import re

WORD_COLUMN_NAMES = ("word", "words", "token", "tokens", "form", "text")
LABEL_COLUMN_NAMES = ("label", "labels", "tag", "tags", "ner", "nertag", "nertags", "target", "class", "entity")
# Only these are default features. Any other column could be a note, or the label under another name.
FEATURE_COLUMN_NAMES = ("pos", "postag", "postags", "upos", "xpos", "lemma", "chunk", "chunktag", "chunktags")
ID_SUFFIX_PATTERN = "(id|idx|index|no|nr|num|number)?"
SENTENCE_ID_NAME_PATTERN = re.compile(f"(sentence|sent|utterance|utt|query|example){ID_SUFFIX_PATTERN}|sid")
DOCUMENT_ID_NAME_PATTERN = re.compile(f"(document|doc){ID_SUFFIX_PATTERN}")
AMBIGUOUS_ID_NAME_PATTERN = re.compile(f"(sequence|seq|line){ID_SUFFIX_PATTERN}")  # They number sentences or tokens.
GROUP_ID_NAME_PATTERN = re.compile(
    f"{SENTENCE_ID_NAME_PATTERN.pattern}|{DOCUMENT_ID_NAME_PATTERN.pattern}|{AMBIGUOUS_ID_NAME_PATTERN.pattern}"
)
TOKEN_ID_NAME_PATTERN = re.compile("position|(word|token)(idx|index|no|nr|num|number|id)")
NON_LABEL_NAME_PATTERN = re.compile(
    rf"|unnamed\d*|predicted|evallabel|position|(word|token|row)?{ID_SUFFIX_PATTERN}|{GROUP_ID_NAME_PATTERN.pattern}"
)


def normalize_column_name(cell: str) -> str:
    """Normalizes the name of a column.

    Args:
        cell: A cell of the header.

    Returns:
        The name, case-folded and without spaces or punctuation.

    Examples:
        >>> normalize_column_name("Sentence_ID #")
        'sentenceid'
    """
    return re.sub(r"[\W_]", "", cell.casefold())
