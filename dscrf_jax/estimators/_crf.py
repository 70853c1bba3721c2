"""The linear-chain CRF, with CRFsuite's model and objective, and sklearn-crfsuite's interface."""

import dataclasses
import json
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, Literal, Self

from dscrf_jax import optim, training
from dscrf_jax.batching.devices import mesh_of
from dscrf_jax.errors import InputError
from dscrf_jax.estimators._fit_data import check_scratch_argument
from dscrf_jax.estimators._process import check_not_forked
from dscrf_jax.estimators._settings import CrfsuiteArguments
from dscrf_jax.estimators._storable import resolve_seed
from dscrf_jax.estimators._tagger import AuxiliaryFitData, LabelSequences, Tagger
from dscrf_jax.labels.encoding import Label, to_optional_list
from dscrf_jax.model import LayerSpec, StackSpec
from dscrf_jax.serialization import PathLike, saved_as
from dscrf_jax.training import Corpus, FittedStack, RawSequence


@saved_as("CRF")
@dataclasses.dataclass(kw_only=True, eq=False)
class CRF(Tagger):
    """A linear-chain CRF that minimizes `-sum log p(y | x) + c1 sum |w| + c2 sum w^2`.

    As in CRFsuite, it has no bias, start or end weights by default, and attribute-label pairs that do not occur in
    training score 0. The arguments have the same meaning as in sklearn-crfsuite, and None selects the default of each.
    An argument that cannot be honored raises `InputError`.

    The shared settings, such as `features` and `gazetteers`, are described under [`Tagger`][dscrf_jax.Tagger].

    Reference: Lafferty, McCallum and Pereira (2001), "Conditional Random Fields: Probabilistic Models for Segmenting
    and Labeling Sequence Data".

    Args:
        algorithm: `"lbfgs"` (OWL-QN if `c1` is set), or `"l2sgd"`, `"ap"` or `"pa"` as in `training.Online`.
        c1: The weight of the L1 penalty.
        c2: The weight of the L2 penalty.
        all_possible_states: Whether every attribute-label pair gets a weight. Dense features always have one per label.
        all_possible_transitions: Whether every pair of labels gets a weight. As in CRFsuite, `min_freq` above 0
            overrides both settings for feature dicts and lists. With `features`, it only drops rare attributes, as in
            CRF++.
        bias: Whether each label gets a bias, and weights for starting and for ending a sequence.
        max_iterations: The maximum number of iterations or epochs. For L-BFGS, 0 disables the limit.
        num_memories: The number of updates that L-BFGS stores.
        epsilon: The convergence threshold: on the gradient for L-BFGS, and on the mean loss for `"ap"` and `"pa"`.
        period: The number of iterations over which `delta` is measured. For L-BFGS, 0 disables that test.
        delta: Training stops when `period` iterations improve the objective by less than this fraction.
        max_linesearch: The maximum number of trials in one line search.
        calibration_eta: The central learning rate that `"l2sgd"` tries. The default is 0.1.
        calibration_rate: The ratio of adjacent learning rates. The default is 2.
        calibration_samples: The approximate number of sequences on which the learning rates are compared.
        calibration_candidates: The number of learning rates on each side of the central one. The default is 10.
        calibration_max_trials: The maximum number of learning rates to try. The default is 20.
        pa_type: The passive-aggressive variant: 0 has no slack, 1 is PA-I, and 2 is PA-II.
        c: The aggressiveness of PA-I and PA-II.
        error_sensitive: Whether the passive-aggressive margin is the square root of the error count, instead of 1.
        averaging: Whether passive-aggressive training returns the mean of the weights over all updates.
        verbose: Whether to print the final status and the development accuracy to standard error.
        linesearch: Not supported. There is one line search.
        variance: Not supported. It belongs to AROW.
        gamma: Not supported. It belongs to AROW.
        model_filename: Not supported. Use `from_crfsuite` and `save`.
        keep_tempfiles: Not supported. Training creates no temporary file.
        trainer_cls: Not supported. Read `training_log_` instead.

    Examples:
        >>> crf = CRF(c2=0.1).fit([[{"word": "the"}, {"word": "cat"}]], [["DET", "NOUN"]])
        >>> crf.predict([[{"word": "the"}, {"word": "dog"}]])
        [['DET', 'NOUN']]
    """

    algorithm: str | None = dataclasses.field(default="lbfgs", kw_only=False)
    c1: float | None = 0.0
    c2: float | None = 1.0
    all_possible_states: bool | None = False
    all_possible_transitions: bool | None = False
    bias: bool = False
    max_iterations: int | None = None
    num_memories: int | None = None
    epsilon: float | None = None
    period: int | None = None
    delta: float | None = None
    max_linesearch: int | None = None
    calibration_eta: float | None = None
    calibration_rate: float | None = None
    calibration_samples: int | None = None
    calibration_candidates: int | None = None
    calibration_max_trials: int | None = None
    pa_type: int | None = None
    c: float | None = None
    error_sensitive: bool | None = None
    averaging: bool | None = None
    verbose: bool | int = False
    linesearch: None = None
    variance: None = None
    gamma: None = None
    model_filename: None = None
    keep_tempfiles: bool = False
    trainer_cls: None = None

    def __post_init__(self) -> None:
        self._get_arguments().check_supported()

    def fit(
        self,
        X: Sequence[RawSequence],
        y: LabelSequences,
        X_dev: Sequence[RawSequence] | None = None,
        y_dev: LabelSequences | None = None,
        X_unlabelled: Sequence[RawSequence] | None = None,
        sample_weight: Sequence[float] | None = None,
        groups: Iterable[Hashable] | None = None,
    ) -> Self:
        """Trains the model.

        Args:
            X: The training sequences.
            y: The labels of each sequence: strings or integers, None if unknown, or sets of candidates. For a raw
                text, its spans as `(start, end, label)` with character offsets.
            X_dev: Development sequences. They do not affect training. Their accuracy is stored as
                `training_log_.last_iteration["item_accuracy_float"]`.
            y_dev: Their labels.
            X_unlabelled: Must be None, since a linear CRF has no hidden layer to pre-train.
            sample_weight: The weight of each training sequence.
            groups: The group of each training sequence. It has no effect, since a linear CRF holds out no data.

        Returns:
            This estimator.

        Raises:
            InputError: The data or a setting is invalid.
            TrainingError: The optimizer failed. The estimator is then unchanged.
        """
        if X_unlabelled is not None:
            raise InputError("a linear CRF cannot learn from X_unlabelled: use DeepCRF(pretrain=True)")
        X_dev = to_optional_list(X_dev)
        y_dev = to_optional_list(y_dev)
        super().fit(X, y, X_dev, y_dev, sample_weight=sample_weight, groups=groups)
        if X_dev is not None and y_dev is not None:
            self.training_log_.last_iteration["item_accuracy_float"] = self.score(X_dev, y_dev)
        self._print_status()
        return self

    def fit_stream(
        self,
        examples: Iterable[training.StreamExample],
        scratch: PathLike | None = None,
        *,
        is_partitioned: bool = False,
    ) -> Self:
        """Trains by L-BFGS on a corpus that does not fit in memory. The model is the same as that of `fit`.

        Args:
            examples: Pairs `(sequence, labels)`, or triples that add a weight. They are iterated once.
            scratch: The directory that holds the encoded corpus during training. None is the system's temporary one.
            is_partitioned: With several processes, whether each has its own part of the corpus in `examples`. Otherwise
                each iterates over all of it, and encodes and stores only its share.

        Returns:
            This estimator.

        Raises:
            InputError: The data or a setting is invalid, `algorithm` is not `"lbfgs"`, or `degree` is above 1.
            TrainingError: The optimizer failed. The estimator is then unchanged.
        """
        check_not_forked()
        check_scratch_argument(scratch)
        self._check_settings()
        optimizer = self._get_arguments().build_optimizer()
        if isinstance(optimizer, training.Online):
            raise InputError(f"fit_stream needs algorithm='lbfgs', not {self.algorithm!r}")
        if self.degree != 1 and not self._is_warm_start:
            raise InputError("fit_stream cannot standardize for a degree above 1; expand the frames with polynomial")
        lbfgs_keywords = self._get_lbfgs_keywords(optimizer)
        spooled_corpus = training.spool_corpus(
            self._make_encoder(), examples, scratch, mesh_of(self.devices), is_partitioned
        )
        corpus = spooled_corpus.prototype
        spec = self._build_spec(corpus)
        initial_params = self._get_warm_start_params(corpus, spec)
        params, result = training.streamed(
            spec,
            spooled_corpus.pack_shards(),
            start=initial_params,
            is_partitioned=spooled_corpus.mesh is not None,
            **lbfgs_keywords,
        )
        self._finish_fit(corpus.to_fitted_stack(spec, params, result))
        self._print_status()
        return self

    @property
    def state_features_(self) -> dict[tuple[str, Label], float]:
        """The nonzero weight of each `(attribute, label)` pair."""
        return self._get_cached("state_features", lambda: self._collect_weights("sparse", "dense"))

    @property
    def transition_features_(self) -> dict[tuple[Label, Label], float]:
        """The nonzero weight of each `(label, next label)` pair."""
        return self._get_cached("transition_features", lambda: self._collect_weights("transitions"))

    @property
    def attributes_(self) -> list[str]:
        """The attributes that have a nonzero weight."""
        return self._get_cached("attributes", lambda: list(dict.fromkeys(name for name, _ in self.state_features_)))

    @property
    def num_attributes_(self) -> int:
        """The length of `attributes_`."""
        return len(self.attributes_)

    @property
    def size_(self) -> int:
        """The size of the saved model in bytes, before compression."""
        return self._get_cached("size", self._compute_saved_size)

    @property
    def training_log_(self) -> SimpleNamespace:
        """The list `iterations`, with a dict of `num` and `loss` per iteration, and its last dict, `last_iteration`."""
        return self._get_cached("training_log", lambda: _build_training_log(self.result_))

    @property
    def tagger_(self) -> "SequenceTagger":
        """An object with `pycrfsuite.Tagger`'s methods `set`, `tag`, `labels`, `probability` and `marginal`."""
        return self._get_cached("tagger", lambda: SequenceTagger(self))

    def _check_settings(self) -> None:
        crfsuite_arguments = self._get_arguments()
        crfsuite_arguments.check_supported()
        super()._check_settings()
        crfsuite_arguments.build_optimizer()

    def _train(self, corpus: Corpus, auxiliary_data: AuxiliaryFitData) -> FittedStack:
        auxiliary_data.encode_dev(corpus)  # Reports invalid development data before training, not after it.
        if self.degree != 1:  # Otherwise the features are used as given, as in CRFsuite.
            corpus = self._scale_features(corpus)
        spec = self._build_spec(corpus)
        initial_params = self._get_warm_start_params(corpus, spec)
        seed = resolve_seed(self.random_state)
        optimizer = self._get_arguments().build_optimizer()
        if isinstance(optimizer, training.Online):
            params, result = training.online(
                spec, *corpus.pack(), optimizer, support=self._choose_support(), start=initial_params, seed=seed
            )
        else:
            params, result = training.layerwise(
                spec, *corpus.pack(tight=True), start=initial_params, seed=seed, **self._get_lbfgs_keywords(optimizer)
            )
        return corpus.to_fitted_stack(spec, params, result)

    def _get_arguments(self) -> CrfsuiteArguments:
        defaults = {field.name: field.default for field in dataclasses.fields(CRF)}
        return CrfsuiteArguments(self.get_params(), defaults)

    def _build_spec(self, corpus: Corpus) -> StackSpec:
        return corpus.build_spec([LayerSpec(chain=True, bias=bool(self.bias))])

    def _get_lbfgs_keywords(self, optimizer: optim.Lbfgs) -> dict[str, Any]:
        """Returns the keyword arguments that `training.layerwise` and `training.streamed` share."""
        crfsuite_arguments = self._get_arguments()
        return {
            "c1": crfsuite_arguments.get("c1"),
            "c2": crfsuite_arguments.get("c2"),
            "support": self._choose_support(),
            "optimizer": optimizer,
            "mesh": mesh_of(self.devices),
            "checkpoint": self.checkpoint,
        }

    def _choose_support(self) -> training.Support:
        if self.features is None and (self.min_freq or 0) > 0:
            # CRFsuite adds the unobserved pairs with a frequency of 0, so its threshold removes them again.
            return self._make_support("seen", all_transitions=False)
        pair_selection: Literal["all", "seen"] = "all" if self.all_possible_states else "seen"
        return self._make_support(pair_selection, all_transitions=bool(self.all_possible_transitions))

    def _print_status(self) -> None:
        if self.verbose:
            print(f"{self.result_.status}: {self.training_log_.last_iteration}", file=sys.stderr)

    def _get_cached[Value](self, cache_key: str, compute_value: Callable[[], Value]) -> Value:
        """Computes a value once per fit."""
        self._check_fitted()
        if cache_key not in self._derived:
            self._derived[cache_key] = compute_value()
        return self._derived[cache_key]

    def _collect_weights(self, *weight_kinds: str) -> dict[tuple[Any, Label], float]:
        return {
            (weight.feature, weight.label): weight.value for weight in self.weights() if weight.kind in weight_kinds
        }

    def _compute_saved_size(self) -> int:
        description, arrays = self._serialize_state()
        return len(json.dumps(description)) + sum(array.nbytes for array in arrays.values())


