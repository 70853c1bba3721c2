import pytest

from dscrf_jax import CRF, DeepCRF, InputError
from dscrf_jax.estimators import configure_warm_start, create_tagger

CRFPP_MODEL = CRF(None, all_possible_states=True, all_possible_transitions=True)
CRFSUITE_MODEL = CRF(None)


@pytest.mark.parametrize(
    ("arguments", "expected_tagger"),
    [
        ({}, DeepCRF()),
        ({"pairs": "seen"}, DeepCRF(pairs="seen")),
        ({"preset": "stacked", "has_template": True}, DeepCRF(preset="stacked")),
        ({"preset": "linear", "c2": 2.0}, DeepCRF(preset="linear", c2=2.0)),
        ({"preset": "linear", "pairs": "all"}, DeepCRF(preset="linear", pairs="all")),
        ({"preset": "linear", "pairs": "seen"}, CRFSUITE_MODEL),
        ({"has_template": True, "pairs": "seen"}, CRFSUITE_MODEL),
        ({"stream": True}, CRFSUITE_MODEL),
        ({"stream": True, "preset": "deep"}, DeepCRF()),
        ({"has_template": True}, CRFPP_MODEL),
        ({"has_template": True, "preset": "linear"}, CRFPP_MODEL),
        ({"stream": True, "pairs": "all"}, CRFPP_MODEL),
        ({"algorithm": "ap"}, CRF("ap", all_possible_states=True, all_possible_transitions=True)),
    ],
)
def test_create_tagger_selects_the_documented_model(arguments, expected_tagger):
    tagger = create_tagger(**arguments)
    assert (type(tagger), tagger.get_params()) == (type(expected_tagger), expected_tagger.get_params())


@pytest.mark.parametrize("arguments", [{"algorithm": "ap"}, {"stream": True}])
def test_create_tagger_rejects_a_stack_with_crf_arguments(arguments):
    with pytest.raises(InputError, match="preset must be 'linear'"):
        create_tagger("stacked", **arguments)


def test_configure_warm_start_merges_gazetteers():
    tagger = CRF(gazetteers={"cities": ["Oslo"]})
    configure_warm_start(tagger, gazetteers={"names": ["Ada"]}, c2=3.0)
    assert (tagger.warm_start, tagger.c2, tagger.gazetteers) == (True, 3.0, {"cities": ["Oslo"], "names": ["Ada"]})


@pytest.mark.parametrize("arguments", [{"checkpoint": "run"}, {"stream": True}])
def test_configure_warm_start_rejects_crf_arguments_for_a_stack(arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        configure_warm_start(DeepCRF(), **arguments)
