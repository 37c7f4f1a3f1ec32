"""A task board that several processes share through onewriter. Run it with `make demo`.

Workers race for the tasks in one SQLite file, and every task goes to exactly one of them. Then a
short benchmark compares onewriter with direct SQLite; any arguments are passed on to it.

With a file's path or a PostgreSQL DSN as its one argument, it runs the same race there instead.
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import onewriter

TASKS = 400
WAVE = 100
WORKERS = 6
ONEWRITER = [sys.executable, "-m", "onewriter_broker"]  # the `onewriter` command

SCHEMA = """
CREATE TABLE tasks(id INTEGER PRIMARY KEY, title TEXT NOT NULL, owner TEXT, result TEXT);
CREATE TABLE claims(task INTEGER NOT NULL REFERENCES tasks, worker TEXT NOT NULL);
"""


def post_tasks(db: onewriter.Connection) -> None:
    """The dispatcher: tasks come in waves, and workers sleep in between."""
    for start in range(0, TASKS, WAVE):
        titles = [(f"job {n}",) for n in range(start, start + WAVE)]
        db.executemany("INSERT INTO tasks(title) VALUES (?)", titles)
        time.sleep(0.3)


def claim(db: onewriter.Connection, worker: str) -> tuple[int, str] | None:
    # Read, decide, write: nobody else writes until this block ends. No retry loop is needed.
    with db.transaction() as tx:
        for task, title in tx.query("SELECT id, title FROM tasks WHERE owner IS NULL LIMIT 1"):
            tx.execute("UPDATE tasks SET owner = ? WHERE id = ?", (worker, task))
            tx.execute("INSERT INTO claims(task, worker) VALUES (?, ?)", (task, worker))
            return task, title
    return None


def work(board: str, worker: str) -> list[int]:
    """Claim and finish tasks until all are taken, and return their ids."""
    claimed: list[int] = []
    with onewriter.connect(board) as db, db.watch("tasks") as changes:
        while db.query("SELECT count(*) FROM claims")[0][0] < TASKS:
            if (found := claim(db, worker)) is None:
                changes.wait()  # no polling: it returns when the tasks have changed
                continue
            task, title = found
            claimed.append(task)
            time.sleep(0.01)  # the work itself, done outside the transaction
            # A single write needs no transaction. When it returns, it is on the disk.
            db.execute("UPDATE tasks SET result = ? WHERE id = ?", (title.upper(), task))
    return claimed


def check(board: str, claimed: dict[str, list[int]]) -> None:
    """What the workers were told must be what the file says, with every task in it once."""
    told = sorted((task, worker) for worker, tasks in claimed.items() for task in tasks)
    with onewriter.connect(board) as db:  # reads go straight to the file, and need no broker
        logged = db.query("SELECT task, worker FROM claims ORDER BY task")
        finished = db.query("SELECT id, owner FROM tasks WHERE result = upper(title) ORDER BY id")
    times = Counter(task for task, _ in told)
    if wrong := [task for task in range(1, TASKS + 1) if times[task] != 1]:
        sys.exit(f"Task {wrong[0]} was claimed {times[wrong[0]]} times.")
    if not told == [tuple(row) for row in logged] == [tuple(row) for row in finished]:
        sys.exit("The board differs from what the workers were told.")
    print(f"Checked: each of the {len(finished)} tasks was claimed exactly once, and finished.")


@contextmanager
def broker(directory: Path) -> Iterator[None]:
    """`onewriter serve DIR`. Optional: without it, the first write starts a broker by itself."""
    command = [*ONEWRITER, "serve", str(directory)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            for line in process.stderr or ():
                if "ready: " in line:
                    break
                log += line
            else:
                sys.exit(f"The broker did not start:\n{log}")
            print(f"A broker (pid {process.pid}) owns {directory}.")
            yield
        finally:
            process.terminate()  # it finishes what it accepted, checkpoints and exits
            process.communicate()


def race(board: str) -> None:
    with onewriter.connect(board) as db:
        db.script(SCHEMA)
        print(f"{WORKERS} worker processes race for {TASKS} tasks.", flush=True)
        with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
            names = [f"worker-{n + 1}" for n in range(WORKERS)]
            running = {name: pool.submit(work, board, name) for name in names}
            post_tasks(db)
            claimed = {name: future.result() for name, future in running.items()}
    for name, tasks in claimed.items():
        print(f"  {name} claimed {len(tasks)}")
    check(board, claimed)


def main() -> None:
    if len(sys.argv) == 2 and not sys.argv[1].startswith("-"):
        race(sys.argv[1])
        return
    with tempfile.TemporaryDirectory(prefix="task-board-") as directory, broker(Path(directory)):
        race(str(Path(directory, "board.db")))

    print(
        "\nMany processes inserting rows, first directly and then through a broker:\n", flush=True
    )
    comparison = [*ONEWRITER, "bench", "--workload", "insert", "--seconds", "2", *sys.argv[1:]]
    if status := subprocess.call(comparison):
        sys.exit(status)
    print("\n`make bench` runs every workload, including those where direct SQLite is faster.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
