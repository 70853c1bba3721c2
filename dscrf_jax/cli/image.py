"""`dscrf image`: gives each small image one label."""

import time

from dscrf_jax import io, plots, serialization
from dscrf_jax.cli._models import load_model, summarize_training
from dscrf_jax.cli._options import collect_settings
from dscrf_jax.cli._output import print_message, print_results
from dscrf_jax.cli._reports import report_accuracy, report_predictions
from dscrf_jax.cli._system_options import (
    ImageClassifierSettings,
    ImageEvalOptions,
    ImagePredictOptions,
    ImageShowOptions,
    ImageTrainOptions,
)
from dscrf_jax.errors import locate_errors
from dscrf_jax.vision import ImageClassifier


def train_classifier(options: ImageTrainOptions) -> None:
    """Runs `dscrf image train`."""
    start_time = time.perf_counter()
    classifier = ImageClassifier(**collect_settings(options, ImageClassifierSettings))
    serialization.storage.check_target(options.model)
    classifier.check_settings()
    images, labels, _ = io.read_images(options.train, options.labels, options.encoding)
    labels = labels or []
    print_message(f"read {len(images):,} images with {len(set(labels)):,} labels from {options.train}")
    with locate_errors(file=options.train):
        classifier.fit(images, labels)
    classifier.save(options.model)
    image_size = f"{classifier.canvas_.height} x {classifier.canvas_.width} pixels"
    print_message(f"saved {options.model}: {len(classifier.classes_)} labels, {image_size}")
    training_summary = summarize_training(classifier.result_, start_time)
    print_results({**training_summary, "parameters": classifier.n_parameters_}, options.json)
    if options.plot:
        plots.save(plots.overview(classifier), options.plot)


def predict_labels(options: ImagePredictOptions) -> None:
    """Runs `dscrf image predict`."""
    classifier = load_model(ImageClassifier, options.model)
    images, _, image_names = io.read_images(options.images, options.labels, options.encoding, is_labeled=False)
    with locate_errors(file=options.images):
        probabilities = classifier.predict_proba(images)
    report_predictions(image_names, classifier.classes_, probabilities, options.json)


def evaluate_classifier(options: ImageEvalOptions) -> None:
    """Runs `dscrf image eval`."""
    classifier = load_model(ImageClassifier, options.model)
    images, labels, _ = io.read_images(options.images, options.labels, options.encoding)
    with locate_errors(file=options.images):
        probabilities = classifier.predict_proba(images)
    report_accuracy(
        options.images,
        labels or [],
        classifier.classes_,
        probabilities,
        count_key="images",
        as_json=options.json,
        plot_path=options.plot,
    )


def plot_model(options: ImageShowOptions) -> None:
    """Runs `dscrf image show`."""
    classifier = load_model(ImageClassifier, options.model)
    plots.check_target(options.output)
    figure = classifier.plot_alignment(options.image) if options.image else classifier.plot_prototypes()
    plots.save(figure, options.output)
