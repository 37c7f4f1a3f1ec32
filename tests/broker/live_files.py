"""Databases for the copying tests, made and read by the standard library in other processes."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

COMMAND = [sys.executable, "-c", "from onewriter_broker.cli import main; main()"]
PRELUDE = """
import json, os, sqlite3, sys, time
db = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=60)
db.execute("PRAGMA synchronous=OFF")
"""
WAL = "PRAGMA journal_mode=WAL;"
# Each transfer changes three pages, so a copy that mixes two states has a wrong sum or count.
BANK = """
    CREATE TABLE accounts(id INTEGER PRIMARY KEY, balance, padding);
    CREATE INDEX by_balance ON accounts(balance);
    WITH RECURSIVE n(i) AS (VALUES (0) UNION ALL SELECT i + 1 FROM n WHERE i < 99)
    INSERT INTO accounts SELECT i, 0, zeroblob(1000) FROM n;
    CREATE TABLE transfers(count); INSERT INTO transfers VALUES (0);
"""
TRANSFERS = """
import itertools, threading
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0))).start()
for n in itertools.count():
    db.execute("BEGIN IMMEDIATE")
    db.execute("UPDATE accounts SET balance = balance + 1 WHERE id = ?", (n % 100,))
    db.execute("UPDATE transfers SET count = count + 1")
    db.execute("COMMIT")
    if n == 0:
        print("ready", flush=True)
    time.sleep(0.0005)
"""
AUDIT = "SELECT count, (SELECT sum(balance) FROM accounts) FROM transfers"


def _python(code, *arguments):
    return [sys.executable, "-I", "-S", "-c", code, *map(str, arguments)]


def sql(path, script, query="SELECT 1", *, crash=False):
    """Run `script` and return the rows of `query`. A crash leaves the sidecars as they are."""
    code = PRELUDE + "db.executescript(sys.argv[2])\n"
    code += "print(json.dumps(db.execute(sys.argv[3]).fetchall()), flush=True)\n"
    code += "os._exit(0)" if crash else "db.close()"
    return json.loads(subprocess.check_output(_python(code, path, script, query)))


def rows(path, query):
    return sql(path, "", query)


@contextmanager
def running(code, *arguments):
    """A process that has printed "ready", for as long as the block lasts."""
    pipe = subprocess.PIPE
    with subprocess.Popen(_python(code, *arguments), stdin=pipe, stdout=pipe, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
            assert process.poll() is None
        finally:
            process.kill()


@contextmanager
def holding(path, script="", *, lose_locks=False):
    """Keep a connection open in another process. Yields a function that runs a script on it."""
    code = PRELUDE + "db.executescript(sys.argv[2] + '; SELECT * FROM sqlite_master')\n"
    code += "open(sys.argv[1]).close()\n" if lose_locks else ""
    code += "print('ready', flush=True)\n"
    code += "for line in sys.stdin: db.execute(line).fetchall(); print('done', flush=True)"
    with running(code, path, script) as process:

        def execute(statement):
            print(statement, file=process.stdin, flush=True)
            assert process.stdout.readline() == "done\n"

        yield execute


def transferring(path):
    return running(PRELUDE + TRANSFERS, path)


def break_a_page(path):
    with open(path, "r+b") as file:
        file.seek(6 * 4096)
        file.write(b"\xff" * 4096)


def listing(directory):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*"))


def command(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )
