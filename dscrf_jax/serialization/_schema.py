"""The saved tag and keys of every dataclass in a model: the records and the estimators' settings.

The strings in `SCHEMAS` are the format, and do not follow Python names. To rename a class, keep its tag. To rename a
field, map its key to the new name in `field_names`. A new key whose default keeps the behaviour of earlier models
is only added here; any other change needs a migration in `_migrations.py`.

A pickle is Python's own format, and names classes and fields directly. `rename_pickled_fields` applies `field_names` to
an estimator and its settings, but a class that moves to another module breaks its pickles.
"""

import dataclasses
from collections.abc import Callable, Mapping


@dataclasses.dataclass(frozen=True)
class RecordSchema:
    """The saved form of one dataclass.

    Attributes:
        keys: The saved keys, separated by spaces.
        field_names: The field for each key that differs from its field's name.
        unsaved: Fields that hold local paths. They are not saved, and have their defaults after loading.
    """

    keys: str
    field_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    unsaved: tuple[str, ...] = ()

    def map_keys_to_fields(self) -> dict[str, str]:
        """Returns the field name of each saved key."""
        return {key: self.field_names.get(key, key) for key in self.keys.split()}


_TAGGER_KEYS = (
    "features label_column gazetteers min_freq degree cross_terms constraints class_weight warm_start hash_bits "
    "devices random_state"
)

SCHEMAS = {
    "Constraints": RecordSchema("labels bits"),
    "FrontEnd": RecordSchema(
        "rate cepstra deltas shifted_deltas context_spans gate normalise relative_energy remove_silence "
        "pause_seconds convert_samples"
    ),
    "LayerSpec": RecordSchema(
        "states groups chain log centred observations attributes window reach posterior_window bias pooled statistics "
        "scales posterior_scales"
    ),
    "Pipeline": RecordSchema(
        "kind attributes move_attributes dense_dim vectors template columns open_ended label_column header "
        "gazetteers scaling hash_bits feature_names compose_unicode token_boundaries decode_bytes key_prefixes "
        "numeric_names numeric_scaling label_key label_names table_encoding temporal_features"
    ),
    "Pretraining": RecordSchema("objective epochs steps batch_frames slack tightening c2 k_means subset frames"),
    "Result": RecordSchema("objective iterations status stages history selected_model decoding"),
    "Scaling": RecordSchema("mean scale knots expanded bounds degree cross_terms clip_bounds valid_bounds fill_values"),
    "StackSpec": RecordSchema("labels layers dense_dim attributes move_attributes constraints"),
    "Template": RecordSchema("text dialect", unsaved=("source",)),
    "TemporalFeatures": RecordSchema("columns spans scales time_amplitude"),
    "CRF": RecordSchema(
        f"{_TAGGER_KEYS} "
        "algorithm c1 c2 all_possible_states all_possible_transitions bias max_iterations num_memories epsilon "
        "period delta max_linesearch calibration_eta calibration_rate calibration_samples calibration_candidates "
        "calibration_max_trials pa_type c error_sensitive averaging verbose linesearch variance gamma "
        "model_filename keep_tempfiles trainer_cls",
        unsaved=("checkpoint",),
    ),
    "DeepCRF": RecordSchema(
        f"{_TAGGER_KEYS} "
        "preset layers knots span_ends c1 c2 dense_c2 folds pairs max_iterations pretrain epochs learning_rate dropout "
        "input_dropout",
        unsaved=("checkpoint",),
    ),
    "HiddenCRF": RecordSchema(f"{_TAGGER_KEYS} states latent c1 c2 max_iterations", unsaved=("checkpoint",)),
    "DeepCRFClassifier": RecordSchema(
        "preset layers front_end knots pretrain c2 epochs learning_rate class_weight devices random_state"
    ),
    "GaussianClassifier": RecordSchema("covariance components variance_floor criterion c2 max_iterations random_state"),
    "LogLinearClassifier": RecordSchema(
        "degree cross_terms components criterion optimizer c2 max_iterations warm_start random_state"
    ),
    "ImageClassifier": RecordSchema("method features warp side window components tying criterion epochs random_state"),
    "Recogniser": RecordSchema("stages held_out beam hypotheses verbose random_state", unsaved=("checkpoint",)),
    "ForcedAligner": RecordSchema("guess_pronunciations random_state"),
    "Aligner": RecordSchema(
        "schedule agreement decoding threshold lowercase prefix empty smoothing identical max_length"
    ),
    "Translator": RecordSchema(
        "symmetrisation longest order classes class_order features rounds reordering limit beam options rescore"
    ),
}

_TYPE_OF_TAG: dict[str, type] = {}
_TAG_OF_TYPE: dict[type, str] = {}


def saved_as[T](tag: str) -> Callable[[type[T]], type[T]]:
    """Returns a class decorator that binds a dataclass to its entry in `SCHEMAS`.

    The decorator raises `TypeError` if the fields and the schema disagree, so that a renamed field fails at import
    instead of changing the format.
    """

    def register(record_type: type[T]) -> type[T]:
        schema = SCHEMAS[tag]
        declared_fields = {*schema.map_keys_to_fields().values(), *schema.unsaved}
        actual_fields = {field.name for field in dataclasses.fields(record_type) if field.init}  # type: ignore[arg-type]
        if declared_fields != actual_fields:
            raise TypeError(
                f"SCHEMAS[{tag!r}] and {record_type.__name__} disagree on {sorted(declared_fields ^ actual_fields)}"
            )
        _TYPE_OF_TAG[tag] = record_type
        _TAG_OF_TYPE[record_type] = tag
        return record_type

    return register


def find_tag(record_type: type) -> str | None:
    """Returns the tag of the class or of its nearest registered ancestor, or None if there is none."""
    return next((_TAG_OF_TYPE[ancestor] for ancestor in record_type.__mro__ if ancestor in _TAG_OF_TYPE), None)


def rename_pickled_fields(record: object) -> None:
    """Moves each attribute that an earlier release pickled under its saved key to the current field, in place."""
    if (tag := find_tag(type(record))) is not None:
        for key, field_name in SCHEMAS[tag].field_names.items():
            if key in vars(record):
                vars(record)[field_name] = vars(record).pop(key)


def get_record_type(tag: str) -> type:
    """Returns the class of a tag. Raises `KeyError` unless the module that defines it has been imported."""
    return _TYPE_OF_TAG[tag]
