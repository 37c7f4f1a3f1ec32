"""One long-lived Hermes connection and short-lived processes create tasks in turn.

Run it with the Python that has hermes-agent 0.19, first plainly and then through onewriter:

    python hermes_vanishing_tasks.py "$(mktemp -d)"
    home=$(mktemp -d); onewriter run "$home" -- python hermes_vanishing_tasks.py "$home"

Hermes reads the file's header after each commit, which drops its process's locks. The next process
to close then deletes the WAL that the first is still writing to.
"""

import importlib
import os
import subprocess
import sys

ROUNDS = 5


def main(home: str, errand: str = "") -> int:
    os.environ["HERMES_HOME"] = home
    kanban = importlib.import_module("hermes_cli.kanban_db")
    connection = kanban.connect()
    if errand == "create":
        kanban.create_task(connection, title="from a short-lived process")
    elif errand == "count":
        print(len(kanban.list_tasks(connection)))
    else:
        again = [sys.executable, __file__, home]
        for _ in range(ROUNDS):
            kanban.create_task(connection, title="from the long-lived process")
            subprocess.run([*again, "create"], check=True)
        found = int(subprocess.check_output([*again, "count"]))
        print(f"{2 * ROUNDS} tasks were created, and {found} are there.")
        return int(found != 2 * ROUNDS)
    connection.close()
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
