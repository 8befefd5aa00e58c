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
    later = output_of(start(SMALL_FIT, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1"))
    assert "data loaded" in later
    assert "data saved" not in later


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
    assert not list(tmp_path.rglob("*.nbi"))


def test_an_edit_to_any_kernel_file_renews_the_cache(tmp_path):
    code = "from fastols_kernels.compiler import jit; print(jit._FINGERPRINT)"
    callee = copy_of_install(tmp_path) / "simd" / "elementary.py"
    before = output_of(start(code, cwd=tmp_path))
    callee.write_text(callee.read_text() + "\n")
    assert output_of(start(code, cwd=tmp_path)) != before


@pytest.mark.parametrize("target", ["avx2", "baseline", "bounds checked"])
def test_the_kernels_compiled_another_way(target, tmp_path):
    from fastols_kernels.compiler.jit import CPU_FEATURES

    if target == "avx2" and "+avx512f" not in CPU_FEATURES:
        pytest.skip("this processor has nothing wider to leave out")
    variables = {
        "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"},
        "baseline": {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
        "bounds checked": {"NUMBA_BOUNDSCHECK": "1"},
    }[target]
    tests = ["tests/engine", "tests/data/sources/test_sources.py", "tests/inference"]
    tests += ["tests/estimators"]
    code = (
        f"import pytest; raise SystemExit(pytest.main(['-qx', '-p', 'no:cacheprovider', *{tests}]))"
    )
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
        is_on, has_compiler = gc.isenabled(), "numba.np.arraymath" in sys.modules
        gc.disable()
        p_value = fit.pvalues[1].round(9)
        own = numba.njit(lambda values: (values * 2).sum())(np.ones(3))
        print(has_compiler, is_on, gc.isenabled(), p_value, own)
    """
    outputs = [output_of(start(code, NUMBA_CACHE_DIR=str(tmp_path))) for _ in range(2)]
    assert outputs == ["True True False 0.2 6.0", "False True False 0.2 6.0"]
