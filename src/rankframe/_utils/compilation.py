"""Decorators that compile kernels with numba and cache the machine code on disk."""

import ast
import hashlib
import inspect
import logging
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.codegen import get_host_cpu_features
from numba.extending import register_jitable

# Sums may be reassociated, so that they vectorise, but NaN and infinity keep their meaning.
_ARITHMETIC_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}


@cache
def _log_compilation_once(frequency: str) -> None:
    logger = logging.getLogger("rankframe")
    logger.info("Compiling kernels. This takes a few seconds, %s.", frequency)


@cache
def _read_source(path: Path, package: str) -> tuple[bytes, tuple[Path, ...]]:
    """Return the hash of a source file, and the files of the `package` modules that it imports."""
    source = path.read_bytes()
    module_names: list[str] = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            module_names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            module_names.append(node.module)
            module_names += [f"{node.module}.{alias.name}" for alias in node.names]
    modules = [sys.modules.get(name) for name in module_names if name.split(".")[0] == package]
    imported_paths = tuple(
        Path(module.__file__) for module in modules if module and module.__file__
    )
    return hashlib.sha256(source).digest(), imported_paths


def _hash_with_imports(path: Path, package: str) -> bytes:
    """Hash a source file together with all modules of `package` that it imports, transitively."""
    digests: dict[Path, bytes] = {}
    pending_paths = [path]
    while pending_paths:
        current_path = pending_paths.pop()
        if current_path not in digests:
            digests[current_path], imported_paths = _read_source(current_path, package)
            pending_paths += imported_paths
    return hashlib.sha256(b"".join(digests.values())).digest()


class _ImportAwareCache(FunctionCache):
    """Numba's disk cache, invalidated by a change in any module that the kernel's file imports.

    Numba hashes only the kernel's own file, although imported functions and constants are
    compiled into the kernel. A cache file that is damaged or unwritable costs one compilation.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        package = function.__module__.split(".")[0]
        imports_hash = _hash_with_imports(Path(inspect.getfile(function)), package)
        self._cache_file = IndexDataCacheFile(
            self.cache_path, self._impl.filename_base, imports_hash
        )

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception:  # Unpickling damaged bytes can raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        _log_compilation_once("once for each type of analysis")
        with suppress(Exception):
            super().save_overload(*arguments)


def _compile_off_main_thread(compile_signature: Callable[[Any], Any], signature: Any) -> Any:
    """Compile or load one signature in a thread that does not receive signals.

    Python raises `KeyboardInterrupt` in the main thread only. Raised inside one of llvmlite's
    ctypes callbacks, it would be printed and then discarded.
    """
    if threading.current_thread() is not threading.main_thread():
        return compile_signature(signature)
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(compile_signature, signature).result()


def compile_kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile a serial function that releases the GIL. `options` are passed to `numba.njit`."""
    compiled = numba.njit(nogil=True, **_ARITHMETIC_OPTIONS, **options)(function)
    compiled.compile = partial(_compile_off_main_thread, compiled.compile)
    try:
        compiled._cache = _ImportAwareCache(function)
    except RuntimeError:
        # Neither the package directory nor the user's cache directory is writable.
        _log_compilation_once("in every run until NUMBA_CACHE_DIR is set to a writable directory")
    return compiled


def compile_nonallocating_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel that allocates no array, so its slices need no reference counting."""
    return compile_kernel(function, _nrt=False)


def compile_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a non-allocating helper that is inlined into the kernels that call it."""
    return register_jitable(forceinline=True, _nrt=False, **_ARITHMETIC_OPTIONS)(function)


def has_avx512() -> bool:
    """Whether kernels are compiled for AVX-512."""
    features = vars(numba.config)["CPU_FEATURES"]
    if features is None:
        features = get_host_cpu_features()
    return "+avx512f" in features
