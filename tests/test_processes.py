"""Threads, forks, cold caches, read-only installs, other processors, Ctrl-C and memory."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest

import fastols
from tests.samples import grouped, shuffled

ROOT = Path(__file__).parents[1]
SMALL_FIT = "import fastols; print(fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4]).params.round(9))"
# A kernel that compiles quickly stands for all, where only the cache is on trial.
TINY_KERNEL = """
from fastols_kernels.compiler.jit import inner, kernel

@inner
def double(values, index):
    return 2 * values[index]

@kernel
def last_doubled(values):
    return double(values, len(values) - 1)
"""
TINY_CALL = """
import numpy as np
from tiny import last_doubled
print(last_doubled(np.arange(4.0)), "loaded" if last_doubled.stats.cache_hits else "compiled")
"""
pytestmark = pytest.mark.slow
on_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


def start(code, cwd=ROOT, **variables):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(
        command, cwd=cwd, env={**os.environ, **variables}, stdout=subprocess.PIPE, text=True
    )


def output_of(process):
    output, _ = process.communicate(timeout=900)
    assert process.returncode == 0, output
    return output.strip()


def test_importing_loads_neither_numba_nor_pandas():
    code = "import sys, fastols.cli; print({'numba', 'pandas', 'pyarrow'} & set(sys.modules))"
    assert output_of(start(code)) == "set()"


def test_calls_from_several_threads():
    tables = [grouped([30] * 5000), shuffled(grouped([300] * 500)), grouped([200_000])] * 4

    def fit(table):
        return fastols.ols(table, "y ~ x0 + x1", by="g").coefficients()

    with ThreadPoolExecutor(6) as pool:
        for table, result in zip(tables, list(pool.map(fit, tables)), strict=True):
            assert result.equals(fit(table))


@on_posix
def test_calls_after_a_fork():
    code = """
        import multiprocessing, fastols
        from tests.samples import grouped
        table = grouped([50] * 20_000)
        def fit(_):
            return fastols.ols(table, "y ~ x0", by="g", threads=2).params.tobytes()
        expected = fit(0)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map_async(fit, range(4)).get(100) == [expected] * 4)
    """
    assert output_of(start(code)) == "True"


def test_several_processes_on_an_empty_cache(tmp_path):
    racers = [start(SMALL_FIT, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(3)]
    assert [output_of(racer) for racer in racers] == ["[0.5 0.8]"] * 3
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}
    assert output_of(start(SMALL_FIT, NUMBA_CACHE_DIR=str(tmp_path))) == "[0.5 0.8]"
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")} == written != {}


@pytest.fixture
def call_tiny(tmp_path):
    (tmp_path / "tiny.py").write_text(TINY_KERNEL)

    def call(before="", **variables):
        return output_of(start(before + TINY_CALL, cwd=tmp_path, **variables))

    return call


@pytest.mark.parametrize("stock", ["0", "1"])
def test_a_damaged_cache_is_rebuilt(tmp_path, call_tiny, stock):
    def garbled(content):
        middle = len(content) // 2
        return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]

    variables = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "FASTOLS_STOCK_NUMBA": stock}
    assert call_tiny(**variables) == "6.0 compiled"
    for damage in (lambda _: b"", lambda content: content[:-9], garbled):
        for path in tmp_path.rglob("*.nb[ic]"):
            path.write_bytes(damage(path.read_bytes()))
        assert call_tiny(**variables) == "6.0 compiled"
    assert call_tiny(**variables) == "6.0 loaded"


# The superuser can write anywhere, so this stands in for a read-only file system.
READ_ONLY = """
import os, sys
def refuse_writes(event, details):
    if event == "open" and "image" in str(details[0]) and details[2] & (os.O_WRONLY | os.O_RDWR):
        raise PermissionError(details[0])
