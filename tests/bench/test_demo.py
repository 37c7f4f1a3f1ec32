"""examples/task_board.py, which `make demo` runs."""

import runpy
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[2] / "examples" / "task_board.py"


def test_the_demo_runs_and_ends_with_a_comparison():
    command = [sys.executable, DEMO, "--seconds", "0.02", "--clients", "2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    board, comparison = done.stdout.split("each of the 400 tasks was claimed exactly once")
    assert board.count(" claimed ") == 6
    assert "writes/s" in comparison


def test_the_same_race_runs_on_postgresql(dsn):
    done = subprocess.run([sys.executable, DEMO, dsn], capture_output=True, text=True)
    assert "each of the 400 tasks was claimed exactly once" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("second_worker", "complaint"),
    [([7], "Task 7 was claimed 2 times"), ([], "differs from what the workers were told")],
)
def test_the_demo_s_check_can_fail(tmp_path, second_worker, complaint):
    demo, board = runpy.run_path(str(DEMO)), tmp_path / "board.db"
    with closing(sqlite3.connect(board)) as connection:
        connection.executescript(demo["SCHEMA"])
    with pytest.raises(SystemExit, match=complaint):
        demo["check"](board, {"a": list(range(1, demo["TASKS"] + 1)), "b": second_worker})
