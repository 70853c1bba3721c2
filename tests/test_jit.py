import concurrent.futures
import functools
import math
import os
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dscrf_jax
from dscrf_jax import batching, cache, chain, model
from dscrf_jax.batching import _sizes
from dscrf_jax.jit import _keys, quick_jit, stored_jit
from dscrf_jax.model import LayerSpec
from dscrf_jax.training import _measure

VALUES = np.arange(5, dtype=np.int32)


@pytest.fixture(autouse=True)
def store_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_EXECUTABLES_PREFIX", tmp_path / "store")
    monkeypatch.delenv("DSCRF_STORE_EXECUTABLES")
    return tmp_path / f"store-{os.geteuid()}"


def divide_and_check_stored(denominator=2):
    """Calls a new instance, which has nothing in memory. Returns whether it ran without tracing."""
    with mock.patch.object(jax, "jit", wraps=jax.jit) as jit:
        quotients = quick_jit(batching.ceil_div, static_argnums=1)(VALUES, denominator)
    np.testing.assert_array_equal(quotients, np.ceil(VALUES / denominator))
    assert jax.typeof(quotients) == jax.typeof(VALUES)
    return not jit.called


def compute_key(static_value=None, dynamic_value=VALUES, function=batching.ceil_div, wrapper=quick_jit, **options):
    jitted_function = wrapper(function, static_argnums=1, **options)
    return jitted_function._compute_key(jitted_function._compute_signature((dynamic_value, static_value))[0])


def test_second_instance_does_not_trace(store_directory):
    assert [divide_and_check_stored(denominator) for denominator in (2, 2, 3, 2)] == [False, True, False, True]
    assert store_directory.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damage", ["truncated", "flipped bit", "other key"])
def test_damaged_entry_is_replaced(store_directory, damage):
    divide_and_check_stored(2)
    [entry] = store_directory.glob("*-cache")
    divide_and_check_stored(3)
    [other_entry] = set(store_directory.glob("*-cache")) - {entry}
    contents = entry.read_bytes()
    damaged_contents = {
        "truncated": contents[:100],
        "flipped bit": contents[:-9] + bytes([contents[-9] ^ 1]) + contents[-8:],
        "other key": other_entry.read_bytes(),
    }
    entry.write_bytes(damaged_contents[damage])
    assert [divide_and_check_stored(), divide_and_check_stored()] == [False, True]


def test_program_in_the_cache_of_jax_is_stored_with_its_machine_code():
    for _ in range(2):  # The second function is loaded from JAX's cache.
        divide = functools.wraps(batching.ceil_div)(lambda values: batching.ceil_div(values, 2))
        jax.jit(divide, compiler_options=quick_jit(divide)._get_compiler_options())(VALUES)
    assert [divide_and_check_stored(), divide_and_check_stored()] == [False, True]


def test_unusable_directory_only_costs_time(store_directory):
    store_directory.touch()
    assert [divide_and_check_stored(), divide_and_check_stored()] == [False, False]


def test_directory_that_others_can_write_is_not_read(store_directory):
    divide_and_check_stored()
    store_directory.chmod(0o777)
    assert not divide_and_check_stored()
    assert compute_key() is None  # So JAX's own cache applies.


def test_concurrent_calls_compile_once(store_directory):
    divide = quick_jit(batching.ceil_div, static_argnums=1)
    with (
        mock.patch.object(divide, "_prepare_executable", wraps=divide._prepare_executable) as prepare_executable,
        concurrent.futures.ThreadPoolExecutor(4) as executor,
    ):
        quotients = list(executor.map(divide, [VALUES] * 4, [2] * 4))
    np.testing.assert_array_equal(quotients, [[0, 1, 1, 2, 2]] * 4)
    assert prepare_executable.call_count == 1


def test_background_compilation_is_stored():
    divide = quick_jit(batching.ceil_div, static_argnums=1).in_background(jax.ShapeDtypeStruct((5,), np.int32), 2)
    assert divide(VALUES).tolist() == [0, 1, 1, 2, 2]
    assert divide_and_check_stored()


def test_warm_call_stays_out_of_python():
    divide = quick_jit(batching.ceil_div, static_argnums=1)
    divide(VALUES, 2)
    with mock.patch.object(divide, "_compute_signature", side_effect=AssertionError):
        assert divide(VALUES + 1, 2).tolist() == [1, 1, 2, 2, 3]


def test_debug_nans_reports_a_nan_in_a_loaded_program():
    compute_loss, infinity = stored_jit(optax.l2_loss), jnp.float32(np.inf)
    assert np.isnan(compute_loss(infinity, infinity))
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        compute_loss(infinity, infinity)


def test_stored_jit_can_be_transformed():
    divide = stored_jit(batching.ceil_div, static_argnums=1)
    assert jax.vmap(lambda value: divide(value, 2))(VALUES).tolist() == [0, 1, 1, 2, 2]


