"""Finds the executable for a call: in memory, then on disk, and else by tracing and compiling."""

import concurrent.futures
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax._src import config, core, tree_util, util
from jax._src.interpreters import pxla
from jax._src.lib import _jax

from dscrf_jax.jit import _executables, _keys

_MAX_SIGNATURES_IN_MEMORY = 4096


class stored_jit:
    """`jax.jit` whose executables are stored in the user's cache directory, and looked up before tracing.

    The function takes positional arguments only. The result may depend only on them, on JAX's configuration and on
    module-level constants. A call that `_keys.compute_key` cannot identify is left to `jax.jit`.

    Args:
        function: The function to compile.
        static_argnums: As for `jax.jit`, but not negative.
        donate_argnums: As for `jax.jit`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        static_argnums: int | Sequence[int] = (),
        donate_argnums: int | Sequence[int] = (),
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._static_indices = (static_argnums,) if isinstance(static_argnums, int) else tuple(static_argnums)
        self._donated_indices = donate_argnums

    def __call__(self, *args: Any) -> Any:
        return self._dispatcher(*args)

    def in_background(self, *args: Any) -> Callable[..., Any]:
        """Starts compiling in another thread, and returns at once.

        Args:
            *args: Example arguments, which determine the shapes and dtypes.

        Returns:
            A function of the non-static arguments that waits for the compilation and runs the compiled program.
        """
        signature, dynamic_args = self._compute_signature(args)
        slot = _get_slot(self, signature, *map(type, signature[0]))
        if slot.executable is not None:
            return slot.executable
        get_executable = self._prepare_executable(self._compute_key(signature), args, dynamic_args)

        def fill_slot() -> jax.stages.Compiled:
            with slot.lock:
                slot.executable = slot.executable or get_executable()
                return slot.executable

        executor = concurrent.futures.ThreadPoolExecutor(1)
        executable_future = executor.submit(fill_slot)
        executor.shutdown(wait=False)
        return lambda *args: executable_future.result()(*args)

    @functools.cached_property
    def _dispatcher(self) -> Callable[..., Any]:
        """The C++ dispatcher of `jax.jit`, which calls Python only for a new signature."""
        dispatcher = _jax.pjit(
            util.fun_name(self._function),
            None,
            self._handle_new_signature,
            self._static_indices,
            [],
            pxla.JitGlobalCppCacheKeys(),
            tree_util.dispatch_registry,
            pxla.cc_shard_arg,
        )
        dispatcher._fun = self._function  # type: ignore[attr-defined]  # `jax_debug_nans` reruns it.
        return dispatcher

    def _handle_new_signature(self, *args: Any) -> Any:
        """Runs a call. Returns its outputs, with what the dispatcher needs to run the next one."""
        if core.trace_state_clean() and not config.debug_nans.value and not config.debug_infs.value:
            signature, dynamic_args = self._compute_signature(args)
            slot = _get_slot(self, signature, *map(type, signature[0]))
            with slot.lock:  # Other threads wait, instead of compiling the same program.
                if slot.executable is None and not slot.is_unkeyable:
                    if key := self._compute_key(signature):
                        slot.executable = self._prepare_executable(key, args, dynamic_args)()
                    slot.is_unkeyable = key is None
            if slot.executable is not None:
                call = slot.executable._executable.create_cpp_call(slot.executable._params)
                if call is None:  # A program with a host callback has no fast path.
                    return slot.executable(*dynamic_args), None, False
                return call._cache_miss(*dynamic_args)
        return self._jitted_function._cache_miss(*args)

    def _compute_signature(self, args: tuple[Any, ...]) -> tuple[_keys.Signature, tuple[Any, ...]]:
        """Returns what selects the executable within this process, and the non-static arguments."""
        static_indices = self._static_indices
        static_args = tuple([args[index] for index in static_indices])
        dynamic_args = tuple([arg for index, arg in enumerate(args) if index not in static_indices])
        leaves, structure = jax.tree.flatten(dynamic_args)
        return (static_args, structure, tuple(map(_describe_leaf, leaves)), config.trace_context()), dynamic_args

    def _compute_key(self, signature: _keys.Signature) -> str | None:
        if not _executables.is_enabled():
            return None
        options = (self._static_indices, self._donated_indices, self._get_compiler_options())
        return _keys.compute_key(self._function, options, signature)

    def _prepare_executable(
        self, key: str | None, args: tuple[Any, ...], dynamic_args: tuple[Any, ...]
    ) -> Callable[[], jax.stages.Compiled]:
        """Loads or traces under this thread's JAX configuration. The result compiles if needed, in any thread."""
        stored_executable = None if key is None else _executables.load_executable(key, dynamic_args)
        if stored_executable is not None:
            return lambda: stored_executable
        if key is None or not _executables.is_writable():
            return self._jitted_function.lower(*args).compile
        lowered = self._apply_jit(_executables.rename_uniquely(self._function)).lower(*args)
        return functools.partial(_executables.compile_and_save, key, lowered)

    def _get_compiler_options(self) -> dict[str, Any] | None:
        return None

    @functools.cached_property
    def _jitted_function(self) -> Any:
        """Created on first use, because querying the backend initializes it."""
        return self._apply_jit(self._function)

    def _apply_jit(self, function: Callable[..., Any]) -> jax.stages.Wrapped:
        return jax.jit(
            function,
            static_argnums=self._static_indices,
            donate_argnums=self._donated_indices,
            compiler_options=self._get_compiler_options(),
        )


class quick_jit(stored_jit):
    """`stored_jit` with LLVM optimization level 1 on a CPU.

    Level 1 compiles in half the time of level 3, and most kernels run as fast. Since it sets compiler options, the
    function cannot be called inside another jitted function.
    """

    def _get_compiler_options(self) -> dict[str, Any] | None:
        return {"xla_backend_optimization_level": 1} if jax.default_backend() == "cpu" else None


@dataclasses.dataclass(slots=True)
class _Slot:
    """The executable of one signature, once it is loaded or compiled."""

    executable: Any = None
    is_unkeyable: bool = False
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


@functools.lru_cache(_MAX_SIGNATURES_IN_MEMORY)
def _get_slot(function: stored_jit, signature: _keys.Signature, *static_types: type) -> _Slot:
    """The types distinguish the static arguments 1, 1.0 and True, which are equal."""
    return _Slot()


util.register_cache(_get_slot, "dscrf_jax.jit")  # For `jax.clear_caches`.


def _describe_leaf(leaf: Any) -> Hashable:
    """Returns the shape, the dtype, whether the type is weak, and the sharding if the leaf is committed to one."""
    leaf_type = jax.typeof(leaf)
    sharding = getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None
    return leaf_type.shape, leaf_type.dtype, leaf_type.weak_type, sharding
