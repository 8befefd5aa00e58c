"""What a new installation sees."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]
# Importing these then fails, as it would with no extras.
WITHOUT_EXTRAS = (
    "import sys; sys.modules.update(dict.fromkeys(['matplotlib', 'sklearn', 'distributed'])); "
)
AS_COMMAND = WITHOUT_EXTRAS + "from fastols.cli import main; main()"


def run(code, *arguments, **options):
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, **options
    )


def test_the_wheel_has_both_packages_and_their_type_markers(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    names = set(zipfile.ZipFile(wheel).namelist())
    sources = [*(ROOT / "fastols").rglob("*.py")]
    assert {path.relative_to(ROOT).as_posix() for path in sources} <= names
    assert {"fastols/py.typed", "fastols_kernels/py.typed", "fastols_kernels/layout.py"} <= names
    assert not [
        name for name in names if name.endswith((".nbi", ".nbc")) or name.startswith("tests")
    ]


@pytest.mark.slow
def test_the_demo_needs_no_extra(tmp_path):
    assert "100 ok" in run(AS_COMMAND, "demo", "--stores", "100", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("code", "arguments", "package"),
    [
        (AS_COMMAND, ["report", "rows.csv", "y ~ x"], "matplotlib"),
        (AS_COMMAND, ["fit", "rows.csv", "y ~ x", "--scheduler", "127.0.0.1:1"], "distributed"),
        (WITHOUT_EXTRAS + "import fastols.sklearn", [], "scikit-learn"),
    ],
    ids=["plot", "dask", "sklearn"],
)
def test_a_missing_extra_names_its_command(tmp_path, code, arguments, package):
    (tmp_path / "rows.csv").write_text("x,y\n1,1\n2,3\n3,2\n")
    assert f"pip install {package}" in run(code, *arguments, cwd=tmp_path).stderr


def test_help_loads_neither_numba_nor_pandas():
    code = """if True:
        import sys
        from fastols.cli import main
        for command in ([], *([name] for name in main.commands)):
            main([*command, "--help"], standalone_mode=False)
        sys.exit(bool({"numba", "pandas", "numpy"} & set(sys.modules)))
    """
    assert run(code).returncode == 0


@pytest.mark.slow
def test_warmup_uses_every_kernel():
    code = """if True:
        import importlib, pkgutil, fastols_kernels
        from fastols.cli import main
        main(["warmup"], standalone_mode=False)
        for found in pkgutil.walk_packages(fastols_kernels.__path__, "fastols_kernels."):
            module = importlib.import_module(found.name)
            for name, value in vars(module).items():
                if getattr(value, "targetoptions", {}).get("nogil") and not value.signatures:
                    print(name)
    """
    result = run(code)
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_the_first_fit_compiles_only_what_it_needs_and_says_so(tmp_path):
    import pty

    reader, terminal = pty.openpty()
    code = "import sys, fastols; fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4]); sys.stderr.write('|')"
    for _ in range(2):
        variables = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
        subprocess.run([sys.executable, "-c", code], stderr=terminal, env=variables, check=True)
    first, second, _ = os.read(reader, 1000).decode().split("|")
    assert ("compiling" in first, second) == (True, "")
    compiled = {path.name.partition("-")[0] for path in tmp_path.rglob("*.nbc")}
    assert compiled == {"factor.factor_by_qr", "solve.solve_states"}
