"""Training objectives and procedures. Each procedure returns `(params, result)`."""

from dscrf_jax.training._checks import check_size
from dscrf_jax.training._classifier_presets import CLASSIFIER_PRESETS, ClassifierPreset
from dscrf_jax.training._classifier_presets import CUSTOM_STACK_FRONT_END as CUSTOM_STACK_FRONT_END
from dscrf_jax.training._classifier_recipe import ClassifierData as ClassifierData
from dscrf_jax.training._classifier_recipe import ClassifierRecipe as ClassifierRecipe
from dscrf_jax.training._classifier_recipe import Clip as Clip
from dscrf_jax.training._corpus import Corpus as Corpus
from dscrf_jax.training._corpus import FittedStack as FittedStack
from dscrf_jax.training._corpus_encoder import CorpusEncoder as CorpusEncoder
from dscrf_jax.training._corpus_encoder import RawSequence as RawSequence
from dscrf_jax.training._corpus_encoder import build_dev_corpus as build_dev_corpus
from dscrf_jax.training._corpus_stream import TOKENS_PER_CHUNK as TOKENS_PER_CHUNK
from dscrf_jax.training._corpus_stream import StreamExample as StreamExample
from dscrf_jax.training._corpus_stream import spool_corpus as spool_corpus
from dscrf_jax.training._discriminative import discriminative
from dscrf_jax.training._entropies import frame_entropy, occupation_entropy
from dscrf_jax.training._finetune import finetune
from dscrf_jax.training._finetune_pooled import finetune_pooled
from dscrf_jax.training._finetune_step import FinetuningState, init_finetuning, run_finetuning_step
from dscrf_jax.training._folds import select_held_out
from dscrf_jax.training._iterative_scaling import iterative_scaling
from dscrf_jax.training._layer_fit.feature_counts import Support
from dscrf_jax.training._layer_fit.layerwise import layerwise, streamed
from dscrf_jax.training._measure import Decoding as Decoding
from dscrf_jax.training._measure import measure
from dscrf_jax.training._online import Online, online
from dscrf_jax.training._pooled import fit_pooled, pool_features
from dscrf_jax.training._presets import PRESETS as PRESETS
from dscrf_jax.training._presets import build_recipe as build_recipe
from dscrf_jax.training._pretrain import Pretraining, PretrainingState, init_pretraining, run_pretraining_step
from dscrf_jax.training._pretrain_stack import pretrain, split_into_rows
from dscrf_jax.training._realigning import realigning
from dscrf_jax.training._recipes import Recipe as Recipe
from dscrf_jax.training._selection import train_deep_preset as train_deep_preset
from dscrf_jax.training._selection_stream import encode_deep_stream as encode_deep_stream
from dscrf_jax.training._selection_stream import train_streamed_deep_preset as train_streamed_deep_preset
from dscrf_jax.training._spooled_corpus import SpooledCorpus as SpooledCorpus

__all__ = [
    "CLASSIFIER_PRESETS",
    "ClassifierPreset",
    "FinetuningState",
    "Online",
    "Pretraining",
    "PretrainingState",
    "Support",
    "check_size",
    "discriminative",
    "finetune",
    "finetune_pooled",
    "fit_pooled",
    "frame_entropy",
    "init_finetuning",
    "init_pretraining",
    "iterative_scaling",
    "layerwise",
    "measure",
    "occupation_entropy",
    "online",
    "pool_features",
    "pretrain",
    "realigning",
    "run_finetuning_step",
    "run_pretraining_step",
    "select_held_out",
    "split_into_rows",
    "streamed",
]
