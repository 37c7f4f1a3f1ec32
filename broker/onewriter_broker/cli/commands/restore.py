"""`onewriter restore`"""

import click

from onewriter_broker import settings
from onewriter_broker.cli.long_work import long_work
from onewriter_broker.printable import printable
from onewriter_broker.tools.copy.restore import restore_snapshot


@click.command()
@click.argument("snapshot", type=click.Path(readable=False))
@click.argument("db", type=click.Path(dir_okay=False, readable=False))
@click.option(
    "--timeout",
    type=settings.seconds,
    default="3600",
    metavar="SECONDS",
    show_default=True,
    help="How long the restore may take, including the wait for other writers.",
)
def restore(snapshot: str, db: str, timeout: float) -> None:
    """Replace the data in DB with the data in SNAPSHOT.

    SNAPSHOT is checked for damage first. DB may be in use, damaged or missing. Its old data is kept
    as DB.before-restore-TIME. Programs that have DB open see the restored data at once.

    \b
    Example:
      onewriter restore backups/board.db board.db
    """
    with long_work() as display:
        kept, warnings = restore_snapshot(snapshot, db, timeout, display.show_bytes)
        for warning in warnings:
            display.say(f"{snapshot}: {warning}")
    click.echo(printable(f"restored {db}" + (f"; what it held is kept as {kept}" if kept else "")))
