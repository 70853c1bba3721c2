"""Inputs on which new models differ from those of commit fd23f12, whose results are in expected_edge_cases.json."""

import numpy as np


def predict_unicode_text(tagger):
    spans = tagger.predict_spans(["Zoe\u0301 U.S. می\u200cخواهم 3.5"])[0]
    return [[span.start, span.end, span.confidence] for span in spans]


def predict_dense_outlier(tagger):
    frames = np.array([[0.0, 1.0], [5000.0, 0.0], [1.0, 9.0]])
    return [list(token.values()) for token in tagger.predict_marginals_single(frames)]


def predict_padded_audio(classifier):
    samples = np.pad(0.1 * np.sin(np.arange(4000) ** 1.3) * np.sin(np.arange(4000) / 300), 8000).astype(np.float32)
    return classifier.predict_proba([(samples, 8000)]).tolist()


PREDICT_FUNCTIONS_BY_MODEL_NAME = {
    "unicode_text": predict_unicode_text,
    "dense_outlier": predict_dense_outlier,
    "audio": predict_padded_audio,
}
