"""The one Unicode normal form in which words, feature names and labels are compared."""

import unicodedata


def normalize_nfc(text: str) -> str:
    """The text in form NFC, where canonically equivalent spellings are equal."""
    return unicodedata.normalize("NFC", text)
