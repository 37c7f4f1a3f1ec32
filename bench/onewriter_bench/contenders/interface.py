"""What the harness needs from a contender, and what the SQL workloads need from a session."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from onewriter_bench.meter import Pending

Session = TypeVar("Session", covariant=True)

Parameters = tuple[int | str | None, ...]
Statement = tuple[str, Parameters]
Rows = Sequence[Any]
# Raises once a server has died. Until then, a broker's gives its resident bytes.
Probe = Callable[[], int | None]


class Contender(ABC, Generic[Session]):
    """One way of writing to a store in a directory. It is pickled and sent to each client."""

    name: str
    # Counted as errors. Any other exception in a client fails the benchmark.
    errors: tuple[type[Exception], ...]

    @abstractmethod
    def inspect(self, directory: Path) -> AbstractContextManager[Session]:
        """A session that bypasses the product: to fill the store before `serve`, check it after."""

    def serve(self, directory: Path) -> AbstractContextManager[Probe]:
        """Run the server, if there is one."""
        return nullcontext(lambda: None)

    @abstractmethod
    def connect(self, directory: Path) -> AbstractContextManager[Session]:
        """A client's session. Called in the client's process, during `serve`."""


class Transaction(Protocol):
    def execute(self, sql: str, parameters: Parameters, /) -> object: ...

    def query(self, sql: str, parameters: Parameters, /) -> Rows: ...


class SqlSession(Protocol):
    """Each call that writes is atomic, and durable when it returns."""

    # None where writes can't be pipelined.
    submit: Callable[[str, Parameters], Pending] | None

    def execute(self, sql: str, parameters: Parameters = ()) -> None: ...

    def batch(self, statements: Sequence[Statement]) -> list[Rows]: ...

    def transaction(self) -> AbstractContextManager[Transaction]: ...

    def query(self, sql: str, parameters: Parameters = ()) -> Rows: ...
