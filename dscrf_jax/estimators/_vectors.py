"""Gaussian and log-linear classifiers of feature vectors. Each converts to the other."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, Self

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from dscrf_jax import batching, criteria, generative, jit, limits, optim, training
from dscrf_jax.errors import InputError
from dscrf_jax.estimators._classification import (
    Classifier,
    ClassLabels,
    SampleWeights,
    compute_class_posteriors,
    encode_class_labels,
)
from dscrf_jax.estimators._process import check_not_forked
from dscrf_jax.estimators._storable import resolve_seed
from dscrf_jax.features import (
    Scaling,
    compute_constant_bounds,
    fit_vector_scaling,
    get_column_names,
    monomials,
    read_vectors,
    remove_corrupt_values,
    remove_outliers,
)
from dscrf_jax.generative import Mixtures, standardization
from dscrf_jax.model import LogLinear
from dscrf_jax.serialization import Arrays, Description, from_json, saved_as, to_json
from dscrf_jax.validation import check_choice, check_integer

Vectors = Float[ArrayLike, "examples dim"] | Sequence[Sequence[float]]

_VALUES_PER_BLOCK = 2**21
_MIN_GAUSSIAN_BLOCK_ROWS = 256
_SYMMETRY_BREAKING_NOISE_STD = 0.1

_score_log_linear = jit.stored_jit(LogLinear.scores)


class VectorClassifier(Classifier):
    """The base class of the classifiers of the rows of an `(examples, dim)` array or DataFrame.

    Attributes:
        feature_names_in_: The column names, if `X` was a DataFrame in training. Later DataFrames are matched by name.
    """

    feature_names_in_: np.ndarray

    @property
    @abc.abstractmethod
    def n_features_in_(self) -> int:
        """The number of columns."""

    @property
    def n_iter_(self) -> int:
        """The number of iterations in the last stage of training."""
        return self.result_.iterations

    def _get_feature_names(self) -> list[str]:
        return list(getattr(self, "feature_names_in_", ()))

    def _set_feature_names(self, feature_names: Sequence[str]) -> None:
        vars(self).pop("feature_names_in_", None)
        if feature_names:
            self.feature_names_in_ = np.array(feature_names, object)

    def _read_vectors(self, X: Vectors) -> Float[np.ndarray, "examples dim"]:
        """Returns `X` in the column order of training."""
        self._check_fitted()
        check_not_forked()
        return read_vectors(X, self.n_features_in_, self._get_feature_names(), type(self).__name__)


@saved_as("GaussianClassifier")
@dataclasses.dataclass(kw_only=True, eq=False)
class GaussianClassifier(VectorClassifier):
    """A Bayes classifier with one Gaussian, or one Gaussian mixture, per class.

    Args:
        covariance: The covariance structure, as in `generative.Form`.
        components: The number of mixture components per class.
        variance_floor: The minimum variance, as a fraction of the data's variance.
        criterion: With one other than `"maximum_likelihood"`, the EM model is trained further in log-linear form:
            `"mmi"`, `"mce"`, `"squared_error"`, or a function as in `dscrf_jax.criteria`.
        c2: In that further training, the L2 penalty on the distance from the EM model.
        max_iterations: The iteration limit of EM, and of the further training.
        random_state: The seed for splitting components. None draws a new one.

    Attributes:
        mixtures_: The class-conditional densities, in the units of `X`.
        log_priors_: The log prior of each class.
        clip_bounds_: As in `features.Scaling`. They fix a feature that was constant in training at its value.

    Examples:
        >>> X, y = [[0.0], [0.2], [3.0], [3.4]], ["low", "low", "high", "high"]
        >>> GaussianClassifier().fit(X, y).predict([[0.5], [2.9]]).tolist()
        ['low', 'high']
    """

    covariance: generative.Covariance = "diagonal"
    components: int = 1
    variance_floor: float = generative.Form.floor
    criterion: str | criteria.Criterion = "maximum_likelihood"
    c2: float = 1.0
    max_iterations: int = 1000
    random_state: int | None = 0

    def fit(self, X: Vectors, y: ClassLabels, sample_weight: SampleWeights = None) -> Self:
        """Trains the model. Rare outliers are imputed first.

        Args:
            X: An array or DataFrame with one row per example.
            y: One label per row: a string, an integer, a bool or a whole float.
            sample_weight: A non-negative weight per row.

        Returns:
            This estimator.

        Raises:
            InputError: A setting or the data is invalid.
            TrainingError: The optimiser failed.
        """
        check_not_forked()
        feature_names = get_column_names(X)
        vectors = read_vectors(X)
        covariance_form = generative.Form(self.covariance, self.variance_floor)
        classes, labels, weights = encode_class_labels(y, len(vectors), sample_weight)
        vectors = remove_outliers(vectors, labels, weights)
        criterion = criteria.named(self.criterion)
        mixtures, result = generative.fit_mixtures(
            vectors,
            labels,
            components=self.components,
            form=covariance_form,
            weights=weights,
            rounds=dataclasses.replace(generative.DEFAULT_ROUNDS, max_iterations=self.max_iterations),
            seed=resolve_seed(self.random_state),
        )
        with np.errstate(divide="ignore"):
            log_priors = np.log(np.bincount(labels, weights) / weights.sum())
        if criterion is not criteria.maximum_likelihood:
            scaling, em_model = standardization.convert_to_scaled_log_linear(mixtures, log_priors)
            model, result = training.discriminative(
                LogLinear.of_features,
                em_model,
                _expand_features(em_model, scaling, vectors),
                labels,
                criterion=criterion,
                c2=self.c2,
                anchor=em_model,
                weights=weights,
                optimizer=optim.Lbfgs(self.max_iterations),
            )
            mixtures, log_priors = standardization.convert_to_unscaled_mixtures(scaling, model)
        self._set_fitted_state(classes, mixtures, log_priors, result, compute_constant_bounds(vectors), feature_names)
        optim.warn_if_not_converged(result)
        return self

    @property
    def n_features_in_(self) -> int:
        """The number of columns."""
        return self.mixtures_.means.shape[-1]

    def predict_proba(self, X: Vectors) -> Float[np.ndarray, "examples classes"]:
        """Computes class probabilities by Bayes' rule.

        Args:
            X: An array or DataFrame with the columns of training.

        Returns:
            Each row's probabilities, in the order of `classes_`.

        Raises:
            InputError: `X` has other columns, or a value that is not finite.
        """
        vectors = self._read_vectors(X)
        scaling = standardization.compute_model_scaling(self.mixtures_, self.log_priors_)
        scaling = dataclasses.replace(scaling, clip_bounds=self.clip_bounds_)
        mixtures = standardization.scale_mixtures(scaling, self.mixtures_)
        values_per_row = mixtures.means.size if mixtures.full else mixtures.log_weights.size
        max_rows = max(_VALUES_PER_BLOCK // values_per_row, _MIN_GAUSSIAN_BLOCK_ROWS)
        scores = batching.map_rows(jax.device_put(mixtures).scores, scaling(vectors), max_rows=max_rows)
        return compute_class_posteriors(scores + self.log_priors_)

    def to_log_linear(self, **settings: Any) -> "LogLinearClassifier":
        """Converts the model to log-linear form.

        Args:
            **settings: Further settings of the `LogLinearClassifier`.

        Returns:
            A fitted classifier with the same posteriors. Its `fit` continues from these weights.
        """
        self._check_fitted()
        scaling, model = standardization.convert_to_scaled_log_linear(self.mixtures_, self.log_priors_)
        scaling = dataclasses.replace(scaling, clip_bounds=self.clip_bounds_)
        classifier = LogLinearClassifier(
            degree=model.degree, cross_terms=model.cross_terms, components=model.bias.shape[1], warm_start=True
        ).set_params(**settings)
        classifier._set_fitted_state(self.classes_.tolist(), scaling, model, self.result_, self._get_feature_names())
        return classifier

    def _set_fitted_state(
        self,
        classes: Sequence[object],
        mixtures: Mixtures,
        log_priors: np.ndarray,
        result: optim.Result,
        clip_bounds: list[list[float]],
        feature_names: Sequence[str],
    ) -> None:
        self._set_classes_and_result(classes, result)
        self._set_feature_names(feature_names)
        self.mixtures_ = mixtures
        self.log_priors_ = log_priors
        self.clip_bounds_ = clip_bounds

    def _serialize_state(self) -> tuple[Description, Arrays]:
        description = {
            "labels": self.classes_.tolist(),
            "result": to_json(self.result_),
            "clip_bounds": self.clip_bounds_,
            "feature_names": self._get_feature_names(),
        }
        return description, {
            "log_weights": np.array(self.mixtures_.log_weights),
            "means": np.array(self.mixtures_.means),
            "covariances": np.array(self.mixtures_.covariances),
            "log_priors": np.array(self.log_priors_),
        }

    def _deserialize_state(self, description: Description, arrays: Arrays) -> Self:
        self._set_fitted_state(
            description["labels"],
            Mixtures(arrays["log_weights"], arrays["means"], arrays["covariances"]),
            arrays["log_priors"],
            from_json(description["result"]),
            description["clip_bounds"],
            description["feature_names"],
        )
        return self


@saved_as("LogLinearClassifier")
@dataclasses.dataclass(kw_only=True, eq=False)
class LogLinearClassifier(VectorClassifier):
    """Multinomial logistic regression on polynomials of standardised features, optionally with latent components.

    It minimises the sum of the criterion over the examples, plus `c2 * sum(w^2)`. The bias has no penalty.

    Args:
        degree: The degree of the polynomial.
        cross_terms: Whether the polynomial has products of different features, or only powers.
        components: The number of latent components per class. With more than one, training is not convex.
        criterion: `"mmi"`, `"mce"`, `"squared_error"`, or a function as in `dscrf_jax.criteria`. A new model is first
            trained by MMI, since the others have local optima.
        optimizer: `"lbfgs"`, `"rprop"`, or `"gis"`, which supports only MMI.
        c2: The coefficient of the L2 penalty.
        max_iterations: The optimiser's iteration limit.
        warm_start: Whether a further `fit` continues from the current weights.
        random_state: The seed of the initial weights of latent components. None draws a new one.

    Attributes:
        scaling_: The standardisation of the features.
        model_: The weights. `model_.scores(scaling_(X))` gives the class scores.
    """

    degree: int = 1
    cross_terms: bool = True
    components: int = 1
    criterion: str | criteria.Criterion = "mmi"
    optimizer: Literal["lbfgs", "rprop", "gis"] = "lbfgs"
    c2: float = 1.0
    max_iterations: int = 1000
    warm_start: bool = False
    random_state: int | None = 0

    def fit(self, X: Vectors, y: ClassLabels, sample_weight: SampleWeights = None) -> Self:
        """Trains the model. Corrupt values are imputed, and other outliers are clipped.

        Args:
            X: An array or DataFrame with one row per example.
            y: One label per row: a string, an integer, a bool or a whole float.
            sample_weight: A non-negative weight per row.

        Returns:
            This estimator.

        Raises:
            InputError: A setting or the data is invalid, or a warm start changes the classes or the structure.
            TrainingError: The optimiser failed.
        """
        check_not_forked()
        criterion = self._resolve_criterion()
        is_warm_start = self.warm_start and self._is_fitted
        feature_names = get_column_names(X)
        if is_warm_start:
            feature_names = self._get_feature_names() or feature_names
        vectors = self._read_vectors(X) if is_warm_start else read_vectors(X)
        classes, labels, weights = encode_class_labels(y, len(vectors), sample_weight)
        has_positive_weight = weights > 0
        vectors, labels, weights = (
            vectors[has_positive_weight],
            labels[has_positive_weight],
            weights[has_positive_weight],
        )
        # A warm start keeps bounds that may not clip this data's outliers.
        vectors = remove_outliers(vectors, labels) if is_warm_start else remove_corrupt_values(vectors, labels)
        vectors, labels, weights = _merge_duplicates(vectors, labels, weights)
        scaling = fit_vector_scaling(vectors, labels, weights, self.scaling_ if is_warm_start else None)
        if is_warm_start:
            self._check_warm_start(classes)
        model = self.model_ if is_warm_start else self._initialize_model(vectors.shape[1], len(classes))
        stage_criteria = [criterion] if is_warm_start or criterion is criteria.mmi else [criteria.mmi, criterion]
        features = _expand_features(model, scaling, vectors)
        for stage_criterion in stage_criteria:
            model, result = self._optimize(model, features, labels, weights, stage_criterion)
        self._set_fitted_state(classes, scaling, model, result, feature_names)
        optim.warn_if_not_converged(result)
        return self

    @property
    def n_features_in_(self) -> int:
        """The number of columns."""
        return len(self.scaling_.mean)

    def predict_proba(self, X: Vectors) -> Float[np.ndarray, "examples classes"]:
        """Computes class probabilities.

        Args:
            X: An array or DataFrame with the columns of training.

        Returns:
            Each row's probabilities, in the order of `classes_`.

        Raises:
            InputError: `X` has other columns, or a value that is not finite.
        """
        vectors = self._read_vectors(X)
        score_block = functools.partial(_score_log_linear, self.model_)
        max_rows = _VALUES_PER_BLOCK // len(self.model_.weights)
        return compute_class_posteriors(batching.map_rows(score_block, self.scaling_(vectors), max_rows=max_rows))

    def to_gaussian(self) -> GaussianClassifier:
        """Converts the model to Gaussian form, by `generative.to_mixtures`.

        Returns:
            A fitted classifier with the same posteriors. Its means and priors need not resemble the data.

        Raises:
            InputError: The degree is above 2.
        """
        self._check_fitted()
        mixtures, log_priors = standardization.convert_to_unscaled_mixtures(self.scaling_, self.model_)
        classifier = GaussianClassifier(
            covariance="full" if mixtures.full else "diagonal", components=mixtures.means.shape[1]
        )
        classes = self.classes_.tolist()
        clip_bounds = self.scaling_.clip_bounds
        classifier._set_fitted_state(
            classes, mixtures, log_priors, self.result_, clip_bounds, self._get_feature_names()
        )
        return classifier

    def _resolve_criterion(self) -> criteria.Criterion:
        criterion = criteria.named(self.criterion)
        if criterion is criteria.maximum_likelihood:
            raise InputError("a log-linear model gives no likelihood of X: use GaussianClassifier, and convert it")
        check_choice("optimizer", self.optimizer, ("lbfgs", "rprop", "gis"))
        if self.optimizer == "gis" and criterion is not criteria.mmi:
            raise InputError("the optimizer 'gis' is for MMI only")
        return criterion

    def _initialize_model(self, dim: int, class_count: int) -> LogLinear:
        check_integer("components", self.components, 1)
        term_count = sum(map(len, monomials(dim, self.degree, self.cross_terms)))
        weight_shape = (term_count, class_count, self.components)
        limits.check_memory(200 * np.prod(weight_shape, dtype=float), "training this model", "lower the degree")
        noise_std = _SYMMETRY_BREAKING_NOISE_STD / term_count**0.5 if self.components > 1 else 0
        weights = np.random.default_rng(resolve_seed(self.random_state)).normal(0, noise_std, weight_shape)
        return LogLinear(np.zeros(weight_shape[1:]), weights, self.degree, self.cross_terms)

    def _check_warm_start(self, classes: list[object]) -> None:
        fitted_structure = (
            self.classes_.tolist(),
            self.model_.degree,
            self.model_.cross_terms,
            self.model_.bias.shape[1],
        )
        requested_structure = (classes, self.degree, self.cross_terms, self.components)
        if fitted_structure != requested_structure:
            raise InputError(
                f"a warm start keeps the classes, degree, cross_terms and components {fitted_structure}, "
                f"got {requested_structure}"
            )

    def _optimize(
        self,
        model: LogLinear,
        features: Array | np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray,
        criterion: criteria.Criterion,
    ) -> tuple[LogLinear, optim.Result]:
        if self.optimizer == "gis":
            iteration_settings = optim.Rounds(self.max_iterations)
            return training.iterative_scaling(
                model, features, labels, c2=self.c2, weights=weights, rounds=iteration_settings
            )
        optimizer_class = optim.Lbfgs if self.optimizer == "lbfgs" else optim.Rprop
        return training.discriminative(
            LogLinear.of_features,
            model,
            features,
            labels,
            criterion=criterion,
            c2=model.replace(bias=0.0, weights=self.c2),
            weights=weights,
            optimizer=optimizer_class(self.max_iterations),
        )

    def _set_fitted_state(
        self,
        classes: Sequence[object],
        scaling: Scaling,
        model: LogLinear,
        result: optim.Result,
        feature_names: Sequence[str],
    ) -> None:
        self._set_classes_and_result(classes, result)
        self._set_feature_names(feature_names)
        self.scaling_ = scaling
        self.model_: LogLinear = jax.tree.map(np.asarray, model)

    def _serialize_state(self) -> tuple[Description, Arrays]:
        description = {
            "labels": self.classes_.tolist(),
            "form": [int(self.model_.degree), bool(self.model_.cross_terms)],
            "feature_names": self._get_feature_names(),
            "scaling": to_json(self.scaling_),
            "result": to_json(self.result_),
        }
        return description, {"bias": np.asarray(self.model_.bias), "weights": np.asarray(self.model_.weights)}

    def _deserialize_state(self, description: Description, arrays: Arrays) -> Self:
        degree, cross_terms = description["form"]
        self._set_fitted_state(
            description["labels"],
            from_json(description["scaling"]),
            LogLinear(arrays["bias"], arrays["weights"], degree, cross_terms),
            from_json(description["result"]),
            description["feature_names"],
        )
        return self


def _merge_duplicates(
    vectors: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the distinct examples in a canonical order, so that repeats and weights give identical float32 sums."""
    labeled_rows = np.ascontiguousarray(np.column_stack([labels.astype(vectors.dtype), vectors]))
    row_keys = labeled_rows.view(np.dtype((np.void, labeled_rows[0].nbytes))).ravel()
    _, first_row_indices, group_indices = np.unique(row_keys, return_index=True, return_inverse=True)
    return vectors[first_row_indices], labels[first_row_indices], np.bincount(group_indices, weights)


def _expand_features(model: LogLinear, scaling: Scaling, vectors: np.ndarray) -> Array | np.ndarray:
    limits.check_memory(24 * len(vectors) * len(model.weights), "expanding these vectors", "lower the degree")
    return model.features(scaling(vectors))
