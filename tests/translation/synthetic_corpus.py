"""A synthetic language pair with known word links.

The target language puts an adjective after its noun, and has no translation of "the".
"""

import numpy as np

NOUN_TRANSLATIONS = {"cat": "mirro", "dog": "wuffa", "bird": "pipsi", "fish": "blubo", "horse": "ihaha", "cow": "mumuh"}
ADJECTIVE_TRANSLATIONS = {"red": "rubo", "big": "gorda", "old": "velo", "wet": "plasa"}
VERB_TRANSLATIONS = {"sees": "luka", "bites": "happa", "likes": "amora"}
TRANSLATIONS = NOUN_TRANSLATIONS | ADJECTIVE_TRANSLATIONS | VERB_TRANSLATIONS


def generate_corpus(pair_count, seed=0):
    """Generates three lists: the source sentences, the target sentences, and the links of each pair."""
    rng = np.random.default_rng(seed)
    pairs = [_generate_pair(rng) for _ in range(pair_count)]
    source_sentences, target_sentences, links = map(list, zip(*pairs, strict=True))
    return source_sentences, target_sentences, links


def _generate_pair(rng):
    """Generates the first one to three constituents of a subject-verb-object sentence."""
    source_words, target_words, links = [], [], []
    for head_vocabulary in (NOUN_TRANSLATIONS, VERB_TRANSLATIONS, NOUN_TRANSLATIONS)[: rng.integers(1, 4)]:
        is_noun_phrase = head_vocabulary is NOUN_TRANSLATIONS
        if is_noun_phrase and rng.random() < 0.3:
            source_words.append("the")
        phrase_vocabularies = (
            [ADJECTIVE_TRANSLATIONS, NOUN_TRANSLATIONS] if is_noun_phrase and rng.random() < 0.5 else [head_vocabulary]
        )
        phrase_words = [str(rng.choice(list(vocabulary))) for vocabulary in phrase_vocabularies]
        links += [
            (len(source_words) + index, len(target_words) + len(phrase_words) - 1 - index)
            for index in range(len(phrase_words))
        ]
        source_words += phrase_words
        target_words += [TRANSLATIONS[word] for word in reversed(phrase_words)]
    return source_words, target_words, links