def test_different_calls_have_different_keys():
    static_values = [
        *(None, 1, 1.0, True, "1", (1,), np.int32(1), np.float32, LayerSpec(), LayerSpec(states=7)),
        *(optax.adamw(0.1), optax.adamw(0.2), optax.adamw(0.1, weight_decay=0.5), optax.adam(0.1)),
        *(batching.round_up, functools.partial(batching.round_up, 1), functools.partial(batching.round_up, 2)),
        *(chain.viterbi, chain.marginals),
    ]
    dynamic_values = [
        *(VALUES[:4], VALUES.astype(np.int8), [VALUES], (VALUES,), {"a": VALUES}, {"b": VALUES}, None),
        *(np.float32(1), 1.0, jax.device_put(VALUES, jax.devices()[0]), jax.random.key(0)),
        jax.eval_shape(lambda: jax.random.key(0, impl="rbg")),
    ]
    keys = [*map(compute_key, static_values), *(compute_key(None, value) for value in dynamic_values)]
    keys += [compute_key(function=batching.round_up), compute_key(donate_argnums=0), compute_key(wrapper=stored_jit)]
    contexts = [
        jax.enable_x64(),
        jax.default_matmul_precision("highest"),
        jax.default_prng_impl("rbg"),
        chain.optimistic(),
        mock.patch.dict(os.environ, XLA_FLAGS="--xla_cpu_enable_fast_math=true"),
        mock.patch.object(_sizes, "_NEW_CONSTANT", 1, create=True),
        mock.patch.object(_sizes, "_NEW_CONSTANT", {"sizes": [1]}, create=True),
        mock.patch.object(_sizes, "_NEW_CONSTANT", {"sizes": [2]}, create=True),
        mock.patch.object(_sizes._SupportsFloorDivision, "__neg__", batching.round_up),
        mock.patch.object(_sizes, "round_up", batching.round_up_to_bucket),
    ]
    for context in contexts:
        with context:
            keys.append(compute_key())
    assert None not in keys
    assert len(set(keys)) == len(keys)


def test_key_does_not_depend_on_the_lazy_names_used_so_far(monkeypatch):
    key = compute_key(function=_measure.find_errors)
    monkeypatch.delitem(vars(model), "posteriors")
    assert compute_key(function=_measure.find_errors) == key is not None


def test_equal_calls_have_one_key():
    assert compute_key(optax.adamw(0.1)) == compute_key(optax.adamw(0.1), jnp.asarray(VALUES)) is not None


def test_unidentifiable_calls_have_no_key():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), "rows")
    keys = [compute_key(value) for value in (lambda: 1, compute_key, object(), optax.adamw(lambda step: 0.1), mesh)]
    keys.append(compute_key(function=lambda values, _: values))
    contexts = [
        jax.disable_jit(),
        jax._src.config.enable_compilation_cache(False),
        mock.patch.dict(os.environ, DSCRF_STORE_EXECUTABLES="false"),
        mock.patch.object(_sizes, "round_up", lambda size, multiple: size),
        mock.patch.object(_sizes, "round_up", compute_key),
        mock.patch.object(_sizes, "round_up", functools.partial(compute_key)),
        mock.patch.object(_sizes, "round_up", jax.jit(compute_key)),
        mock.patch.object(_sizes, "round_up", functools.wraps(batching.round_up)(lambda size, multiple: size)),
        mock.patch.object(_sizes, "round_up"),
        mock.patch.object(_sizes._SupportsFloorDivision, "__neg__", lambda self: self),
        mock.patch.object(dscrf_jax, "IMPORT_TIME", 0),  # Every source file is newer.
        mock.patch.object(jax, "process_count", return_value=2),
    ]
    for context in contexts:
        with context:
            keys.append(compute_key())
    assert keys == [None] * len(keys)


def test_edited_source_has_another_key(tmp_path, monkeypatch):
    keys = set()
    for index, source in enumerate(["SIZE = 1", "SIZE = 2", "SIZE = 1"]):
        source_file = tmp_path / str(index) / "subpackage/module.py"
        source_file.parent.mkdir(parents=True)
        source_file.write_text(source)
        os.utime(source_file, (0, 0))
        monkeypatch.setattr(_keys, "_PACKAGE_DIRECTORY", str(tmp_path / str(index)))
        assert compute_key() is None  # The file was written after the import, whatever its modification time.
        with mock.patch.object(dscrf_jax, "IMPORT_TIME", math.inf):
            keys.add(compute_key())
    assert len(keys - {None}) == 2


FACTORIZE_PROGRAM = """
import jax, numpy
from dscrf_jax.jit import stored_jit
settings = jax.config.values
events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
factor = stored_jit(jax.lax.linalg.cholesky)(4 * numpy.eye(2))
print(factor.tolist(), bool(events), jax.config.values == settings)
"""


def test_new_process_runs_a_stored_lapack_call_from_the_user_cache(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    for is_traced in (True, False):
        command = [sys.executable, "-c", FACTORIZE_PROGRAM]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (process.stdout, process.stderr) == (f"[[2.0, 0.0], [0.0, 2.0]] {is_traced} True\n", "")
    assert len(list(tmp_path.rglob("dscrf-jax/dscrf-executables-*/*-cache"))) == 1


FIT_PROGRAM = """
import sys, jax, dscrf_jax
events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
words = sys.argv[1].split()
X = [[{"word": word} for word in words]] * len(words)
crf = dscrf_jax.CRF().fit(X, [[word[0] for word in words]] * len(words))
print("".join(crf.predict(X)[0]), any("/compile/" in event for event in events), "flax" in sys.modules)
"""


def test_second_process_fits_other_data_without_tracing_or_importing_flax():
    for text, expected_start in (("ab ba ac", "aba "), ("xa xb yc yd xe", "xxyyx False False")):
        process = subprocess.run([sys.executable, "-c", FIT_PROGRAM, text], capture_output=True, text=True)
        assert process.stdout.startswith(expected_start), process.stderr