class SequenceTagger:
    """The interface of `pycrfsuite.Tagger`, which queries one current sequence. Like that, it is not thread-safe.

    Args:
        model: The fitted tagger.
    """

    def __init__(self, model: Tagger) -> None:
        self._model = model
        self._sequence: RawSequence = []
        self._marginals: list[dict[Label, float]] | None = None

    def labels(self) -> list[Label]:
        """Returns the labels of the model."""
        return list(self._model.classes_)

    def set(self, xseq: RawSequence) -> None:
        """Makes `xseq` the current sequence."""
        self._sequence = xseq
        self._marginals = None

    def tag(self, xseq: RawSequence | None = None) -> list[Label]:
        """Returns the predicted labels of the current sequence, after setting it to `xseq` if that is given."""
        if xseq is not None:
            self.set(xseq)
        return self._model.predict_single(self._sequence)

    def probability(self, yseq: Sequence[Label]) -> float:
        """Returns the probability of the labels `yseq` for the current sequence."""
        return self._model.path_probability([self._sequence], [yseq])[0]

    def marginal(self, y: Label, pos: int) -> float:
        """Returns the probability of the label `y` at the position `pos` of the current sequence."""
        if self._marginals is None:
            self._marginals = self._model.predict_marginals_single(self._sequence)
        return self._marginals[pos][y]


def _build_training_log(result: optim.Result) -> SimpleNamespace:
    losses = [row.get("objective", row.get("loss")) for row in result.history]
    iterations = [{"num": iteration_number, "loss": loss} for iteration_number, loss in enumerate(losses, 1)]
    last_iteration = iterations[-1] if iterations else {"num": 0, "loss": result.objective}
    return SimpleNamespace(iterations=iterations, last_iteration=last_iteration)
