"""Conversion of Wapiti's models."""

import pytest

from dscrf_jax import InputError, from_wapiti

# The output of `wapiti train -p patterns -1 0.3 -2 0.1 --compact` (version 1.5.0) on three invented sentences.
MODEL_TEXT = r"""#mdl#2#9
#rdr#3/0/0
9:u:%x[0,0],
16:*:%t[-1,0,"^\u"],
1:b,
#qrk#2
1:B,
1:O,
#qrk#5
6:u:Zoé,
6:u:hums,
6:*:true,
4:u:in,
6:u:Pell,
0=0x1.64c4bf421f6d9p-1
1=-0x1.64c4bf421f6d9p-1
2=-0x1.874cca085c51dp-1
3=0x1.874cca085c51dp-1
6=0x1.235cd3b64ce19p-3
10=-0x1.73bb8a842d499p-1
11=0x1.73bb8a842d496p-1
12=0x1.2b46625ec34e9p-2
13=-0x1.2b46625ec34e9p-2
"""


def test_from_wapiti_matches_the_output_of_wapiti_label(tmp_path):
    (tmp_path / "model").write_text(MODEL_TEXT, "utf-8")
    crf = from_wapiti(tmp_path / "model")
    words = ["in", "Zoé", "new", "hums"]
    assert crf.predict([words]) == [["O", "B", "B", "O"]]
    assert crf.predict_proba([words])[0].max(1) == pytest.approx([0.810318, 0.812645, 0.528854, 0.821789], abs=1e-5)


@pytest.mark.parametrize(
    ("model_text", "message"),
    [
        (MODEL_TEXT.replace("#mdl#2", "#mdl#1"), "it is a MEMM"),
        (MODEL_TEXT.replace("#rdr#3/0/0", "#rdr#3/0/1"), "without a pattern file"),
        (MODEL_TEXT[: MODEL_TEXT.index("13=")], "it has 8 weights, but its header declares 9"),
        ("Ada B-PER", "unexpected content at byte 0"),
    ],
)
def test_from_wapiti_rejects_an_unusable_model(tmp_path, model_text, message):
    (tmp_path / "model").write_text(model_text, "utf-8")
    with pytest.raises(InputError, match=message):
        from_wapiti(tmp_path / "model")
