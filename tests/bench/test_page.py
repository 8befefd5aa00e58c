"""The benchmark pages, built from made-up runs."""

import json
import shutil

import pytest

from bench import page, results, targets

MAIN, IN_R = "100,000 × 50 × 5", "all sizes, p 50"


def entry(case, seconds=0.01, rivals=None, version="9.0", **more):
    rivals = {name: {"seconds": time, "memory": None} for name, time in (rivals or {}).items()}
    info = {"case": case, "version": version, "memory": None, "gap": 1e-12, "rivals": rivals}
    return {"stats": {"median": seconds}, "extra_info": info | more}


def run_of(*entries, version="9.0", **more):
    machine = {"cores": 2, "processor": "abacus", "blas": "plain", "versions": {"Python": "3"}}
    run = {"machine_info": machine, "fastols": version, "limits": [1e10, 1e10]}
    return run | {"benchmarks": list(entries)} | more


@pytest.fixture
def publish(tmp_path):
    """Publish runs over saved results of version 8.0, and give the short page and the long."""
    pages = [tmp_path / "performance.md", tmp_path / "benchmarks.md"]
    for path in pages:
        path.write_text(f"Written by hand.\n{page.MARK}\nStale.\n", "utf-8")
    earlier = [
        entry(MAIN, 0.02, {"batched NumPy": 0.08}, "8.0"),
        entry(IN_R, 0.4, {"lmSubsets": 6.0}, "8.0"),
    ]
    results.write(run_of(*earlier, version="8.0"), tmp_path / "saved.json")

    def run(*runs):
        paths = [tmp_path / f"{number}.json" for number in range(len(runs))]
        for path, made_up in zip(paths, runs, strict=True):
            path.write_text(json.dumps(made_up))
        page.publish(paths, tmp_path / "saved.json", tmp_path)
        return [path.read_text("utf-8") for path in pages]

    return run


def test_later_runs_replace_cases_and_the_rest_are_kept_with_their_version(publish, tmp_path):
    first = run_of(entry(MAIN, 0.015, {"batched NumPy": 0.06}), entry("CSV", 0.1, {"polars": 0.3}))
    second = run_of(entry(MAIN, 0.01, {"batched NumPy": 0.07, "polars-ds": 0.5}))
    pages = publish(first, second)
    assert f"| {MAIN} | 10 |  | batched NumPy | 70 | 7 | 2x | 12 |" in pages[1]
    assert "| CSV | 100 |  | polars | 300 | 3 |" in pages[1]
    assert f"| {IN_R} (measured on 8.0) | 400 |  | lmSubsets | 6,000 | 15 |" in pages[1]
    assert all(text.startswith("Written by hand.") and "Stale" not in text for text in pages)
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
    assert publish() == pages


def test_losses_are_named_on_the_short_page(publish):
    serial = dict.fromkeys(targets.FIGURES["More cores"].columns, 0.07)
    short, long = publish(
        run_of(
            entry(MAIN, 0.01, {"batched NumPy": 0.015}),
            entry("CSV", 0.9, {"polars": 0.3}),
            entry("weights", 0.02, {"the plain case": 0.01}),
            entry("float32", 0.04, {"the plain case": 0.01}),
            entry("sorted rows with text keys", figures=serial),
        )
    )
    assert f"| {MAIN} | batched NumPy | faster, but short of its target |" in short
    assert "| CSV | polars | over twice as slow |" in short
    assert "| float32 | the plain case | slower than its target allows |" in short
    assert "| sorted rows with text keys |  | short of its target |" in short
    assert "weights" not in short
    assert "| sorted rows with text keys **missed** | 7.0% |" in long


def test_each_figure_stands_once(publish):
    rivals = {"polars-ds report": 2.345, "statsmodels loop": 18.765}
    text = "".join(publish(run_of(entry("coefficient table", 0.0123, rivals))))
    assert [text.count(figure) for figure in ("12.3", "2,345", "18,765")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (run_of(entry("a new case")), "no place .*'a new case'"),
        (run_of(entry(MAIN), is_smoke=True), "smoke run"),
    ],
)
def test_a_refused_run_changes_nothing(publish, run, message):
    before = publish()
    with pytest.raises(results.ResultsError, match=message):
        publish(run_of(entry("CSV", 0.1, {"polars": 0.3})), run)
    assert publish() == before


def test_rivals_and_targets_must_match():
    wanted = targets.of_case("diagnostics")
    targets.check_rivals(wanted, ["NumPy", "statsmodels"])
    with pytest.raises(ValueError, match="is the rival of"):
        targets.check_rivals(wanted, ["statsmodels"])
    with pytest.raises(ValueError, match="against 'Julia'"):
        targets.check_rivals(wanted, ["NumPy", "statsmodels", "Julia"])


def test_the_pages_are_those_of_the_saved_results(tmp_path):
    names = ["performance.md", "benchmarks.md"]
    for name in names:
        shutil.copy(page.DOCS / name, tmp_path)
    page.publish([], shutil.copy(results.SAVED, tmp_path / "saved.json"), tmp_path)
    for name in names:
        assert (tmp_path / name).read_text("utf-8") == (page.DOCS / name).read_text("utf-8")
