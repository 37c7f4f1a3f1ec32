"""What `onewriter run` puts on PYTHONPATH: makes `sqlite3.connect` brokered under its directories.

Every Python that the command starts runs this, from 3.6 on and whatever its packages. So it keeps
to old syntax, and loads onewriter only when a database is first opened.
"""

import importlib.machinery
import importlib.util
import os
import sys

_FOLDER = os.path.join("onewriter_broker", "startup")
_LENT = ("onewriter", "msgpack", "zmq")


def _listed(variable: str) -> "list[str]":
    return [each for each in os.environ.get(variable, "").split(os.pathsep) if each]


class _Lender:
    """Comes last among the finders, so that the program's own packages win."""

    paths = _listed("ONEWRITER_PACKAGES")

    @classmethod
    def find_spec(cls, name: str, *_: object) -> "importlib.machinery.ModuleSpec | None":
        return importlib.machinery.PathFinder.find_spec(name, cls.paths) if name in _LENT else None


def _patch() -> None:
    import sqlite3.dbapi2

    standard, directories = sqlite3.connect, _listed("ONEWRITER_DIRECTORIES")

    def connect(database: str, *arguments: object, **keywords: object) -> object:
        brokered = _is_under(database, directories)
        try:
            if sys.version_info < (3, 10):  # noqa: UP036
                raise ImportError("onewriter needs Python 3.10 or later")
            from onewriter.sqlite3 import _opening

            if brokered and sys.executable != os.environ.get("ONEWRITER_PYTHON"):
                import zmq  # noqa: F401
        except ImportError as error:
            if not brokered:
                return standard(database, *arguments, **keywords)  # type: ignore[call-overload]
            raise sqlite3.OperationalError(
                f"{database} is written through onewriter, which this Python can't load ({error});"
                f" install what it needs with: {sys.executable} -m pip install pyzmq msgpack"
            ) from None
        _opening.cover(directories)
        return _opening.connect_installed(database, *arguments, **keywords)

    sqlite3.connect = sqlite3.dbapi2.connect = connect  # type: ignore[assignment]


def _is_under(database: str, directories: "list[str]") -> bool:
    from urllib.parse import unquote, urlsplit

    name = os.fsdecode(database)
    name = unquote(urlsplit(name).path) if name.startswith("file:") else name
    name = name[1:] if os.name == "nt" and name[:1] + name[2:3] == "/:" else name
    if name in ("", ":memory:") or "\0" in name:
        return False
    return any(os.path.realpath(name).startswith(os.path.join(each, "")) for each in directories)


def _run_the_programs_own() -> None:
    others = [path for path in sys.path if not path.endswith(_FOLDER)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.append(_Lender)
try:
    _patch()
except ImportError:
    pass  # this Python has no sqlite3
finally:
    _run_the_programs_own()
