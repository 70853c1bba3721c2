"""The deep-structured CRF tagger."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import numpy as np

from dscrf_jax import metrics, training
from dscrf_jax.batching.devices import mesh_of
from dscrf_jax.errors import InputError
from dscrf_jax.estimators._fit_data import check_scratch_argument
from dscrf_jax.estimators._process import check_not_forked
from dscrf_jax.estimators._storable import resolve_seed
from dscrf_jax.estimators._tagger import AuxiliaryFitData, LabelSequences, Tagger
from dscrf_jax.labels.constraints import ConstraintSetting
from dscrf_jax.labels.encoding import to_optional_list
from dscrf_jax.model import LayerSpec, Params, StackSpec
from dscrf_jax.serialization import PathLike, saved_as
from dscrf_jax.training import Corpus, FittedStack, RawSequence, Recipe
from dscrf_jax.validation import check_argument, check_number, check_positive, is_flag

_SUPPRESSED_BIAS = -50.0
_JOINT_SETTING_NAMES = ("learning_rate", "dropout", "input_dropout")
_LAYERWISE_SETTING_NAMES = ("c1", "c2", "dense_c2", "folds", "max_iterations", "pairs")
# The settings that replace the `Recipe` field of the same name unless they are None.
_RECIPE_OVERRIDE_NAMES = (
    "span_ends",
    "epochs",
    "checkpoint",
    "c1",
    "dense_c2",
    "folds",
    "max_iterations",
    *_JOINT_SETTING_NAMES,
)


@saved_as("DeepCRF")
@dataclasses.dataclass(kw_only=True, eq=False)
class DeepCRF(Tagger):
    """A deep-structured CRF: a stack of CRF layers under a linear-chain top layer.

    Each layer reads the posteriors of the layers below it. Dense features are standardized first.

    The shared settings, such as `features` and `gazetteers`, are described under [`Tagger`][dscrf_jax.Tagger].

    The `deep` preset chooses its context, its blend with a linear CRF, its calibration and its decision rule on
    validation data. `result_.selected_model` names the outcome: `"deep+linear"` (a blend of the two), `"deep"`,
    `"tuned-linear"` (the linear CRF alone) or `"linear"` (exactly the `linear` preset, for fewer than 300 tokens). It
    is None where nothing is selected: with another preset, with `layers`, or with `epochs=0`.

    Args:
        preset: `"deep"`, `"stacked"` or `"linear"`. It supplies each setting below that is None.
        constraints: As for `Tagger`, but `"auto"` by default.
        layers: A custom stack, bottom first, that ends in `LayerSpec(chain=True, ...)`. It is trained jointly if it has
            a hidden layer (one with `states`), and otherwise layer by layer, unless `epochs` is set.
        knots: The number of spline features per continuous feature (eq. 5). 0 disables splines.
        span_ends: Whether to split each `B-` and `I-` label into two states, by whether its span continues.
        c1: The weight of the L1 penalty in layer-wise training.
        c2: The weight of the L2 penalty in layer-wise training.
        dense_c2: That weight for the dense features. Without sparse features it defaults to `c2`. Beside them, as for
            word vectors in feature dicts, the default is at least 0.04 times their number.
        folds: The number of folds for cross-fitting the posteriors in layer-wise training. 0 disables it.
        pairs: Which attribute-label pairs get a weight in layer-wise training, as in `training.Support`.
        max_iterations: The maximum number of L-BFGS iterations per layer.
        pretrain: True, or `training.Pretraining` settings, to pre-train the hidden layers on their entropies.
        epochs: The maximum number of epochs of joint training by AdamW. 0 trains layer by layer instead.
        learning_rate: The learning rate of joint training.
        dropout: The dropout rate of the lower layers' outputs in joint training.
        input_dropout: The dropout rate of the observations in joint training.
    """

    preset: str = "deep"
    constraints: ConstraintSetting = "auto"
    layers: Sequence[LayerSpec] | None = None
    knots: int = 0
    span_ends: bool | None = None
    c1: float = 0.0
    c2: float | None = None
    dense_c2: float | None = None
    folds: int | None = None
    pairs: Literal["seen", "frequent", "all"] = "frequent"
    max_iterations: int | None = None
    pretrain: bool | training.Pretraining = False
    epochs: int | None = None
    learning_rate: float | None = None
    dropout: float | None = None
    input_dropout: float | None = None

    def fit_stream(
        self,
        examples: Iterable[training.StreamExample],
        scratch: PathLike | None = None,
        *,
        X_dev: Sequence[RawSequence] | None = None,
        y_dev: LabelSequences | None = None,
        is_partitioned: bool = False,
    ) -> Self:
        """Trains the `deep` preset on a corpus that does not fit in memory.

        Up to 130,000 tokens, the model is the same as that of `fit`. For a larger corpus, a sample of that size chooses
        the stack, only the most frequent attributes are kept, and the validation data is never trained on.

        Args:
            examples: Pairs `(sequence, labels)`, or triples that add a weight. They are iterated once.
            scratch: The directory that holds the encoded corpus during training. None is the system's temporary one.
            X_dev: Development sequences, which replace the validation data that is otherwise held out.
            y_dev: Their labels.
            is_partitioned: With several processes, whether each has its own part of the corpus in `examples`. Otherwise
                each iterates over all of it, and encodes and stores only its share.

        Returns:
            This estimator.

        Raises:
            InputError: The data or a setting is invalid, `hash_bits` is set, or the settings do not select the `deep`
                preset's procedure.
            ModelError: `checkpoint` holds a model, or the checkpoint of another fit.
            TrainingError: The optimizer failed. The estimator is then unchanged.
        """
        check_not_forked()
        check_scratch_argument(scratch)
        self._check_settings()
        if (X_dev is None) != (y_dev is None):
            raise InputError("X_dev and y_dev must be given together")
        if self.preset != "deep" or self.layers is not None or self.epochs == 0 or self._is_warm_start:
            raise InputError(
                "fit_stream needs preset='deep', without layers, epochs=0 or a warm start; "
                "for a linear model, use CRF.fit_stream"
            )
        if self.hash_bits is not None:
            raise InputError(
                f"the streamed deep preset does not support hash_bits, got {self.hash_bits}; "
                "omit it, since the vocabulary is already bounded"
            )
        self._check_unused_settings(("folds",), is_joint_training=True)
        auxiliary_data = AuxiliaryFitData([], to_optional_list(X_dev), to_optional_list(y_dev), X_unlabeled=None)
        mesh = mesh_of(self.devices)
        corpus = training.encode_deep_stream(self._make_encoder(), examples, scratch, mesh, is_partitioned)
        if isinstance(corpus, Corpus):
            return self._finish_fit(self._train(corpus, auxiliary_data))
        fitted_stack = training.train_streamed_deep_preset(
            corpus,
            scale_features=functools.partial(self._scale_features, knots=self.knots),
            build_recipe=self._build_recipe,
            encode_dev=functools.partial(auxiliary_data.encode_dev, warn_if_dropped=True),
            pass_count=self.epochs,
            seed=resolve_seed(self.random_state),
        )
        return self._finish_fit(fitted_stack)

    def _check_settings(self) -> None:
        super()._check_settings()
        is_valid_pretrain = isinstance(self.pretrain, training.Pretraining | None) or is_flag(self.pretrain)
        check_argument(is_valid_pretrain, "pretrain", "True, False or a training.Pretraining", self.pretrain)
        if self.learning_rate is not None:
            check_positive("learning_rate", self.learning_rate)
        if self.dense_c2 is not None:
            check_number("dense_c2", self.dense_c2, 0)
        if self._is_warm_start and self.pipeline_.scaling is not None:
            self._check_unchanged("knots", self.pipeline_.scaling.knots)

    def _train(self, corpus: Corpus, auxiliary_data: AuxiliaryFitData) -> FittedStack:
        if auxiliary_data.X_unlabeled is not None and (self._is_warm_start or not self.pretrain):
            raise InputError("X_unlabelled is only used in pre-training: pass pretrain=True, and no warm start")
        if self._is_warm_start:
            auxiliary_data.encode_dev(corpus)  # A warm start does not use the development data, but validates it.
            return self._continue_training(corpus)

        corpus = self._scale_features(corpus, self.knots)
        recipe = self._build_recipe(corpus)
        is_joint_training = recipe.epochs > 0
        dev_corpus = auxiliary_data.encode_dev(corpus, warn_if_dropped=is_joint_training)
        pretraining_frames = auxiliary_data.encode_pretraining_frames(corpus)
        if is_joint_training and self.preset == "deep" and self.layers is None:
            # The other layer-wise settings apply to the linear candidates.
            self._check_unused_settings(("folds",), is_joint_training)
            return training.train_deep_preset(
                recipe,
                corpus,
                dev_corpus,
                pretraining_frames,
                force_span_ends=bool(self.span_ends),
                groups=auxiliary_data.groups,
            )
        self._check_unused_settings(
            _LAYERWISE_SETTING_NAMES if is_joint_training else _JOINT_SETTING_NAMES, is_joint_training
        )
        return recipe.train(corpus, dev_corpus, pretraining_frames)

    def _check_unused_settings(self, setting_names: Sequence[str], is_joint_training: bool) -> None:
        for setting_name in setting_names:
            if getattr(self, setting_name) != getattr(DeepCRF, setting_name):
                training_description = (
                    "jointly, unless epochs=0" if is_joint_training else "layer by layer, unless epochs is above 0"
                )
                raise InputError(f"{setting_name} would have no effect: this stack is trained {training_description}")

    def _continue_training(self, corpus: Corpus) -> FittedStack:
        """Freezes the hidden layers, and trains those above them by L-BFGS from their current weights."""
        recipe = dataclasses.replace(self._build_recipe(corpus), checkpoint=None)  # That one belongs to the first fit.
        if self.layers is not None and tuple(self.layers) != self.spec_.layers:
            raise InputError("a warm start keeps the layers that the model already has, but layers differs from them")
        if len(self.states_) > len(self.classes_):
            if metrics.likely_scheme(corpus.states) != "BIO":
                raise InputError("this model's states are for BIO labels, so a warm start cannot add E, S, L or U ones")
            corpus = corpus.add_span_end_states()
        spec = corpus.build_spec(self.spec_.layers)
        initial_params = self._get_warm_start_params(corpus, spec)
        assert initial_params is not None
        params, result = recipe.train_layerwise(
            spec,
            *corpus.pack(tight=True),
            fixed_params=self._suppress_new_states(corpus, spec, initial_params[: spec.hidden_depth]),
            initial_params=initial_params,
        )
        result = dataclasses.replace(result, selected_model=self.result_.selected_model, decoding=self.result_.decoding)
        return corpus.to_fitted_stack(spec, params, result)

    def _suppress_new_states(self, corpus: Corpus, spec: StackSpec, frozen_params: Params) -> Params:
        """Gives new labels no probability in the frozen layers of labels, whose other outputs thus do not change."""
        is_new_state = np.array([name not in self.state_names_ for name in self._name_states(corpus.states)])
        return tuple(
            params.replace(bias=np.where(is_new_state, _SUPPRESSED_BIAS, params.bias))
            if layer.states is None and params.bias is not None
            else params
            for layer, params in zip(spec.layers, frozen_params, strict=False)
        )

    def _build_recipe(self, corpus: Corpus) -> Recipe:
        """Applies this estimator's settings to the defaults of its preset."""
        recipe_overrides = {
            name: getattr(self, name) for name in _RECIPE_OVERRIDE_NAMES if getattr(self, name) is not None
        }
        if self.input_dropout is not None:
            recipe_overrides["window_input_dropout"] = None
        if self.dense_c2 is not None:
            if corpus.frames.dense is None:
                raise InputError("dense_c2 is for dense features, and these sequences have none")
            recipe_overrides["dense_c2_factors"] = (1.0,)
        recipe = dataclasses.replace(
            training.build_recipe(self.preset, corpus, self.layers, self.c2, is_layerwise=self.epochs == 0),
            support=self._make_support(self.pairs, all_transitions=self.pairs != "seen"),
            pretrain=self._get_pretraining(),
            seed=resolve_seed(self.random_state),
            mesh=mesh_of(self.devices),
            **recipe_overrides,
        )
        spec = corpus.build_spec(recipe.layers)
        if spec.pooled:
            raise InputError("a pooled layer gives one label per sequence: use DeepCRFClassifier")
        if spec.hidden_depth and not recipe.epochs and recipe.pretrain is None:
            raise InputError("hidden layers learn nothing with epochs=0 unless pretrain=True")
        return recipe

    def _get_pretraining(self) -> training.Pretraining | None:
        if isinstance(self.pretrain, training.Pretraining):
            return self.pretrain
        return training.Pretraining() if self.pretrain else None
