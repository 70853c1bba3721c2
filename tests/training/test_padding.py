import dataclasses

import jax
import numpy as np

from dscrf_jax import model
from dscrf_jax.features import Overflow
from dscrf_jax.model import BatchOverflow, Inputs, LayerSpec, StackSpec
from dscrf_jax.training._padding import AttributePadding, draw_initial_params, pad_rows_to_bucket

LAYERS = (LayerSpec(states=2, attributes=5), LayerSpec(chain=True, observations=False))
SPEC = StackSpec(labels=3, attributes=9, layers=LAYERS)


def create_inputs(row_count):
    ids = np.random.default_rng(0).integers(9, size=(row_count, 4, 2), dtype=np.int32)
    entries = Overflow(np.array([0, 5]), np.array([2, 7]), np.array([1.0, 2.0]))
    return Inputs(
        ids=ids, mask=np.ones((row_count, 4), bool), overflow=BatchOverflow.from_entries(entries, (row_count, 4))
    )


def test_initial_params_are_those_of_the_unpadded_stack():
    expected = model.init(jax.random.key(3), SPEC)
    jax.tree.map(lambda *arrays: np.testing.assert_allclose(*arrays, atol=1e-6), draw_initial_params(SPEC, 3), expected)


def test_padding_keeps_the_gradient_and_leaves_the_new_rows_untrained():
    def compute_gradient(spec, params, inputs):
        def compute_loss(params):
            return (model.activations(spec, params, inputs).emissions[0] ** 3 * inputs.mask[..., None]).sum()

        return jax.jit(jax.grad(compute_loss))(params)[0].sparse

    padding = AttributePadding(SPEC)
    params, inputs = draw_initial_params(SPEC, 3), create_inputs(3)
    [padded_inputs] = pad_rows_to_bucket(padding.drop_unread_attributes(inputs))
    gradient = compute_gradient(padding.spec, padding.pad_params(params), padded_inputs)
    np.testing.assert_allclose(gradient[:5], compute_gradient(SPEC, params, inputs), rtol=1e-5)
    assert len(gradient) > 5
    assert not np.asarray(gradient)[5:].any()


def test_other_data_gets_the_same_shapes():
    other_layers = (dataclasses.replace(LAYERS[0], attributes=70), LAYERS[1])
    assert (
        AttributePadding(dataclasses.replace(SPEC, attributes=900, layers=other_layers)).spec
        == AttributePadding(SPEC).spec
    )
    shapes, other_shapes = (jax.tree.map(np.shape, pad_rows_to_bucket(create_inputs(count))) for count in (3, 11))
    assert shapes == other_shapes


def test_tables_of_different_heights_are_not_padded():
    spec = dataclasses.replace(SPEC, layers=(LAYERS[0], LayerSpec(chain=True)))
    assert AttributePadding(spec).spec == spec
