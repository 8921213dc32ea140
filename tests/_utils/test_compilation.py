import runpy
import signal
import subprocess
import sys
import threading

import pytest
from numba.core.codegen import CPUCodeLibrary

from rankframe._utils.compilation import compile_kernel


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_interrupt_inside_llvmlite_callback_reaches_the_caller(monkeypatch, tmp_path):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    get_object_code = CPUCodeLibrary._object_getbuffer_hook
    main_thread_id = threading.main_thread().ident
    pending_signals = [signal.SIGINT]

    def send_interrupt_once(module):
        if pending_signals:
            signal.pthread_kill(main_thread_id, pending_signals.pop())
        return get_object_code(module)

    compiled = compile_kernel(lambda value: value + 1)
    engine = compiled.targetctx.codegen()._engine._ee
    monkeypatch.setattr(engine, "_object_cache_getbuffer", send_interrupt_once)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            compiled(1)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert compiled(1) == 2


def test_change_in_indirectly_imported_module_invalidates_cache(tmp_path):
    package = tmp_path / "example"
    package.mkdir()
    (package / "__init__.py").write_text("")
    (package / "steps.py").write_text(
        "from example import constants\n"
        "from rankframe._utils.compilation import compile_inline\n"
        "@compile_inline\n"
        "def scale(value):\n"
        "    return constants.FACTOR * value\n"
    )
    (package / "kernels.py").write_text(
        "from example.steps import scale\n"
        "from rankframe._utils.compilation import compile_kernel\n"
        "@compile_kernel\n"
        "def apply(value):\n"
        "    return scale(value)\n"
    )
    script = "from example.kernels import apply; print(apply(10), len(apply.stats.cache_hits))"

    def run_with_factor(factor):
        (package / "constants.py").write_text(f"FACTOR = {factor}\n")
        command = [sys.executable, "-B", "-c", script]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split()

    assert run_with_factor(2) == ["20", "0"]
    assert run_with_factor(2) == ["20", "1"]
    assert run_with_factor(3) == ["30", "0"]


@pytest.mark.parametrize("damage", ["empty index", "empty code", "unwritable index"])
def test_damaged_cache_causes_recompilation(tmp_path, damage):
    source = tmp_path / "doubling.py"
    source.write_text("def double(x):\n    return 2 * x\n")

    def count_cache_misses():
        kernel = compile_kernel(runpy.run_path(str(source))["double"])
        assert kernel(4) == 8
        return len(kernel.stats.cache_misses)

    assert count_cache_misses() == 1
    assert count_cache_misses() == 0
    (cache_file,) = tmp_path.rglob("*.nbc" if damage == "empty code" else "*.nbi")
    if damage == "unwritable index":
        cache_file.unlink()
        cache_file.mkdir()
    else:
        cache_file.write_bytes(b"")
    assert count_cache_misses() == 1
    assert count_cache_misses() == (1 if damage == "unwritable index" else 0)
