"""The `onewriter` command."""

import sys


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        from onewriter_broker.tools.adopt.running import run_if_simple

        run_if_simple(sys.argv[2:])  # before click, which takes longer to import than all of that
    from onewriter_broker.cli import group

    group.main()
