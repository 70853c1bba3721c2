import numpy as np
import pytest

from dscrf_jax import InputError, validation


@pytest.mark.parametrize("value", [1, np.int8(3), np.array(5)])
def test_check_integer_accepts_integer_scalars(value):
    assert validation.check_integer("count", value, 1, 5) is None


@pytest.mark.parametrize("value", [0, 6, 2.0, True, "2", None, np.array([2])])
def test_check_integer_names_the_parameter_and_the_range(value):
    with pytest.raises(InputError, match=r"^count must be an integer from 1 to 5, got "):
        validation.check_integer("count", value, 1, 5)


@pytest.mark.parametrize("value", [-0.1, np.nan, np.inf, True, "1"])
def test_check_number_rejects_non_finite_and_out_of_range_values(value):
    with pytest.raises(InputError, match=r"^c2 must be a finite number >= 0, got "):
        validation.check_number("c2", value, 0)


def test_check_choice_rejects_an_unhashable_value():
    with pytest.raises(InputError, match=r"^kind must be one of a, b, got \[\]"):
        validation.check_choice("kind", [], {"a": 1, "b": 2})
