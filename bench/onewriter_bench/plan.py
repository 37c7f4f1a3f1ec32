"""What the user asked for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    workloads: tuple[str, ...]
    clients: int
    seconds: float
    repeats: int
    sync_delay_ms: float
    postgres: bool = False
    size_mb: int = 20
    bare_loop: bool = False
