"""`onewriter mirror`"""

from collections import Counter

import click

from onewriter_broker.cli.long_work import long_work
from onewriter_broker.printable import printable
from onewriter_broker.tools.copy.mirror import Mirror


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(readable=False))
@click.argument("dest", type=click.Path(readable=False))
@click.option(
    "--exclude",
    metavar="PATTERN",
    multiple=True,
    help="Leave out what matches, such as '*.log', cache/ or 'logs/*.gz'. May be repeated.",
)
@click.option("--dry-run", is_flag=True, help="List what would be copied, and change nothing.")
def mirror(directory: str, dest: str, exclude: tuple[str, ...], dry_run: bool) -> None:
    """Copy a directory that is in use, or update its copy.

    Databases are copied as snapshots, and JSONL files up to their last whole line. If a file
    can't be copied, it names that file, copies the rest, and exits with status 1.

    \b
    Example:
      onewriter mirror ~/.agent workspace/home --exclude '*.log' --exclude cache/
    """
    counts: Counter[str] = Counter()
    with long_work(bars=not dry_run) as display:
        job = Mirror(directory, dest, exclude=exclude, dry_run=dry_run, progress=display.show_bytes)
        total = job.count_files() if display.draws else 0
        for event in job.run():
            counts[event.kind] += 1
            if event.detail:
                display.say(f"{event.path}: {event.detail}")
            elif dry_run and event.kind == "copied":
                click.echo(printable(event.path))
            display.show_files(sum(counts.values()) - counts["note"], total)
    summary = f"{counts['copied']} {'to copy' if dry_run else 'copied'}"
    summary += f", {counts['unchanged']} unchanged"
    if counts["failed"]:
        raise click.ClickException(f"{summary}, {counts['failed']} failed")
    click.echo(summary, err=dry_run)
