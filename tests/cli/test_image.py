"""`dscrf image`."""

import gzip

import numpy as np
import pytest
from PIL import Image

import dscrf_jax
from dscrf_jax import ImageClassifier, InputError, io
from tests.cli.runner import get_error, get_json_output, get_output
from tests.cli.sample_data import DIGIT_IMAGES, DIGIT_LABELS, encode_idx

pytestmark = pytest.mark.compute_bound

TRAIN_IMAGES = DIGIT_IMAGES[:1500]
TRAIN_LABELS = DIGIT_LABELS[:1500]
TEST_IMAGES = DIGIT_IMAGES[1500:]
TEST_LABELS = DIGIT_LABELS[1500:]


METHOD_FLAGS = {"log_linear": "--epochs=6", "neighbours": "--method=neighbours", "gaussians": "--method=gaussians"}
MIN_ACCURACIES = {"log_linear": 92, "neighbours": 92, "gaussians": 82}


@pytest.fixture(scope="module", params=METHOD_FLAGS)
def model_path(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    np.savez(directory / "train.npz", images=TRAIN_IMAGES, labels=TRAIN_LABELS)
    flags = ["--train", directory / "train.npz", "--model", directory / "model", METHOD_FLAGS[request.param]]
    get_output("image", "train", *flags)
    return directory / "model"


def test_eval_reads_idx_files_and_meets_the_minimum_accuracy(model_path, tmp_path):
    classifier = dscrf_jax.load(model_path)
    images_path = tmp_path / "t-images-idx3-ubyte.gz"
    images_path.write_bytes(gzip.compress(encode_idx(TEST_IMAGES)))
    (tmp_path / "t-labels-idx1-ubyte.gz").write_bytes(gzip.compress(encode_idx(TEST_LABELS)))
    accuracy = get_json_output("image", "eval", "--model", model_path, images_path)["accuracy"]
    assert accuracy > MIN_ACCURACIES[classifier.method]
    mean_confidence = 100 * classifier.predict_proba(TEST_IMAGES[::5]).max(1).mean()
    assert abs(mean_confidence - accuracy) < 8


def test_predict_matches_the_estimator_for_every_kind_of_file(model_path, tmp_path):
    Image.fromarray(TEST_IMAGES[0]).convert("RGB").save(tmp_path / "0.png")
    Image.fromarray(TEST_IMAGES[1]).resize((300, 300), Image.Resampling.NEAREST).save(tmp_path / "1.jpg", quality=95)
    Image.fromarray(TEST_IMAGES[2].astype(np.uint16) * 257).save(tmp_path / "2.png")
    (tmp_path / "new.csv").write_bytes(b"My digits\r\nPath;note\r\n0.png;\r\n\r\n1.jpg;\r\n2.png;\r\n")
    output = get_output("image", "predict", "--model", model_path, tmp_path / "new.csv")
    _, labels, probabilities = zip(*(line.split("\t") for line in output.splitlines()), strict=True)

    classifier = dscrf_jax.load(model_path)
    expected_probabilities = classifier.predict_proba(TEST_IMAGES[:3])
    assert list(labels) == list(map(str, classifier.classes_[expected_probabilities.argmax(1)]))
    assert float(probabilities[2]) == pytest.approx(expected_probabilities[2].max(), abs=1e-3)
    single_image_output = get_output("image", "predict", "--model", model_path, tmp_path / "0.png")
    assert single_image_output.split()[-2:] == [labels[0], probabilities[0]]


@pytest.mark.parametrize("has_image", [False, True])
def test_show_plots_the_prototypes_or_an_alignment(model_path, tmp_path, has_image):
    Image.fromarray(TEST_IMAGES[0]).save(tmp_path / "0.png")
    image_arguments = [tmp_path / "0.png"] if has_image else []
    get_output("image", "show", "--model", model_path, "--output", tmp_path / "plot.svg", *image_arguments)
    assert ("Its match" in (tmp_path / "plot.svg").read_text("utf-8")) == has_image


def test_inspect_rejects_an_image_classifier(model_path):
    assert "use dscrf image" in get_error("inspect", "--model", model_path)


def test_classifier_is_invariant_to_inverted_training_images():
    images, labels = TRAIN_IMAGES[:60], TRAIN_LABELS[:60]
    expected_probabilities = ImageClassifier(method="neighbours").fit(images, labels).predict_proba(TEST_IMAGES[:9])
    inverted_classifier = ImageClassifier(method="neighbours").fit(1 - images / 255, labels)
    np.testing.assert_allclose(
        inverted_classifier.predict_proba(1 - TEST_IMAGES[:9] / 255), expected_probabilities, atol=1e-3
    )


@pytest.mark.parametrize(
    ("file_name", "content", "message_pattern"),
    [
        ("a-images-idx3-ubyte", encode_idx(TRAIN_IMAGES[:3])[:-5], "cut short"),
        ("a-images-idx3-ubyte", b"<html>", "not an IDX file"),
        ("a.idx", encode_idx(TRAIN_IMAGES[:3]), "--labels"),
        ("a.npz", b"PK", "not a whole .npz"),
        ("a.tsv", b"path\tlabel\na.tsv\t1\n", "a.tsv, line 2: .*not a PNG or JPEG"),
        ("a.tsv", b"path\tlabel\nb.png\t1\n", "a.tsv, line 2: .*b.png: No such file"),
    ],
    ids=["truncated idx", "not idx", "no label file", "truncated npz", "not an image", "missing image"],
)
def test_read_images_names_the_file_and_the_cause(tmp_path, file_name, content, message_pattern):
    (tmp_path / file_name).write_bytes(content)
    with pytest.raises(InputError, match=message_pattern):
        io.read_images(tmp_path / file_name)
