"""`onewriter disable`"""

import os
from collections.abc import Iterator

import click

from onewriter._system.spelling import real_path
from onewriter_broker.cli.commands.stop import stop
from onewriter_broker.cli.output import echo
from onewriter_broker.printable import printable
from onewriter_broker.tools.adopt import interpreters, processes, records, report


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False))
@click.option("--python", metavar="PATH", help="Only for this interpreter's environment.")
@click.pass_context
def disable(context: click.Context, directory: str, python: str | None) -> None:
    """Undo `onewriter enable` for DIR, and stop its broker.

    Processes that are running go on writing through a broker until they are restarted.

    \b
    Example:
      onewriter disable ~/.hermes
    """
    root, failures = real_path(directory), []
    chosen = _chosen(root, python)
    if not (chosen or os.path.isdir(root)):
        raise click.ClickException(
            f"there is no directory {root}; if it was enabled, name the environment with --python"
        )
    for enabled in chosen:
        try:
            for line in _remove(enabled):
                echo(printable(line))
        except interpreters.Unusable as error:
            failures.append(str(error))
    if not chosen:
        echo(printable(f"{root} was not enabled" + (f" for {python}" if python else "")))
    for line in report.lines([each for each in report.environments(root) if not each["problem"]]):
        echo(printable(f"still {line}" if line.startswith("enabled") else line))
    if failures:
        raise click.ClickException("; ".join(failures))
    if os.path.isdir(root):
        try:
            context.invoke(stop, directory=root)
        except click.ClickException as error:  # such as a broker that serves more than DIR
            echo(printable(f"the broker was not stopped: {error.message}"))


def _chosen(root: str, python: str | None) -> list[records.Enabled]:
    found = records.find(root)
    if python is None:
        return found
    if named := [each for each in found if each.python == os.path.abspath(python)]:
        return named  # whether or not that Python still works
    try:
        enabled = records.of(root, interpreters.describe(python))
    except interpreters.Unusable as error:
        raise click.ClickException(str(error)) from None
    return [enabled] if any(map(os.path.exists, (enabled.file, enabled.pointer))) else []


def _remove(enabled: records.Enabled) -> Iterator[str]:
    yield from (f"removed {path}" for path in records.remove(enabled))
    yield f"disabled for {enabled.python}"
    if enabled.record and (running := list(processes.of(enabled))):
        yield f"restart these, or they go on starting a broker: {', '.join(running)}"
