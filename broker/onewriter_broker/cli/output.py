"""Standard output, for a terminal whose encoding may lack some of the users' characters."""

import sys

import click


def echo(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))
