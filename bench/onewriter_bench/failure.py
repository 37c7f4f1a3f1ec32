"""The benchmark's own error."""


class BenchError(Exception):
    """The benchmark can't give figures that deserve trust. The text is one line for the user."""
