"""Packs a call's arguments, on another thread unless they are few."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

_FEW = 256

_T = TypeVar("_T")


async def packed(pack: Callable[..., _T], *arguments: Any) -> _T:
    items = arguments[-1]
    few = isinstance(items, list | tuple | str) and len(items) <= _FEW
    return pack(*arguments) if few else await asyncio.to_thread(pack, *arguments)
