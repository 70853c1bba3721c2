"""The phone classes on which TIMIT is scored."""

# The usual merging of the 61 symbols into 39 classes; the glottal stop is counted as silence here.
MERGED_PHONES = {
    "aa": "ao", "ah": "ax ax-h", "er": "axr", "hh": "hv", "ih": "ix", "l": "el", "m": "em", "n": "en nx", "ng": "eng",
    "sh": "zh", "uw": "ux", "sil": "pcl tcl kcl bcl dcl gcl h# pau epi q",
}  # fmt: skip
CLASS_OF_PHONE = {phone: name for name, phones in MERGED_PHONES.items() for phone in phones.split()}
