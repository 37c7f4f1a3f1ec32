"""CPython's own tests of `sqlite3`, run on brokered files."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ABOUT_WARNINGS = re.compile(r"DeprecationWarning not triggered|cm\.filename")
KNOWN = {
    "BackupTests.test_modifying_progress": "it counts pages, and _onewriter has one",
    "BackupTests.test_progress": "it counts pages, and _onewriter has one",
    "BlobTests.test_blob_is_a_blob": "sqlite3.Blob can't be subclassed",
    "CursorTests.test_execute_too_many_params": "setlimit acts on the local connection",
    "OpenTests.test_database_keyword": "the connection is of a subclass",
    "OpenTests.test_factory_database_arg": "a factory function made a plain connection",
    "RecursiveUseOfCursors.test_recursive_cursor_close": "the broker's rows are all in hand",
    "RecursiveUseOfCursors.test_recursive_cursor_init": "the broker's rows are all in hand",
    "RecursiveUseOfCursors.test_recursive_cursor_iter": "the broker's rows are all in hand",
    "SerializeTests.test_deserialize_corrupt_database": "deserialize is refused",
    "SerializeTests.test_deserialize_wrong_args": "deserialize is refused",
    "SerializeTests.test_serialize_deserialize": "deserialize is refused",
    "SpecialCommandTests.test_pragma": "the deprecated count_changes is refused",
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
