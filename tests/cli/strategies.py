"""Hypothesis strategies for the tests of the tagging commands."""

from hypothesis import settings
from hypothesis import strategies as st

from tests.cli.sample_data import CORPUS, TOKENS

property_settings = settings(derandomize=True, deadline=None, database=None, max_examples=8)


@st.composite
def draw_token(draw):
    """Draws a word of the corpus with any of its labels, which is often the wrong one."""
    word, pos, _ = draw(st.sampled_from(TOKENS))
    _, _, label = draw(st.sampled_from(TOKENS))
    return word, pos, label


random_sentences = st.lists(st.lists(draw_token(), min_size=1, max_size=4), max_size=2)
corpora = random_sentences.map(lambda sentences: CORPUS[:2] + sentences)
