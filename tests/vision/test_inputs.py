import gzip
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from sklearn.datasets import load_digits

from dscrf_jax import ImageClassifier, InputError, io
from dscrf_jax.errors import DataWarning
from dscrf_jax.vision._canvas import Canvas, fit_canvas
from dscrf_jax.vision._inputs import read_grey_images

DIGITS = load_digits()
IMAGES, LABELS = np.round(DIGITS.images[:300] * 255 / 16).astype(np.uint8), DIGITS.target[:300]
IS_INVERTED = np.arange(300) % 5 < 2
VALUE_RANGES = [(0, 255), (0, 1), (-1, 1), (0, 65535)]


def encode_png(width, height, bit_depth, color_type, rows, color_key=None):
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, 0))]
    if color_key:
        chunks.append((b"tRNS", np.array(color_key, ">u2").tobytes()))
    chunks += [(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows))), (b"IEND", b"")]
    encoded_chunks = [
        struct.pack(">I", len(payload)) + tag + payload + struct.pack(">I", zlib.crc32(tag + payload))
        for tag, payload in chunks
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(encoded_chunks)


@pytest.mark.parametrize("mode", ["L", "P", "PA", "LA", "La", "RGB", "RGBA", "RGBa", "CMYK", "YCbCr", "HSV", "I", "F"])
def test_pillow_modes_give_the_grey_values(mode):
    image = Image.fromarray(IMAGES[0])
    if mode.startswith("P"):
        image = Image.fromarray(255 - IMAGES[0])
        image.putpalette(np.repeat(np.arange(256)[::-1], 3).tolist())
    elif mode.endswith("a"):
        image = image.convert(mode.upper())
    np.testing.assert_array_equal(read_grey_images([image.convert(mode)])[0], IMAGES[0])


@pytest.mark.parametrize(
    ("pixels", "expected_pixels"), [(IMAGES[0] > 127, 255 * (IMAGES[0] > 127)), (IMAGES[0] * np.uint16(257), IMAGES[0])]
)
def test_1_bit_and_16_bit_images_equal_their_files(pixels, expected_pixels, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "a.png")
    np.testing.assert_array_equal(
        read_grey_images([Image.fromarray(pixels), tmp_path / "a.png"]), [expected_pixels] * 2
    )


@pytest.mark.parametrize(
    ("bit_depth", "color_type", "row", "color_key"),
    [
        (16, 0, np.array([0, 85 * 257], ">u2").tobytes(), [0]),
        (16, 2, np.repeat([300, 85 * 257], 3).astype(">u2").tobytes(), [300] * 3),
        (16, 2, np.repeat([9, 85 * 257], 3).astype(">u2").tobytes(), [9] * 3),
        (16, 4, np.array([0, 0, 85 * 257, 65535], ">u2").tobytes(), None),
        (8, 0, bytes([7, 85]), [7]),
        (4, 0, bytes([0x25]), [2]),
        (2, 0, bytes([0b10010000]), [2]),
    ],
)
def test_transparent_pixels_become_white(bit_depth, color_type, row, color_key, tmp_path):
    (tmp_path / "a.png").write_bytes(encode_png(2, 1, bit_depth, color_type, [row], color_key))
    assert io.read_image(tmp_path / "a.png").tolist() == [[255, 85]]


def test_white_foreground_on_transparent_stays_visible():
    image = Image.new("RGBA", (8, 8), "white")
    image.putalpha(Image.fromarray(IMAGES[0]))
    np.testing.assert_array_equal(io.read_image(image), IMAGES[0])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_despite_a_bad_tag(orientation, tmp_path):
    image = Image.fromarray(IMAGES[0][:, :5])
    orientation_tag = struct.pack("<HHII", 0x0112, 3, 1, orientation)
    text_as_resolution_tag = struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")
    for file_name, tags in (("good.png", [orientation_tag]), ("bad.png", [orientation_tag, text_as_resolution_tag])):
        image.save(
            tmp_path / file_name, exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags) + bytes(4)
        )
    with Image.open(tmp_path / "good.png") as valid_image:
        np.testing.assert_array_equal(io.read_image(tmp_path / "bad.png"), ImageOps.exif_transpose(valid_image))


@pytest.mark.parametrize("exif", [b"garbage!", b"II*\0", b"II*\0\xff\xff\xff\x7f", b"II*\0\x08\0\0\0\x09\0\x12\x01"])
def test_unreadable_exif_is_ignored(exif, tmp_path):
    Image.fromarray(IMAGES[0]).save(tmp_path / "a.png", exif=b"Exif\0\0" + exif)
    np.testing.assert_array_equal(io.read_image(tmp_path / "a.png"), IMAGES[0])


