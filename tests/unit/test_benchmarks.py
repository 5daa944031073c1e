"""The benchmarks' harness, and their published figures. Nothing here asserts a speed."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import anychip
from benchmarks import __main__ as command
from benchmarks import harness, publish, results
from benchmarks.catalog import BENCHMARKS
from benchmarks.checkout import Checkout
from benchmarks.worker import Worker, WorkerError


def test_the_page_has_each_benchmarks_published_table():
    page = publish.PAGE.read_text(encoding="utf-8")
    assert sorted(name for _, name in publish.TABLE.findall(page)) == sorted(BENCHMARKS)
    assert page == publish.with_tables(page), "Run `python -m benchmarks.publish`."
    assert "\n|" not in publish.TABLE.sub("", page), "A table of figures needs a benchmark."


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_published_result_fills_every_column(name):
    head = results.table(BENCHMARKS[name], publish.read(publish.PUBLISHED / f"{name}.json")).splitlines()[0]
    assert head.count(" | ") == len(BENCHMARKS[name].columns)


def test_a_whole_result_is_published_and_a_partial_one_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(publish, "PUBLISHED", shutil.copytree(publish.PUBLISHED, tmp_path / "results"))
    monkeypatch.setattr(publish, "PAGE", shutil.copy(publish.PAGE, tmp_path / "page.md"))
    result, new = publish.read(publish.PUBLISHED / "gpu-ops.json"), tmp_path / "new.json"
    result["rows"]["Matmul 4096³"]["ms"] = 7.6543
    new.write_text(json.dumps(result))
    publish.main([str(new)])
    assert "| Matmul 4096³ | 7.654 |" in (page := publish.PAGE.read_text(encoding="utf-8"))
    del result["rows"]["Matmul 8192³"]
    new.write_text(json.dumps(result))
    with pytest.raises(SystemExit):
        publish.main([str(new)])
    assert "lacks ms of Matmul 8192³" in capsys.readouterr().err and publish.with_tables(page) == page


def test_contenders_take_turns_and_the_warm_up_does_not_count():
    order = []

    def contender(name, *turns):
        remaining = iter(turns)
        return lambda seconds: order.append(name) or next(remaining)

    contenders = {"a": contender("a", [99], [2, 4], [3], [50]), "b": contender("b", [99], [1], [1], [25])}
    times = harness.race(contenders, harness.Pace(3, 0))
    assert "".join(order) == "abbaabba"
    assert harness.medians(times) == {"a": 3500, "b": 1000}
    assert harness.quartiles(times["a"], times["b"]) == [2.5, 3, 3]


def test_only_a_steady_difference_counts_against_the_baseline():
    found = {"slower": [1.04, 1.1, 1.2], "noisy": [0.9, 1.1, 1.3], "faster": [0.8, 0.9, 0.95]}
    lines = results.baseline_table([{"benchmark": "cpu", "against_baseline": found}]).splitlines()[2:]
    assert [line.split()[-2] for line in lines] == ["WORSE", "level", "better"]


@pytest.mark.parametrize("found", [[1, 2.1], [1, np.nan], [[1, 2]]])
def test_a_wrong_result_is_not_timed(found):
    with pytest.raises(harness.WrongResultError, match="peer"):
        harness.checked_error("peer", np.array(found), np.array([1, 2]), 1e-2)


def test_a_worker_runs_its_own_checkout_and_reports_its_failures(tmp_path):
    (tmp_path / "src/anychip").mkdir(parents=True)
    (tmp_path / "src/anychip/__init__.py").write_text("__version__ = 'other'")
    checkout = Checkout(tmp_path / "src", tmp_path / "scratch", tmp_path / "files")
    with closing(Worker(checkout.environment)) as worker:
        assert worker.run(eval, "__import__('anychip').__version__") == "other" != anychip.__version__
        with pytest.raises(WorkerError, match="ZeroDivisionError"):
            worker.run(eval, "1 / 0")
        with pytest.raises(WorkerError, match="died with status 3"):
            worker.run(eval, "__import__('os')._exit(3)")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cpus"], "no benchmark 'cpus'"),
        (["cpu:resnet-50,bert"], "no case 'bert'"),
        (["cpu", "--baseline", str(Path(__file__).parent)], "has no package anychip"),
        (["cpu", "--rounds", "0"], "at least 1"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err
