"""Symmetrisation, the alignment error rate, link files and the alignment plot."""

import io

import pytest

from dscrf_jax import InputError
from dscrf_jax.translation import Gold, alignment_error, plot_alignment, read_links, read_parallel, symmetrise

OUTPUT_SUFFIXES = ["", ".intersection", ".union", ".grow-diagonal", ".grow-diagonal-final"]
PUBLISHED_AER = {"fastalign": [16.39, 11.17, 19.52, 10.48, 12.09], "giza": [7.99, 7.56, 9.86, 5.94, 6.16]}


@pytest.mark.parametrize(
    ("heuristic", "added_links"),
    [
        ("intersection", []),
        ("forward", [(1, 2), (4, 4), (0, 6)]),
        ("reverse", [(2, 3), (0, 1)]),
        ("union", [(1, 2), (2, 3), (4, 4), (0, 6), (0, 1)]),
        ("grow-diag", [(1, 2), (2, 3)]),
        ("grow-diag-final", [(1, 2), (2, 3), (4, 4), (0, 6)]),
        ("grow-diag-final-and", [(1, 2), (2, 3), (4, 4)]),
    ],
)
def test_symmetrise_adds_expected_links_to_intersection(heuristic, added_links):
    forward_links = [(0, 0), (1, 1), (1, 2), (4, 4), (0, 6)]
    reverse_links = [(0, 0), (1, 1), (2, 3), (0, 1)]
    assert symmetrise(forward_links, reverse_links, heuristic) == sorted([(0, 0), (1, 1), *added_links])


@pytest.mark.parametrize("system_name", PUBLISHED_AER)
def test_alignment_error_matches_published_rates(system_name, data):
    source, target = read_parallel(data("hansards/test.e"), data("hansards/test.f"))
    pair_lengths = list(zip(map(len, source), map(len, target), strict=True))
    gold_links = read_links(data("hansards/test.wa.nonullalign"), pair_lengths)
    error_rates = []
    for suffix in OUTPUT_SUFFIXES:
        links = read_links(data(f"hansards/system_outputs/{system_name}/test.enfr{suffix}.talp.gz"), pair_lengths).sure
        error_rates.append(round(alignment_error(links, gold_links)["aer"], 2))
    assert error_rates == PUBLISHED_AER[system_name]


@pytest.mark.parametrize(
    "file_content", ["0-0 1?1\n\n", "0001 1 1 S\r\n\r\n1 2 2 P 0.5\r\n2 0 1 S"], ids=["pharaoh", "hlt-naacl"]
)
def test_read_links_parses_both_formats(file_content, tmp_path):
    (tmp_path / "gold").write_text(file_content)
    expected_gold = Gold(sure=[[(0, 0)], []], possible=[[(0, 0), (1, 1)], []])
    assert read_links(tmp_path / "gold", [(2, 2)] * 3) == expected_gold


@pytest.mark.parametrize(
    ("file_content", "message"),
    [
        ("1-1 2-2\n1-1\n", "links: none of its 3 links has position 0"),
        ("1-1 3-5\n", "links: none of its 2 links has position 0"),
        ("1 1 1 S\n1 0 0 S\n", "line 2: both positions are 0"),
        ("0-0 4-1\n", "line 1: .* the source position comes first"),
    ],
)
def test_read_links_rejects_other_position_conventions(file_content, message, tmp_path):
    (tmp_path / "links").write_text(file_content)
    with pytest.raises(InputError, match=message):
        read_links(tmp_path / "links", [(3, 5)] * 2)


def test_plot_alignment_draws_links_and_literal_words():
    figure = plot_alignment(r"$\bad$ b", "<x> y z", links=[(1, 2)], sure=[(0, 0)])
    figure.savefig(io.BytesIO())  # This raises if the first word is parsed as mathtext.
    [axes] = figure.axes
    assert [label.get_text() for label in axes.get_xticklabels()] == [r"$\bad$", "b"]
    assert [tuple(square.get_center()) for square in axes.patches] == [(1, 2)]
