"""The lecture's table of handwritten digits, on MNIST and USPS, and our default model."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from absl import flags
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.svm import SVC

from dscrf_jax import ImageClassifier, LogLinearClassifier, batching, vision
from dscrf_jax.io import datasets
from dscrf_jax.io.datasets import Split
from experiments import _common

_DATASETS_FLAG = flags.DEFINE_list("sets", ["usps", "mnist"], "The data sets.")
_ROW_PATTERN_FLAG = flags.DEFINE_string("only", "", "A pattern that picks rows by name.")
_DEV_FLAG = flags.DEFINE_bool("dev", False, "Score the last fifth of the training set, instead of the test set.")

_KERNEL_NEIGHBOR_COUNT = 512

type SystemOutput = tuple[Any, int, float]  # The predictions, the number of parameters and the seconds of training.
type System = Callable[[str, Split, Split], SystemOutput]


def run_image_classifier(
    settings: dict[str, Any], model_name: str, train_split: Split, test_split: Split
) -> SystemOutput:
    classifier, training_seconds = _common.fit_or_restore(
        model_name, ImageClassifier(random_state=_common.get_seed(), **settings), train_split, test_split
    )
    return classifier.predict(test_split.X), classifier.n_parameters_, training_seconds


def flatten_images(split: Split) -> Split:
    return Split(list(np.reshape(split.X, (len(split), -1)).astype(np.float32)), split.y)


def select_on_validation(
    candidate_values: Sequence[float], compute_accuracy: Callable[[float, slice, slice], float], example_count: int
) -> float:
    """Returns the setting with the best accuracy on the last fifth of the examples."""
    train_size = example_count * 4 // 5
    return max(
        candidate_values,
        key=lambda candidate_value: compute_accuracy(candidate_value, slice(train_size), slice(train_size, None)),
    )


def run_grey_value_classifier(model_name: str, train_split: Split, test_split: Split) -> SystemOutput:
    train_split = flatten_images(train_split)

    def compute_accuracy(c2: float, train_rows: slice, validation_rows: slice) -> float:
        return (
            LogLinearClassifier(c2=c2, random_state=_common.get_seed())
            .fit(np.array(train_split.X[train_rows]), train_split.y[train_rows])
            .score(train_split.X[validation_rows], train_split.y[validation_rows])
        )

    c2 = select_on_validation((3.0, 10.0, 30.0, 100.0), compute_accuracy, len(train_split))
    classifier, training_seconds = _common.fit_or_restore(
        model_name, LogLinearClassifier(c2=c2, random_state=_common.get_seed()), train_split, flatten_images(test_split)
    )
    return (
        classifier.predict(flatten_images(test_split).X),
        classifier.model_.weights.size + classifier.model_.bias.size,
        training_seconds,
    )


def run_svm(_: str, train_split: Split, test_split: Split) -> SystemOutput:
    start_time = time.perf_counter()
    svm = SVC(C=10, cache_size=2000).fit(flatten_images(train_split).X, train_split.y)
    training_seconds = time.perf_counter() - start_time
    return svm.predict(flatten_images(test_split).X), svm.support_vectors_.size, training_seconds


def compute_distortion_distances(images: np.ndarray, reference_images: np.ndarray) -> np.ndarray:
    """Averages the IDM distance over both directions. Distant pairs get a scaled Euclidean distance instead."""
    pixel_distances = euclidean_distances(
        *(image_set.reshape(len(image_set), -1) for image_set in (images, reference_images)), squared=True
    )
    neighbor_indices = np.argsort(pixel_distances, 1)[:, :_KERNEL_NEIGHBOR_COUNT]

    def compute_neighbor_distances(image_index: int) -> jax.Array:
        image = images[image_index, None]
        neighbors = reference_images[neighbor_indices[image_index]]
        return (vision.distances(image, neighbors) + vision.distances(neighbors, image)) / 2

    exact_distances = np.array(batching.map_blocks(compute_neighbor_distances, range(len(images))))
    farthest_neighbor_slice = np.s_[:, -_KERNEL_NEIGHBOR_COUNT // 4 :]
    distances = (
        pixel_distances
        * exact_distances[farthest_neighbor_slice].mean()
        / np.take_along_axis(pixel_distances, neighbor_indices[farthest_neighbor_slice], 1).mean()
    )
    np.put_along_axis(distances, neighbor_indices, exact_distances, 1)
    return distances


def run_distortion_svm(_: str, train_split: Split, test_split: Split) -> SystemOutput:
    start_time = time.perf_counter()
    labels = np.array(train_split.y)
    images, test_images = (np.array(split.X, np.float32) - np.min(train_split.X) for split in (train_split, test_split))
    train_distances = compute_distortion_distances(images, images)
    median_distance = float(np.median(train_distances))
    symmetric_distances = (train_distances + train_distances.T) / 2

    def compute_accuracy(gamma: float, train_rows: slice, validation_rows: slice) -> float:
        svm = SVC(C=10, kernel="precomputed").fit(
            np.exp(-gamma * symmetric_distances[train_rows, train_rows]), labels[train_rows]
        )
        return svm.score(np.exp(-gamma * train_distances[validation_rows, train_rows]), labels[validation_rows])

    gamma = select_on_validation(
        [factor / median_distance for factor in (2, 4, 8, 16, 32)], compute_accuracy, len(train_split)
    )
    svm = SVC(C=10, kernel="precomputed").fit(np.exp(-gamma * symmetric_distances), labels)
    training_seconds = time.perf_counter() - start_time
    return (
        svm.predict(np.exp(-gamma * compute_distortion_distances(test_images, images))),
        images[svm.support_].size,
        training_seconds,
    )


def create_system(**settings: Any) -> System:
    return functools.partial(run_image_classifier, settings)


def create_pixel_system(**settings: Any) -> System:
    return create_system(**{"window": 1, "components": 1, "features": "rectified"} | settings)


# Each row's system, and the lecture's parameters and error on MNIST and on USPS. A row with None is not run there.
SYSTEM_ROWS: dict[str, tuple[System | None, str | None, str | None]] = {
    "nearest neighbour": (
        create_system(method="neighbours", features="grey", warp=0),
        "47,040,000; 3.1",
        "1,866,496; 5.6",
    ),
    "nearest neighbour + IDM": (create_system(method="neighbours"), "47,040,000; 0.6", "1,866,496; 2.4"),
    "single Gaussians": (create_system(method="gaussians", features="grey", warp=0), "7,840; 18.0", "2,560; 18.5"),
    "single Gaussians + IDM": (create_system(method="gaussians"), "7,840; 5.8", "2,560; 6.5"),
    "SVM": (run_svm, "1.5", "532,000; 4.4"),
    "SVM + IDM": (run_distortion_svm, None, "532,000; 2.8"),
    "log-linear, grey values": (run_grey_value_classifier, "7,850; 7.4", "2,570; 8.5"),
    "log-linear + IDM": (create_pixel_system(), "227,370; 1.3", "69,130; 3.5"),
    "log-linear + IDM, tied": (create_pixel_system(tying="moved"), "31,390; 1.3", None),
    "log-linear + IDM, tied by distance": (create_pixel_system(tying="distance"), None, "5,220; 3.8"),
    "two features, untied": (create_pixel_system(features="sobel"), None, "69,130; 3.5"),
    "two features, tied by distance": (create_pixel_system(features="sobel", tying="distance"), None, "5,220; 3.8"),
    "patches and latent mixtures: the default": (create_system(), "", ""),
    "deep belief network": (None, "1,665,010; 1.3", None),
    "convolutional network": (None, "2,406,325; 0.4", None),
}


def main() -> None:
    dataset_names = _common.select_names(_DATASETS_FLAG, _DATASETS_FLAG.default)
    row_names = _common.select_names(_ROW_PATTERN_FLAG, SYSTEM_ROWS)
    _common.print_header("set", "model", "parameters", "error", "95% interval", "seconds to train", "the lecture")
    for dataset_name in dataset_names:
        splits = datasets.load(dataset_name)
        train_split, test_split = (
            _common.split_train_dev(splits["train"]) if _DEV_FLAG.value else (splits["train"], splits["test"])
        )
        for row_number, (row_name, (run_system, *published_results)) in enumerate(SYSTEM_ROWS.items(), 1):
            if (lecture_result := published_results[dataset_name == "usps"]) is None or row_name not in row_names:
                continue
            cells: list[object] = [""] * 4
            if run_system is not None:
                predicted_labels, parameter_count, training_seconds = run_system(
                    f"{dataset_name}-{row_number}", train_split, test_split
                )
                error_rate = float(np.mean(predicted_labels != np.array(test_split.y)))
                cells = [
                    f"{parameter_count:,}",
                    100 * error_rate,
                    _common.format_confidence_interval(error_rate, len(test_split)),
                    f"{training_seconds:.0f}",
                ]
            _common.print_row(dataset_name, row_name, *cells, lecture_result)


if __name__ == "__main__":
    _common.run_main(main)
