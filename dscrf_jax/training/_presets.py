"""The default stacks, with the hyperparameters that did best on development data."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from dscrf_jax import batching
from dscrf_jax.labels.spans import are_span_labels
from dscrf_jax.model import SCALE_RATIO, LayerSpec
from dscrf_jax.training._context_search import Context
from dscrf_jax.training._corpus import Corpus
from dscrf_jax.training._hidden_attributes import order_hidden_attributes_first
from dscrf_jax.training._recipes import Recipe
from dscrf_jax.validation import check_choice

PRESETS = ("linear", "stacked", "deep")

_MIN_LARGE_CORPUS_TOKENS = 120_000  # A smaller corpus overfits, so it gets more dropout and more, smaller steps.
_MIN_LARGE_SYMBOL_COUNT = 25_000
_MAX_ALPHABET_ATTRIBUTES = 1000
_MIN_TOKENS_PER_ALPHABET_ATTRIBUTE = 10
_MAX_WINDOW = 8
_MAX_POSTERIOR_SCALES = 4  # A training segment must hold the longest scale on both sides of a frame.
_MAX_INPUT_WIDTH = 768
_MAX_EXPANDED_VALUES = 2**28
# Every standardized feature is active in every frame, so a vector of many would outweigh the sparse features.
_DENSE_C2_PER_FEATURE = 0.04


def build_recipe(
    preset: str,
    corpus: Corpus,
    layers: Sequence[LayerSpec] | None = None,
    c2: float | None = None,
    is_layerwise: bool = False,
) -> Recipe:
    """Chooses the default hyperparameters of `DeepCRF` for the kind and the size of a corpus.

    Args:
        preset: One of `PRESETS`.
        corpus: The training data.
        layers: A custom stack, which replaces the preset. It is trained jointly if it has a hidden layer, and
            otherwise layer by layer.
        c2: The L2 penalty, instead of the preset's.
        is_layerwise: Whether joint training is turned off. All hidden layers must then be below the supervised ones.

    Returns:
        The recipe.

    Raises:
        InputError: `preset` is unknown.
    """
    check_choice("preset", preset, PRESETS)
    has_sparse_features = corpus.frames.ids is not None
    token_count = len(corpus.labels)
    if c2 is None:
        c2 = 0.25 if has_sparse_features else 1.0
    if layers is not None:
        epochs = _choose_epoch_count(token_count) if corpus.build_spec(layers).hidden_depth else 0
        recipe = dataclasses.replace(
            _build_stacked_recipe(has_sparse_features, c2), layers=layers, epochs=epochs, span_ends=False
        )
    elif preset == "linear":
        recipe = Recipe(layers=[LayerSpec(chain=True)], c2=c2)
    elif preset == "stacked":
        recipe = _build_stacked_recipe(has_sparse_features, c2)
    elif is_layerwise or (has_sparse_features and not _has_small_alphabet(corpus)):
        recipe = _build_text_recipe(token_count, c2)
    else:
        recipe = _build_frame_recipe(corpus, c2)
    if has_sparse_features and corpus.frames.dense is not None:
        dense_c2 = max(c2, _DENSE_C2_PER_FEATURE * corpus.frames.dense.shape[1])
        return dataclasses.replace(recipe, dense_c2=dense_c2, dense_c2_factors=(4.0, 1.0, 0.25))
    return recipe


def adapt_recipe_to_context(recipe: Recipe, corpus: Corpus, context: Context, has_lexicon: bool) -> Recipe:
    """Gives the `deep` preset of frames or symbols the context that `search_context` chose.

    Context shuffling is for frames that can be read alone, and for a lexicon. It would violate constraints, and
    break spans.
    """
    has_constraints = corpus.allowed is not None or are_span_labels(corpus.states)
    is_shuffled = (has_lexicon or not (context.window or context.scales)) and not has_constraints
    layers = _build_frame_layers(corpus, context, is_shuffled)
    posterior_span = SCALE_RATIO ** max(layer.posterior_scales for layer in layers)
    return dataclasses.replace(
        recipe,
        layers=layers,
        input_dropout=(layers[0].reads_neighbors and recipe.window_input_dropout) or recipe.input_dropout,
        context_shuffling=0.4 if is_shuffled else 0.0,
        segment_length=max(128 if context.scales > 2 else 64, 2 * posterior_span),
    )


def _build_stacked_recipe(has_sparse_features: bool, c2: float) -> Recipe:
    if has_sparse_features:
        layers = [LayerSpec(), LayerSpec(chain=True, posterior_window=3)]
        return Recipe(layers=layers, c2=c2, folds=4, span_ends=True)
    layers = [LayerSpec(), LayerSpec(posterior_window=4), LayerSpec(chain=True, posterior_window=4)]
    return Recipe(layers=layers, c2=c2, folds=3)


def _has_small_alphabet(corpus: Corpus) -> bool:
    """Returns whether the tokens are symbols, such as letters or residues, and not words."""
    if corpus.pipeline.hash_bits:
        return False
    _, attribute_count = order_hidden_attributes_first(corpus)
    return attribute_count <= min(_MAX_ALPHABET_ATTRIBUTES, len(corpus.labels) / _MIN_TOKENS_PER_ALPHABET_ATTRIBUTE)


def _has_many_symbols(corpus: Corpus) -> bool:
    """Returns whether a corpus of frames or symbols has enough symbols for a wider stack with less dropout."""
    return corpus.frames.ids is not None and len(corpus.labels) >= _MIN_LARGE_SYMBOL_COUNT


def _build_text_recipe(token_count: int, c2: float) -> Recipe:
    layers = [
        _make_hidden_layer(groups=32),
        _make_context_layer(groups=64, window=2),
        LayerSpec(chain=True, observations=False, posterior_window=2),
    ]
    recipe = Recipe(layers=layers, c2=c2, epochs=_choose_epoch_count(token_count), input_dropout=0.45, span_ends=True)
    if token_count >= _MIN_LARGE_CORPUS_TOKENS:
        return dataclasses.replace(recipe, epochs=max(3, 3 * recipe.epochs // 4))
    return dataclasses.replace(recipe, learning_rate=0.002, dropout=0.4)


def _build_frame_recipe(corpus: Corpus, c2: float) -> Recipe:
    recipe = Recipe(
        layers=_build_frame_layers(corpus, Context()),
        c2=c2,
        epochs=_choose_epoch_count(len(corpus.labels)),
        hidden_weight_scale=2.0,
        min_batch_frames=256,
        searches_context=True,
    )
    if corpus.frames.ids is None:
        return dataclasses.replace(recipe, window_input_dropout=0.3)  # Neighboring frames are redundant.
    recipe = dataclasses.replace(recipe, hidden_weight_scale=3.0, span_ends=True)
    if _has_many_symbols(corpus):
        return dataclasses.replace(recipe, learning_rate=0.015, dropout=0.1, input_dropout=0.0)
    return dataclasses.replace(recipe, learning_rate=0.01, input_dropout=0.05)


def _build_frame_layers(corpus: Corpus, context: Context, is_shuffled: bool = False) -> list[LayerSpec]:
    """Returns layers that read the frames in their context, then a layer of labels, and two that correct those."""
    # The stack can use more context than the search's proxy.
    window = min(2 * context.window, _MAX_WINDOW)
    scales = context.scales and context.scales + 1
    group_count = _choose_group_count(corpus)
    input_layer = dataclasses.replace(_make_hidden_layer(3 * group_count // 2), window=window, scales=scales)
    input_width = corpus.build_spec([input_layer, LayerSpec(chain=True)]).dense_width(0)
    is_window_affordable = input_width <= min(_MAX_INPUT_WIDTH, _MAX_EXPANDED_VALUES / len(corpus.labels))
    label_layers = [
        LayerSpec(observations=False, reach=1),  # One unit per label, so that a wide window above is cheap.
        _make_context_layer(group_count, window=4),
    ]
    if not (window or scales) or (corpus.frames.ids is None and is_window_affordable and not is_shuffled):
        return [input_layer, *label_layers, LayerSpec(chain=True, observations=False, reach=2, posterior_window=3)]
    # Sparse and wide frames are first embedded, so that the window has few weights. So are shuffled ones, since a
    # window of observations is computed before shuffling.
    feature_count = len(corpus.pipeline.attributes) + input_width // input_layer.context_size
    has_many_symbols = _has_many_symbols(corpus)
    embedding_group_count = 12 if has_many_symbols else 8
    min_window = 5 if has_many_symbols else 3
    return [
        _make_hidden_layer(embedding_group_count if feature_count <= 64 else 24),
        _make_context_layer(group_count, max(window, min_window), min(scales, _MAX_POSTERIOR_SCALES)),
        *label_layers,
        LayerSpec(chain=True, observations=False, reach=3),
    ]


def _choose_group_count(corpus: Corpus) -> int:
    """Returns 16 to 64 groups: more for more labels, and for more frames."""
    size = np.sqrt(len(corpus.states) * len(corpus.labels)) / 16
    return int(np.clip(batching.round_up(int(size), 16), 16, 64))


def _make_hidden_layer(groups: int) -> LayerSpec:
    """Returns a hidden layer that reads the observations."""
    return LayerSpec(states=4, groups=groups, centred=True)


def _make_context_layer(groups: int, window: int, scales: int = 0) -> LayerSpec:
    """Returns a hidden layer that reads only the posteriors of the layer below, with their context."""
    return dataclasses.replace(
        _make_hidden_layer(groups), observations=False, reach=1, posterior_window=window, posterior_scales=scales
    )


def _choose_epoch_count(token_count: int) -> int:
    """Returns the maximum number of epochs of joint training: 20 for 50,000 tokens, and fewer for more."""
    return int(np.clip(round(20 * (50_000 / token_count) ** 0.4), 3, 100))