@pytest.mark.parametrize("side", [9_000, 12_000, 100_000])
def test_huge_bitmap_is_rejected_from_its_header(side, tmp_path):
    (tmp_path / "a.png").write_bytes(encode_png(side, side, 8, 0, []))
    with pytest.raises(InputError, match=r"a\.png: .*over the limit of 67,108,864 pixels"):
        io.read_image(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("shape", "error_pattern"),
    [((2**22, 28, 28), "limit of 200 times"), ((2, 2, 2), "limit of 8 bytes"), ((2**24, 1, 1), "limit of 8,388,608")],
)
def test_oversized_idx_is_rejected_from_its_header(shape, error_pattern, tmp_path):
    (tmp_path / "a.idx.gz").write_bytes(gzip.compress(b"\0\0\x08\x03" + np.array(shape, ">u4").tobytes() + bytes(99)))
    with pytest.raises(InputError, match=error_pattern):
        io.read_images(tmp_path / "a.idx.gz", is_labeled=False)


@pytest.mark.compute_bound
def test_inverted_images_are_corrected_in_training_and_prediction():
    mixed_polarity_images = np.where(IS_INVERTED[:, None, None], 255 - IMAGES, IMAGES)
    expected_probabilities = ImageClassifier(method="neighbours").fit(IMAGES, LABELS).predict_proba(IMAGES[:9])
    with pytest.warns(DataWarning, match="120 of 300 images were inverted"):
        classifier = ImageClassifier(method="neighbours").fit(mixed_polarity_images, LABELS)
    with pytest.warns(DataWarning, match="4 of 9 images were inverted"):
        np.testing.assert_allclose(classifier.predict_proba(mixed_polarity_images[:9]), expected_probabilities)


@pytest.mark.filterwarnings("ignore::dscrf_jax.errors.DataWarning")
@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(
    training_range=st.sampled_from(VALUE_RANGES),
    is_dark_on_light=st.booleans(),
    variants=st.lists(st.tuples(st.sampled_from(VALUE_RANGES), st.booleans()), min_size=1, max_size=40),
)
def test_normalized_image_is_independent_of_range_polarity_and_batch(training_range, is_dark_on_light, variants):
    def convert_image(image, value_range, is_inverted):
        return np.interp(image, (0, 255), value_range[::-1] if is_inverted else value_range)

    variant_images = [convert_image(image, *variant) for image, variant in zip(IMAGES, variants, strict=False)]
    majority_images = [
        convert_image(image, training_range, is_dark_on_light) for image in IMAGES[len(variant_images) :]
    ]
    canvas, normalized_images = fit_canvas(variant_images + majority_images, LABELS, 32)
    np.testing.assert_allclose(normalized_images, IMAGES / 255, atol=1e-5)
    np.testing.assert_allclose(canvas(variant_images), IMAGES[: len(variant_images)] / 255, atol=1e-5)


@pytest.mark.parametrize(("scale", "offset"), [(1 / 16, 0), (16, 0), (0.4, 140), (-1 / 16, 16)])
def test_other_contrast_or_background_is_rescaled(scale, offset):
    canvas, normalized_images = fit_canvas(IMAGES, LABELS, 32)
    with pytest.warns(DataWarning):
        np.testing.assert_allclose(canvas([IMAGES[1] * float(scale) + offset])[0], normalized_images[1], atol=1e-5)


def test_faint_training_images_are_rescaled():
    with pytest.warns(DataWarning, match="120 of 300 images had another background or contrast"):
        normalized_images = fit_canvas(np.where(IS_INVERTED[:, None, None], IMAGES / 16, IMAGES), LABELS, 32)[1]
    np.testing.assert_allclose(normalized_images, IMAGES / 255, atol=0.13)


@pytest.mark.filterwarnings("ignore::dscrf_jax.errors.DataWarning")
@pytest.mark.parametrize("class_images", [255 - IMAGES, np.random.default_rng(0).integers(6, size=IMAGES.shape)])
def test_class_of_inverted_or_blank_images_is_not_corrected(class_images):
    images = np.where(IS_INVERTED[:, None, None], class_images, IMAGES)
    canvas, normalized_images = fit_canvas(images, IS_INVERTED.astype(int), 32)
    np.testing.assert_allclose(normalized_images, canvas.normalize(images), atol=1e-6)
    np.testing.assert_allclose(canvas(images), normalized_images)


def test_image_without_plain_background_is_rejected_at_an_unknown_scale():
    images = np.random.default_rng(0).random((50, 8, 8)) + np.linspace(0, 9, 50)[:, None, None]
    canvas = fit_canvas(images, LABELS[:50], 32)[0]
    with pytest.raises(InputError, match=r"image 1: the grey values span .*rescale them"):
        canvas([images[0], images[1] * -1000])


def test_canvas_without_spread_limits_keeps_a_faint_image_and_corrects_an_inverted_one():
    canvas = Canvas(8, 8, background=0.0, contrast=255.0, spread=1.0, has_plain_background=True)
    with pytest.warns(DataWarning, match="1 of 3 images were inverted"):
        normalized_images = canvas([IMAGES[0], 255 - IMAGES[1], IMAGES[2] / 20])
    np.testing.assert_allclose(normalized_images * 255, [IMAGES[0], IMAGES[1], IMAGES[2] / 20], atol=1e-3)
