"""CPython's own tests of `sqlite3`, run on brokered files."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ABOUT_WARNINGS = re.compile(r"DeprecationWarning not triggered|cm\.filename")
KNOWN = {
    "BackupTests.test_modifying_progress": "it counts pages, and _onewriter has one",
    "BackupTests.test_progress": "it counts pages, and _onewriter has one",
    "RecursiveUseOfCursors.test_recursive_cursor_init": "the broker's rows are all in hand",
}


def test_all_pass_but_for_the_known_differences(home):
    if not (importlib.util.find_spec("test") and importlib.util.find_spec("test.test_sqlite3")):
        pytest.skip("this Python has no test.test_sqlite3")
    runner = Path(__file__).with_name("cpython_runner.py")
    result = json.loads(subprocess.check_output([sys.executable, runner, home]).splitlines()[-1])
    # Later Pythons also test their deprecation warnings, and the line that each one blames.
    problems = {k: v for k, v in result["problems"].items() if not ABOUT_WARNINGS.search(v)}
    assert {name: trace for name, trace in problems.items() if name not in KNOWN} == {}
    assert len(problems) < 0.05 * result["ran"]
