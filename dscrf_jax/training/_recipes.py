"""Recipes: a stack together with the procedure and the hyperparameters that train it on a `Corpus`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh

from dscrf_jax import optim
from dscrf_jax.features import Frames
from dscrf_jax.model import Inputs, LayerSpec, Params, StackSpec
from dscrf_jax.serialization import PathLike
from dscrf_jax.training._checks import check_size
from dscrf_jax.training._corpus import Corpus, FittedStack
from dscrf_jax.training._finetune import BlockStream, finetune
from dscrf_jax.training._layer_fit.feature_counts import Support
from dscrf_jax.training._layer_fit.layerwise import layerwise
from dscrf_jax.training._measure import Decoding
from dscrf_jax.training._padding import AttributePadding, draw_initial_params
from dscrf_jax.training._pretrain import Pretraining
from dscrf_jax.training._pretrain_stack import pretrain, split_into_rows
from dscrf_jax.training._realigning import realigning

if TYPE_CHECKING:
    import optax

# L-BFGS stops when ten iterations gain less than this fraction of the objective. Held-out accuracy no longer changes.
_TOP_LAYER_DELTA = 1e-3
_LOWER_LAYER_DELTA = 1e-2
_PRETRAINING_LEARNING_RATE = 0.01


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """A tagger's stack and its training hyperparameters.

    Args:
        layers: The stack, bottom first.
        c1: The L1 penalty of layer-wise training.
        c2: The L2 penalty of layer-wise training.
        dense_c2: That penalty for the weights of the dense observations. None means `c2`.
        dense_c2_factors: The multiples of `dense_c2` that model selection tries for the linear model.
        span_ends: Whether to split BIO labels into span-end states.
        folds: The number of folds for cross-fitting posteriors in layer-wise training. 0 disables it.
        support: Which attribute-label pairs and transitions get a weight in layer-wise training.
        max_iterations: The maximum number of L-BFGS iterations per layer.
        delta: The relative improvement below which L-BFGS stops for the top layer.
        pretrain: The settings for pre-training the hidden layers. None skips it.
        epochs: The maximum number of epochs of joint training. 0 trains the supervised layers one by one instead.
        learning_rate: The learning rate of AdamW in joint training.
        dropout: The dropout rate of the lower layers' outputs in joint training.
        input_dropout: The dropout rate of the observations in joint training.
        window_input_dropout: Replaces that rate if model selection gives the first layer a window or scales.
        context_shuffling: The fraction of the data whose order is shuffled in each epoch of joint training.
        hidden_weight_scale: A factor of the initial weights of the hidden layers in model selection.
        min_batch_frames: The smallest number of frames in a step of joint training.
        segment_length: Joint training splits longer sequences.
        dev_decoding: The decision rule whose errors stop joint training.
        calibrates_transitions: Whether model selection may weaken the transition scores.
        searches_context: Whether model selection replaces `layers` by a stack whose context suits the data.
        checkpoint: The directory for the training state.
        seed: Seeds every random choice.
        mesh: The devices that share the data.
    """

    layers: Sequence[LayerSpec]
    c1: float = 0.0
    c2: float = 1.0
    dense_c2: float | None = None
    dense_c2_factors: tuple[float, ...] = (1.0,)
    span_ends: bool = False
    folds: int = 0
    support: Support = dataclasses.field(default_factory=Support)
    max_iterations: int = optim.Lbfgs.max_iterations
    delta: float = _TOP_LAYER_DELTA
    pretrain: Pretraining | None = None
    epochs: int = 0
    learning_rate: float = 6e-3
    dropout: float = 0.25
    input_dropout: float = 0.15
    window_input_dropout: float | None = None
    context_shuffling: float = 0.0
    hidden_weight_scale: float = 1.0
    min_batch_frames: int = 128
    segment_length: int = 256
    dev_decoding: Decoding = "viterbi"
    calibrates_transitions: bool = True
    searches_context: bool = False
    checkpoint: PathLike | None = None
    seed: int = 0
    mesh: Mesh | None = None

    def train(
        self, corpus: Corpus, dev_corpus: Corpus | None = None, pretraining_frames: Frames | None = None
    ) -> FittedStack:
        """Pre-trains the hidden layers if requested, and then trains jointly or layer by layer.

        Args:
            corpus: The training data.
            dev_corpus: The data for early stopping in joint training.
            pretraining_frames: The data for pre-training. None uses the frames of `corpus`.

        Returns:
            The trained stack.
        """
        if self.span_ends:
            corpus = corpus.add_span_end_states()
            dev_corpus = None if dev_corpus is None else dev_corpus.add_span_end_states()
        spec = corpus.build_spec(self.layers)
        params = initialize_params(spec, corpus, self.seed) if spec.hidden_depth or self.epochs else ()
        earlier_stages: tuple[optim.Result, ...] = ()
        if self.pretrain is not None:
            frames = corpus.frames if pretraining_frames is None else pretraining_frames
            params, result = pretrain_hidden_layers(spec, params, frames, self.pretrain, self.seed, self.mesh)
            earlier_stages = result.stages
        if self.epochs:
            segmented_corpus = corpus.split_long_sequences(self.segment_length)
            dev_data = None if dev_corpus is None else dev_corpus.pack()
            segment_spec = segmented_corpus.build_spec(self.layers)
            params, result = self.train_jointly(segment_spec, params, *segmented_corpus.pack(), dev_data)
        else:
            first_supervised_index = next(
                index for index, layer in enumerate(spec.layers) if not layer.states or index == spec.hidden_depth
            )
            params, result = self.train_layerwise(
                spec, *corpus.pack(tight=True), fixed_params=params[:first_supervised_index]
            )
        return corpus.to_fitted_stack(spec, params, optim.staged(earlier_stages, result))

    def train_layerwise(
        self,
        spec: StackSpec,
        inputs: Inputs,
        labels: np.ndarray,
        *,
        fixed_params: Params = (),
        initial_params: Params | None = None,
    ) -> tuple[Params, optim.Result]:
        """Runs `layerwise` with this recipe's hyperparameters.

        Args:
            spec: The stack.
            inputs: The packed features.
            labels: The packed labels.
            fixed_params: The weights of the lowest layers, which are not trained.
            initial_params: The starting weights of all layers. None starts from zeros.

        Returns:
            The weights, and how training ended.
        """
        return layerwise(
            spec,
            inputs,
            labels,
            fixed=fixed_params,
            start=initial_params,
            c1=self.c1,
            c2=self.c2,
            dense_c2=self.dense_c2,
            folds=self.folds,
            support=self.support,
            optimizer=optim.Lbfgs(self.max_iterations, delta=self.delta),
            lower_optimizer=optim.Lbfgs(self.max_iterations, delta=_LOWER_LAYER_DELTA),
            seed=self.seed,
            mesh=self.mesh,
            checkpoint=self.checkpoint,
        )

    def train_jointly(
        self,
        spec: StackSpec,
        params: Params,
        inputs: Inputs,
        labels: np.ndarray,
        dev_data: tuple[Inputs, np.ndarray] | None = None,
        measure_objective: bool = True,
        block_stream: BlockStream | None = None,
    ) -> tuple[Params, optim.Result]:
        """Runs `finetune` with this recipe's hyperparameters.

        Args:
            spec: The stack.
            params: The starting weights.
            inputs: The packed features.
            labels: The packed labels.
            dev_data: The packed inputs and labels for early stopping.
            measure_objective: As in `finetune`.
            block_stream: As in `finetune`.

        Returns:
            The weights, and how training ended.
        """
        row_count, row_length = inputs.live.shape
        # Small data gets small batches, to have enough steps. A large stream gets larger batches, which run faster.
        frame_count = row_count * row_length if block_stream is None else block_stream.label_count
        max_batch_frames = 1024 if block_stream is None else np.clip(frame_count // 2400, 1024, 4096)
        frames_per_batch = int(np.clip(frame_count // 128, self.min_batch_frames, max_batch_frames))
        # A checkpoint holds the stack's own weights, and a stream's blocks are read later.
        padding = AttributePadding(spec, is_enabled=self.checkpoint is None and block_stream is None)
        padded_params, result = finetune(
            padding.spec,
            padding.pad_params(params),
            padding.drop_unread_attributes(inputs),
            labels,
            get_adamw(float(self.learning_rate), weight_decay=0.1),
            epochs=self.epochs,
            batch_size=max(1, round(frames_per_batch / row_length)),
            dropout=self.dropout,
            input_dropout=self.input_dropout,
            context_shuffling=self.context_shuffling,
            supervision=0.5,
            averaging=0.995,
            dev=dev_data and (padding.drop_unread_attributes(dev_data[0]), dev_data[1]),
            dev_decoding=self.dev_decoding,
            measure_objective=measure_objective,
            patience=max(4, self.epochs // 3),
            checkpoint=self.checkpoint,
            seed=self.seed,
            mesh=self.mesh,
            block_stream=block_stream,
        )
        return padding.trim_params(padded_params), result

    def train_hidden_crf(
        self, corpus: Corpus, latent: Literal["sum", "max"], initial_params: Params | None = None
    ) -> FittedStack:
        """Trains a single chain layer in which each label has several hidden states.

        Args:
            corpus: The result of `Corpus.add_hidden_states`.
            latent: Whether the objective has the sum or the maximum over the state paths of the labels.
            initial_params: The weights of a warm start. None starts from random weights.

        Returns:
            The trained stack.
        """
        spec = corpus.build_spec(self.layers)
        params = initial_params or jax.device_get(initialize_params(spec, corpus, self.seed))
        inputs, candidate_mask = corpus.pack(tight=True)
        layerwise_options: dict[str, Any] = {
            "c1": self.c1,
            "c2": self.c2,
            "support": self.support,
            "optimizer": optim.Lbfgs(self.max_iterations, delta=self.delta),
            "mesh": self.mesh,
            "checkpoint": self.checkpoint,
        }
        # Viterbi training from random weights would keep their poor alignments, so it also starts with the sum.
        if latent == "sum" or initial_params is None:
            params, result = layerwise(spec, inputs, candidate_mask, start=params, **layerwise_options)
        if latent == "max":
            params, result = realigning(spec, params, inputs, candidate_mask, **layerwise_options)
        return corpus.to_fitted_stack(spec, params, result)


def initialize_params(spec: StackSpec, corpus: Corpus, seed: int, hidden_weight_scale: float = 1.0) -> Params:
    """Draws random weights, after checking that they fit in memory, and scales those of the hidden layers."""
    check_size(spec, Inputs(corpus.frames.dense, corpus.frames.ids), None)  # type: ignore[arg-type]
    return tuple(
        jax.tree.map(lambda weights: hidden_weight_scale * np.asarray(weights), params) if layer.states else params
        for layer, params in zip(spec.layers, draw_initial_params(spec, seed), strict=True)
    )


def pretrain_hidden_layers(
    spec: StackSpec, params: Params, frames: Frames, settings: Pretraining, seed: int, mesh: Mesh | None
) -> tuple[Params, optim.Result]:
    """Pre-trains the layers below the top one on unlabeled frames. The top layer's weights are returned unchanged."""
    optimizer = get_adamw(_PRETRAINING_LEARNING_RATE, weight_decay=0.0)
    return pretrain(spec, params, split_into_rows(spec, frames), optimizer, settings=settings, seed=seed, mesh=mesh)


@functools.lru_cache(maxsize=8)
def get_adamw(learning_rate: float, weight_decay: float) -> "optax.GradientTransformation":
    """Returns AdamW. It is cached because it is a static argument: a new instance would be compiled again."""
    import optax

    return optax.adamw(learning_rate, weight_decay=weight_decay)