sys.addaudithook(refuse_writes)
os.access = lambda path, mode: "image" not in str(path)
"""


@pytest.mark.parametrize(("baked", "later"), [("", ""), ("image/cache",) * 2, ("", "scratch")])
def test_a_read_only_cache_is_used(tmp_path, call_tiny, baked, later):
    copy_of_install(tmp_path / "image")
    variables = {"PYTHONPATH": str(tmp_path / "image"), "XDG_CACHE_HOME": str(tmp_path / "home")}
    assert call_tiny(NUMBA_CACHE_DIR=baked, **variables) == "6.0 compiled"
    assert call_tiny(READ_ONLY, NUMBA_CACHE_DIR=later, **variables) == "6.0 loaded"


@on_posix
@pytest.mark.parametrize("other", ["last_doubled", "numba.njit(lambda values: values[0])"])
def test_a_fork_while_another_thread_compiles(tmp_path, call_tiny, other):
    before = f"""if True:
        import os, signal, sys, threading, time, numba, numpy as np
        from numba.core import event
        from tiny import last_doubled
        class Pause(event.Listener):
            def on_start(self, _):
                if not begun.is_set():
                    begun.set()
                    time.sleep(1)
            def on_end(self, _):
                pass
        begun = threading.Event()
        event.register("numba:compile", Pause())
        threading.Thread(target={other}, args=[np.arange(3)]).start()
        begun.wait()
        if os.fork():
            sys.exit(os.wait()[1] != 0)
        signal.alarm(100)
    """.rstrip(" ")
    assert call_tiny(before, NUMBA_CACHE_DIR=str(tmp_path)) == "6.0 compiled"


@pytest.mark.parametrize(
    ("version", "stock", "overrides"),
    [("0.63.0", "", True), ("0.68.1", "1", False), ("0.69.0rc1", "", False), ("1.63", "", False)],
)
def test_overrides_are_only_for_tested_versions(version, stock, overrides):
    code = f"""
        import sys, numba
        numba.__version__ = {version!r}
        import fastols_kernels.linear.solve
        print("fastols_kernels.compiler.overrides" in sys.modules)
    """
    assert output_of(start(code, FASTOLS_STOCK_NUMBA=stock)) == str(overrides)


def test_other_numba_code_gains_no_conversion(tmp_path, call_tiny):
    code = """
        import numba, numpy as np, fastols_kernels.linear.solve, tiny
        from numba.core.registry import cpu_target
        tiny.last_doubled(np.ones(2))
        to_pointer = numba.extending.intrinsic(
            lambda _, array: (numba.none(numba.types.CPointer(array.dtype)), lambda *_: None)
        )
        try:
            numba.njit(lambda values: to_pointer(values))(np.ones(2))
        except Exception as error:
            print("Cannot cast" in str(error), type(cpu_target.target_context).__name__)
    """
    assert output_of(start(code, tmp_path, NUMBA_CACHE_DIR=str(tmp_path))) == "True CPUContext"


def copy_of_install(folder):
    for package in (ROOT / "fastols", ROOT / "kernels" / "fastols_kernels"):
        shutil.copytree(
            package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__")
        )
    return folder / "fastols_kernels"


def test_an_install_with_no_writable_folder(tmp_path):
    # A file where a folder should be stops even the superuser.
    for package in list(copy_of_install(tmp_path).rglob("__init__.py")):
        (blocker := package.with_name("__pycache__")).touch()
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocker / "below"))
    assert output_of(start(SMALL_FIT, cwd=tmp_path, **nowhere)) == "[0.5 0.8]"
    assert not list(tmp_path.rglob("*.nbc"))


def test_an_edit_to_any_kernel_file_renews_the_cache(tmp_path):
    code = "from fastols_kernels.compiler import target; print(target.FINGERPRINT)"
    callee = copy_of_install(tmp_path) / "simd" / "elementary.py"
    before = output_of(start(code, cwd=tmp_path))
    callee.write_text(callee.read_text() + "\n")
    assert output_of(start(code, cwd=tmp_path)) != before


@pytest.mark.parametrize("target", ["avx2", "baseline", "bounds checked", "stock Numba"])
def test_the_kernels_compiled_another_way(target, tmp_path):
    from fastols_kernels.compiler.target import CPU_FEATURES

    if target == "avx2" and "+avx512f" not in CPU_FEATURES:
        pytest.skip("this processor has nothing wider to leave out")
    variables = {
        "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"},
        "baseline": {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
        "bounds checked": {"NUMBA_BOUNDSCHECK": "1"},
        "stock Numba": {"FASTOLS_STOCK_NUMBA": "1"},
    }[target]
    # A few tests for each family of kernels, so that most of the time goes to compiling.
    wanted = [
        "test_factoring.py",
        "test_distributions.py",
        "test_cases.py",
        "test_hc3_on_every_shape",
        "test_checks_agree_with_statsmodels",
        "test_each_target_equals_its_fit_alone",
        "test_every_window_equals_a_refit",
        "test_against_scikit_learn",
        "test_a_few_of_many_terms",
        "test_a_path_agrees_with_scikit_learn",
        "test_a_long_model_whose_rows_are_mostly_null",
        "test_weighted_errors_are_those_of_r",
        "test_badly_connected_levels_keep_nine_digits",
    ]
    arguments = ["-qx", "-p", "no:cacheprovider", "-m", "not slow", "-k", " or ".join(wanted)]
    arguments += ["tests/engine", "tests/inference", "tests/estimators"]
    code = f"import pytest; raise SystemExit(pytest.main({arguments}))"
    assert "passed" in output_of(start(code, NUMBA_CACHE_DIR=str(tmp_path), **variables))


@on_posix
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_a_long_fit(threads):
    code = f"""
        import signal, numpy as np, fastols
        signal.signal(signal.SIGINT, signal.default_int_handler)
        rng = np.random.default_rng(0)
        values = rng.normal(size=30_001_000)
        x = np.lib.stride_tricks.sliding_window_view(values, 1000)
        fastols.ols(x=x[:20_000, :50], y=values[-20_000:])
        try:
            print("fitting", flush=True)
            fastols.ols(x=x, y=values[::-1][: len(x)], threads={threads})
        except KeyboardInterrupt:
            print(fastols.ols(x=x[:20_000, :50], y=values[-20_000:]).params.shape)
    """
    process = start(code)
    try:
        assert process.stdout.readline() == "fitting\n"
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        # Left alone, the fit would take minutes.
        assert process.communicate(timeout=20)[0] == "(51,)\n"
    finally:
        process.kill()


@pytest.mark.parametrize("kind", ["float64", "float32", "decimal"])
def test_sorted_data_is_never_copied_whole(kind):
    table = grouped([4000] * 2000)
    if kind != "float64":
        narrow = table["x0"].cast(pa.decimal128(12, 6) if kind == "decimal" else kind, safe=False)
        table = table.set_column(1, "x0", narrow)
    fastols.ols(table[:100_000], "y ~ x0 + x1 + x2", by="g")
    pool, original = pa.proxy_memory_pool(pa.default_memory_pool()), pa.default_memory_pool()
    POOLS.append(pool)
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        fastols.ols(table, "y ~ x0 + x1 + x2", by="g", threads=2)
        peak = tracemalloc.get_traced_memory()[1] + pool.max_memory()
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(original)
    assert peak < table["y"].nbytes / 3


POOLS = []  # a pool must outlive every buffer that it gave


def test_compiling_leaves_the_collector_and_other_numba_code_alone(tmp_path):
    code = """
        import gc, sys, fastols, numba, numpy as np
        fit = fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4])
        is_on, has_compiler = gc.isenabled(), "numba.np.arrayobj" in sys.modules
        gc.disable()
        p_value = fit.pvalues[1].round(9)
        total = numba.njit(lambda values: (values * 2).sum())(np.ones(3))
        print(has_compiler, is_on, gc.isenabled(), p_value, total)
    """
    outputs = [output_of(start(code, NUMBA_CACHE_DIR=str(tmp_path))) for _ in range(2)]
    assert outputs == ["True True False 0.2 6.0", "False True False 0.2 6.0"]
