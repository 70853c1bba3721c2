"""Detects feature dicts or lists that share no key with a model, which would otherwise be tagged without features."""

import collections
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from dscrf_jax.errors import InputError
from dscrf_jax.unicode import normalize_nfc

_KEY_SEPARATOR_PATTERN = re.compile("[:=]")
_MAX_KEYS_IN_MESSAGE = 10
_MAX_FIXED_KEYS = 100  # More names without a separator than this are an open vocabulary, such as a bag of words.


def check_known_keys(
    feature_items: Collection[tuple[str, str | float]], tokens_are_lists: bool, attributes: Sequence[str]
) -> None:
    """Checks that at least one feature of a call has a key that the model's attributes have.

    The key of a string value is its dict key. The key of any other feature is its name up to the first `:` or `=`.

    Args:
        feature_items: The distinct pairs of a name and a string or number, of which none is an attribute of the model.
        tokens_are_lists: Whether the tokens are lists of strings rather than dicts.
        attributes: The model's attribute names.

    Raises:
        InputError: No key is known. The message lists the expected keys.
    """
    key_prefixes = {
        f"{normalize_nfc(name)}:" if isinstance(value, str) else next(_iterate_prefixes(name), None)
        for name, value in feature_items
    }
    if any(not key_prefixes.isdisjoint(_iterate_prefixes(attribute)) for attribute in attributes):
        return
    unkeyed_attribute_count = sum(not _KEY_SEPARATOR_PATTERN.search(attribute) for attribute in attributes)
    has_open_vocabulary = 2 * unkeyed_attribute_count >= len(attributes) and (
        tokens_are_lists or unkeyed_attribute_count > _MAX_FIXED_KEYS
    )
    has_unkeyed_word = any(value == 1 and not _KEY_SEPARATOR_PATTERN.search(name) for name, value in feature_items)
    if has_open_vocabulary and (has_unkeyed_word or not feature_items):
        return  # The features are unseen words, which have no key.
    actual_keys = [name if isinstance(value, str) else _guess_key(name) for name, value in feature_items]
    raise _make_unknown_keys_error(list(map(_guess_key, attributes)), actual_keys)


def collect_key_prefixes(attribute_names: Iterable[str]) -> list[str]:
    """Returns the distinct key prefixes of attribute names, for a model that stores only hashes of the names.

    The result is empty if the names are an open vocabulary, or if none has a separator.

    Examples:
        >>> collect_key_prefixes(["word:a", "word:b", "bias", "pos=NN"])
        ['bias', 'pos=', 'word:']
    """
    key_prefixes = set(map(_get_key_prefix, attribute_names))
    if len(key_prefixes) > _MAX_FIXED_KEYS or not any(map(_KEY_SEPARATOR_PATTERN.search, key_prefixes)):
        return []
    return sorted(key_prefixes)


def merge_key_prefixes(key_prefixes: list[str], other_prefixes: list[str]) -> list[str]:
    """Returns `collect_key_prefixes` of the union of two data sets, given its result for each."""
    if not key_prefixes or not other_prefixes:
        return []
    return collect_key_prefixes(key_prefixes + other_prefixes)


def check_key_prefixes(attribute_names: Sequence[str], key_prefixes: list[str]) -> None:
    """Raises `InputError` if no attribute name has one of the `key_prefixes`. An empty list accepts any name."""
    if key_prefixes and set(key_prefixes).isdisjoint(map(_get_key_prefix, attribute_names)):
        raise _make_unknown_keys_error(
            [prefix.rstrip(":=") for prefix in key_prefixes], list(map(_guess_key, attribute_names))
        )


def _get_key_prefix(attribute_name: str) -> str:
    """Returns the name up to and including its first separator."""
    separator_match = _KEY_SEPARATOR_PATTERN.search(attribute_name)
    return attribute_name[: separator_match.end()] if separator_match else attribute_name


def _iterate_prefixes(attribute_name: str) -> Iterator[str]:
    """Yields each prefix of the name that ends in a separator, shortest first."""
    return (normalize_nfc(attribute_name[: match.end()]) for match in _KEY_SEPARATOR_PATTERN.finditer(attribute_name))


def _guess_key(attribute_name: str) -> str:
    """Returns the name up to its last separator. Only messages use it, since a value may contain separators too."""
    separator_indices = [match.start() for match in _KEY_SEPARATOR_PATTERN.finditer(attribute_name[:-1])]
    return attribute_name[: separator_indices[-1]] if separator_indices else attribute_name


def _make_unknown_keys_error(expected_keys: list[str], actual_keys: list[str]) -> InputError:
    return InputError(
        f"no token has a feature key that the model knows; expected {_format_keys(expected_keys)}, "
        f"got {_format_keys(actual_keys) or 'no features'}"
    )


def _format_keys(keys: list[str]) -> str:
    """Lists the most frequent keys."""
    key_counts = collections.Counter(keys)
    quoted_keys = [f"{key!r:.60}" for key, _ in key_counts.most_common(_MAX_KEYS_IN_MESSAGE)]
    if len(key_counts) > _MAX_KEYS_IN_MESSAGE:
        quoted_keys.append("...")
    return ", ".join(quoted_keys)
