"""The registry of data sets: the sources, checksums, credit and license of each."""

import dataclasses
from collections.abc import Callable

from dscrf_jax.io.datasets import _preparation
from dscrf_jax.io.datasets._preparation import COMMONVOICE_LANGUAGES, CV3_LANGUAGE_BY_DIRECTORY, FileContents


@dataclasses.dataclass(frozen=True)
class FileSource:
    """A single file to download.

    Attributes:
        url: Its address.
        checksum: Its SHA-256, or another hash with a prefix such as `md5:`.
        name: The relative path under which it is stored.
    """

    url: str
    checksum: str
    name: str


@dataclasses.dataclass(frozen=True)
class ArchiveSource:
    """A zip or tar file to download.

    Attributes:
        url: Its address.
        checksum: Its SHA-256, or another hash with a prefix such as `md5:`.
        member_pattern: A regular expression for the members to extract, without the top-level directory.
    """

    url: str
    checksum: str
    member_pattern: str


class SnapshotSource(ArchiveSource):
    """GitHub's archive of a commit.

    GitHub may recompress it, so `checksum` is `compute_members_checksum` of the extracted members.
    """


@dataclasses.dataclass(frozen=True)
class DataSet:
    """The description of a public data set, as `DATASETS` lists it.

    Attributes:
        credit: The people or institutions that made it.
        licence: Its terms of use, or "not stated" if the downloaded copy names none.
        megabytes: The approximate size of the download.
        sources: The files and archives to download, with their checksums.
        prepare: Converts the downloaded files to those of the data set's directory. Both are mappings from a relative
            path to bytes. By default the files are unchanged.
    """

    credit: str
    licence: str
    megabytes: float
    sources: list[FileSource | ArchiveSource] = dataclasses.field(repr=False)
    prepare: Callable[[FileContents], FileContents] = dataclasses.field(default=_preparation.keep_files, repr=False)

    @property
    def urls(self) -> list[str]:
        """The address of each source."""
        return [source.url for source in self.sources]


def _make_file_sources(
    base_url: str, checksum_by_name: dict[str, str], suffix: str = ""
) -> list[FileSource | ArchiveSource]:
    """Lists files below one URL. Each is stored under its name followed by `suffix`."""
    return [FileSource(f"{base_url}/{name}", checksum, name + suffix) for name, checksum in checksum_by_name.items()]


def _make_snapshot_source(repository: str, commit: str, checksum: str, member_pattern: str) -> SnapshotSource:
    return SnapshotSource(f"https://github.com/{repository}/archive/{commit}.tar.gz", checksum, member_pattern)


_GITHUB_RAW_URL = "https://raw.githubusercontent.com"
_NLTK_URL = f"{_GITHUB_RAW_URL}/nltk/nltk_data/5db857e6f7df11eabb5e5665836db9ec8df07e28/packages/corpora"
_HANSARDS_URL = f"{_GITHUB_RAW_URL}/uva-slpl/nlp2/2d80c84152369453bcf67d8bab0e54520b2eb427/resources/project_ibm"
_MIT_CREDIT = "Jingjing Liu and colleagues, MIT Spoken Language Systems"
_LICENSE_NOT_STATED = "not stated"

DATASETS: dict[str, DataSet] = {
    "an4": DataSet(
        credit="Carnegie Mellon University",
        licence="CMU's BSD-style terms, for any purpose",
        megabytes=64,
        sources=[
            _make_snapshot_source(
                "cmusphinx/an4",
                "b567d132f43304e70a2b2eca6077f22255311812",
                "8586a93878fd71cd830493dfdabec60ab1f8a8669d2d02763824a4b9f1409f59",
                r"LICENSE|etc/an4(\.dic|\.lm|_(train|test)\.(fileids|transcription))|wav/.*\.wav",
            )
        ],
        prepare=_preparation.prepare_an4,
    ),
    "atis": DataSet(
        credit="DARPA's Air Travel Information System collection, in the split of Goo et al.",
        licence=f"{_LICENSE_NOT_STATED}; the LDC distributes the underlying corpus",
        megabytes=0.92,
        sources=_make_file_sources(
            f"{_GITHUB_RAW_URL}/MiuLab/SlotGated-SLU/61f0307c729b1fad479ef1de94aa5ac5dee601b0/data/atis",
            {
                "train/seq.in": "3a670980841b21ab39088b2595efc17d487cdc45769c075a3e5f9458bba28c7f",
                "train/seq.out": "14c7131bd66562f797dbd7189bc7358f0cf354c6afb0785a9ab973c35b58f34c",
                "valid/seq.in": "c7435b96e7948393608c34819628e863c5338f11ca68e8f896d2cc041d8e17f8",
                "valid/seq.out": "83ccff3e36f83a993f8e5b5b82adf3256076f234abda4d784051381d7ac76922",
                "test/seq.in": "4b2119fc59c37f9398c6605db435d4f467505009e6ee3e5af04fed09f39dc397",
                "test/seq.out": "a4690d6bceadc06876d1ff99bc401744aa981cb321e598ae12a3859d7be53254",
            },
            suffix=".gz",
        ),
    ),
    "bach_chords": DataSet(
        credit="Radicioni and Esposito's BaCh chorales, in the XML of Kristen Masada and Razvan Bunescu",
        licence=_LICENSE_NOT_STATED,
        megabytes=3,
        sources=[
            _make_snapshot_source(
                "kristenmasada/chord_recognition_semi_crf",
                "ecad6f7aa3b3ee772b8142d44c10c14a3ade79e3",
                "71448a549304fc154502b09352b830179af1ba6974d42c06c1fc5fe5b55c2936",
                r"bach/\w+\.xml|folds/test\d+\.txt",
            )
        ],
    ),
    "commonvoice_lid": DataSet(
        credit="Mozilla Common Voice's volunteers; sample of release 6.1 from Jacek Wielemborek",
        licence=f"{_LICENSE_NOT_STATED} for the sample; Common Voice is CC0",
        megabytes=200,
        sources=[
            _make_snapshot_source(
                "omnilingo/rsample-100-cv-corpus-6.1-2020-12-11",
                "6785f863fec9770151abfe50a5e3e3787fd20ba2",
                "d1010c0085cd7d246abc1101407e99472829fc2763a9af3bc04384ac030c97cc",
                rf"({'|'.join(COMMONVOICE_LANGUAGES)})/(validated\.tsv|clips/.*\.mp3)",
            )
        ],
        prepare=_preparation.prepare_commonvoice_lid,
    ),
    "conll2000": DataSet(
        credit="Erik Tjong Kim Sang and Sabine Buchholz",
        licence=f"{_LICENSE_NOT_STATED}; the text is from the Penn Treebank",
        megabytes=0.76,
        sources=[
            ArchiveSource(
                f"{_NLTK_URL}/conll2000.zip",
                "01e65164f268366e7caa0db92332a1955d081908c87016e2c7640c3c5279b7cd",
                r"(train|test)\.txt",
            )
        ],
        prepare=_preparation.prepare_conll2000,
    ),
    "cora_citations": DataSet(
        credit="The Cora project, as distributed with ParsCit",
        licence=_LICENSE_NOT_STATED,
        megabytes=0.13,
        sources=_make_file_sources(
            f"{_GITHUB_RAW_URL}/knmnyn/ParsCit/120a7583012ab5a6e11e73d89a98c65b649dd6e7/doc",
            {"cora.tagged.txt": "491e0eed43aed3239b3bb986a98ea5712e29de1bc604cfbc0f2b243b2e444e9f"},
        ),
    ),
    "crfpp_examples": DataSet(
        credit="Taku Kudo, with CRF++",
        licence="LGPL or BSD, as CRF++",
        megabytes=0.001,
        sources=_make_file_sources(
            f"{_GITHUB_RAW_URL}/taku910/crfpp/c603ea6fc2cc8e5317d2754971bc787da383f7e5/example",
            {"chunking/template": "7529f65974655f60293637cb4aae34a3fa486de25c567d0949bec15e5d96a76b"},
        ),
    ),
    "cv3_eval": DataSet(
        credit="The CosyVoice 3 authors, from recordings of Mozilla Common Voice and Google's FLEURS",
        licence="Apache-2.0; Common Voice is CC0 and FLEURS is CC BY",
        megabytes=1200,
        sources=[
            _make_snapshot_source(
                "FunAudioLLM/CV3-Eval",
                "68b7682a410d048308d1a12f2fbc266770cd23d5",
                "f8726ac2cfd7e75b9b845f258a525f6df3252ad980429a4fdbe13a6b2cf049a2",
                rf"LICENSE|data/zero_shot/({'|'.join(CV3_LANGUAGE_BY_DIRECTORY)})/waveform/prompt_audio_\d+\.wav",
            )
        ],
    ),
    "fsdd": DataSet(
        credit="The Free Spoken Digit Dataset's volunteers",
        licence="CC BY-SA 4.0",
        megabytes=16,
        sources=[
            _make_snapshot_source(
                "Jakobovski/free-spoken-digit-dataset",
                "26eb9aaf76e81b692f806f9140c2d2777410d7a1",
                "04e1baae96c6a26e39c623f2b01d0182ddae627ba0ac02a3cdc17ba2af99fd9b",
                r"recordings/.*\.wav",
            )
        ],
        prepare=_preparation.prepare_fsdd,
    ),
    "hansards": DataSet(
        credit="The Canadian Parliament; sentences aligned by Ulrich Germann, and words by Franz Och and Hermann Ney",
        licence=_LICENSE_NOT_STATED,
        megabytes=73,
        sources=[
            ArchiveSource(
                f"{_HANSARDS_URL}/testing.tgz",
                "cbe50648d822d7b91ce91fe689aa804cffc80ec643008182bacfab23b783b162",
                r"test/test\.[ef]|answers/test\.wa\.nonullalign",
            ),
            ArchiveSource(
                f"{_HANSARDS_URL}/validation.tgz",
                "e21ae9622a891b216ee9eaf0814ef09a929e2e6d315ad4cdb01f26d7b1721983",
                r"dev\.(e|f|wa\.nonullalign)",
            ),
            # The first 37 debates hold the 100,000 pairs.
            _make_snapshot_source(
                "nedfex/NLP4",
                "5cf0d2e28fd8e732e08e7dc10a8bcefeca931e14",
                "417eb65615c0c2289a85541fa0323f93a3f4a41da3243dd3770562be1bd064c5",
                r"data4/training/hansard\.36\.1\.house\.debates\.0([0-2]\d|3[0-7])\.[ef]",
            ),
        ],
        prepare=_preparation.prepare_hansards,
    ),
    "har_sensors": DataSet(
        credit="Matey-Sanz, Casteleyn and Granell",
        licence="CC BY 4.0",
        megabytes=27,
        sources=[
            _make_snapshot_source(
                "GeoTecINIT/sp-sw-har-dataset",
                "1408d85a512a53861de7bc4729dee283fff2ea9d",
                "7d79a8a2e38f12b2e0b714efae04fdf2549303a4dfe7e1142d06163fb937aa54",
                r"DATA/s\d+/s\d+_\d+_sw\.csv",
            )
        ],
    ),
    "japanese_vowels": DataSet(
        credit="Kudo, Toyama and Shimbo, as distributed with aeon",
        licence=_LICENSE_NOT_STATED,
        megabytes=1.1,
        sources=_make_file_sources(
            f"{_GITHUB_RAW_URL}/aeon-toolkit/aeon/e5c37bb0a54950b552df33546c47510fffa0752b/aeon/datasets/data/JapaneseVowels",
            {
                "JapaneseVowels_TRAIN.ts": "68a430eabd919cc77f40b1f5f3bc0dcafacc1486bca9260785aeb7d262cc78cd",
                "JapaneseVowels_TEST.ts": "b3d41d6a0ca3bcad3afb9ca7d4365382aa51341e2e58bae2a574babdda5b9462",
            },
            suffix=".gz",
        ),
    ),
    "mit_movie_eng": DataSet(
        credit=_MIT_CREDIT,
        licence=_LICENSE_NOT_STATED,
        megabytes=1.4,
        sources=_make_file_sources(
            f"{_GITHUB_RAW_URL}/sz128/slot_filling_and_intent_detection_of_SLU/40f334417a93bcfd4bb3da2cf043ab13973ae695"
            "/data/MIT_corpus/movie_eng",
            {
                "train": "8e7693615894f4f8742b474fad0ef4250320fe0939b6f2199db10c7be72bfafc",
                "valid": "f7f43752e83b8e2ae78c5ac3709542892b6799a1de85d439c0776879cfb72b95",
                "test": "044460b9989af834d245a5204cddad9b499396752224e334cb166b7989dd6611",
            },
        ),
        prepare=_preparation.prepare_mit_movie_eng,
    ),
    "mit_restaurant": DataSet(
        credit=_MIT_CREDIT,
        licence=_LICENSE_NOT_STATED,
        megabytes=0.92,
        sources=_make_file_sources(
            f"{_GITHUB_RAW_URL}/carpentries-incubator/python-text-analysis/f7a7513b67d8eef677bd039e70b0cbeeaff31677"
            "/episodes/data/mit_restaurant",
            {
                "restauranttrain.bio": "f51794247426c975e7701011d4dba668ac6b881358f162e2c2c10709f2d17b9b",
                "restauranttest.bio": "df6e7eea074925c2a9db79a7e4d67058a869588adfe85a7f80cc4cd3613799ff",
                "restaurantvalid.bio": "fbec60f9aa4c16e4d4aa2dc7739bd9a36a144f84d19670dc72ed8fbc46b0109d",
            },
        ),
        prepare=_preparation.prepare_mit_restaurant,
    ),
    "mnist": DataSet(
        credit="Yann LeCun, Corinna Cortes and Christopher Burges, from NIST's databases",
        licence=_LICENSE_NOT_STATED,
        megabytes=12,
        sources=_make_file_sources(
            "https://storage.googleapis.com/cvdf-datasets/mnist",
            {
                "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
                "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
                "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
                "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
            },
        ),
    ),
    "multi30k": DataSet(
        credit="Elliott, Frank, Sima'an and Specia",
        licence=f"{_LICENSE_NOT_STATED}; the images described are for non-commercial research and education",
        megabytes=4.3,
        sources=_make_file_sources(
            f"{_GITHUB_RAW_URL}/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/tok",
            {
                "train.lc.norm.tok.en": "08925f8e0572bcd5a006702fc5fe20e2d77c6917d4eebd576fc20de6693c2119",
                "train.lc.norm.tok.de": "cb5a23529b65ec2061f1dc446192a9c37382b63cc75f81a0be59d34894b3a505",
                "val.lc.norm.tok.en": "46573ce391ae227f1c72f873392436a20ef18e0a6d518098cfbd70b77c8572ec",
                "val.lc.norm.tok.de": "97232bd273eceb7207f689527386a97e4be2616b18ada47576bdaf96c8ae1f00",
                "test_2016_flickr.lc.norm.tok.en": "5b7f32627cf99eced828311b955dae9800bb52bc8b91cf8b6526829e605b29d2",
                "test_2016_flickr.lc.norm.tok.de": "c6a33d39d48f9f510de147651316cd9d918e09ad0219df734a2f16b6baccacc4",
            },
            suffix=".gz",
        ),
    ),
    "nettalk": DataSet(
        credit="Terrence Sejnowski",
        licence="For non-commercial research",
        megabytes=0.54,
        sources=_make_file_sources(
            f"{_GITHUB_RAW_URL}/umqadir/nettalk/dde9492086b13a4c3d9c72fd408fff1453e86381/data/raw",
            {"nettalk.data": "bf5628ee4368e5348e22189a9e2236bf86853363dd5832d07f6d7223b614f8ab"},
        ),
    ),
    "ocr_letters": DataSet(
        credit="Rob Kassel; prepared by Ben Taskar",
        licence=_LICENSE_NOT_STATED,
        megabytes=1.3,
        sources=_make_file_sources(
            f"{_GITHUB_RAW_URL}/suwenyu/OCR-cnn-crf-model/45d73449b3279e2079756fbc8fb9a6939a44790a/data",
            {"letter.data.gz": "4ef9522ffeaa68cad889ad8d02ad3fca411fe6a656546c236a183866157b3b34"},
        ),
    ),
    "protein_structure": DataSet(
        credit="Ning Qian and Terrence Sejnowski",
        licence=_LICENSE_NOT_STATED,
        megabytes=0.09,
        sources=_make_file_sources(
            f"{_GITHUB_RAW_URL}/reubenng/proteinpredict/4f66c2897b01f66a16c771778d45cd1f58a9a401",
            {
                "protein-secondary-structure.train": "d30a9151538dc5d82bcea09398cefe0d5d2147972bcf2bade6407fa728c66b32",
                "protein-secondary-structure.test": "19ef9733125778e6bb6df38963868ddf057318e2641ec11eb2e642f8b1b09d3d",
            },
        ),
    ),
    "timit_sample": DataSet(
        credit="Texas Instruments, MIT and NIST; copyright 1993 Linguistic Data Consortium",
        licence="CC BY-NC-SA: non-commercial",
        megabytes=22,
        sources=[
            ArchiveSource(
                f"{_NLTK_URL}/timit.zip",
                "666c6650fb054001e2e1d9aa9b1889fc46629a0081ced7049686c2a598326668",
                r"README|dr\d-\w+/\w+\.(wav|phn)",
            )
        ],
        prepare=_preparation.prepare_timit_sample,
    ),
    "ud_english_partut": DataSet(
        credit="Cristina Bosco and Manuela Sanguinetti",
        licence="CC BY-NC-SA 4.0: non-commercial",
        megabytes=2.7,
        sources=_make_file_sources(
            f"{_GITHUB_RAW_URL}/UniversalDependencies/UD_English-ParTUT/bd9434bf851c0f33b883efaac57c00c25aab296a",
            {
                "en_partut-ud-train.conllu": "d7f3fa31fd8a6536e5c1ddcf37911621e77b6d37e20e73dbad1f8fc65e56ef84",
                "en_partut-ud-dev.conllu": "f52fe2eeedcbb916516a7cabaeda89a618e3832ade19750e30b4f514865cdb86",
                "en_partut-ud-test.conllu": "fdc9c5a5fd95f9b426b98cbe43fecad011cd4c33f9bf211d4673d060ee9d0e96",
            },
            suffix=".gz",
        ),
    ),
    "usps": DataSet(
        credit="CEDAR at SUNY Buffalo, and AT&T's neural network group",
        licence=_LICENSE_NOT_STATED,
        megabytes=2.3,
        sources=_make_file_sources(
            f"{_GITHUB_RAW_URL}/tdhock/2023-08-deep-learning/27722edd4db50ad840a2c16bd16e1b9ca608ce4b/data",
            {
                "zip.train.gz": "66ebf231ab51f2cf6ac1a892d0f98ccffee1079d7a5db638c1f11f366046ca16",
                "zip.test.gz": "8dacc3c6e136af6c3488de9e5113a7daf140c8c2f1f0b61c54ee02f03f1a962f",
            },
        ),
    ),
}
