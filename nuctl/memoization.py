"""Reuse of intermediate results between the nearly identical designs of a scan."""

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, cast

_caches: ContextVar[dict[Callable, dict[bytes, Any]] | None] = ContextVar("caches", default=None)


@contextmanager
def enable_memoization() -> Iterator[None]:
    """Make `memoize` cache inside the block. Input files must not change while it lasts."""
    with _caches.set(defaultdict(dict)):
        yield


def memoize[Function: Callable](max_entries: int) -> Callable[[Function], Function]:
    """Return a decorator that keeps the latest results by the values of the positional arguments.

    It has no effect outside `enable_memoization`. Callers share a result, so they must not modify it.
    """

    def decorate(function: Function) -> Function:
        @wraps(function)
        def call_with_cache(*arguments: Any) -> Any:
            if (caches := _caches.get()) is None:
                return function(*arguments)
            cache, key = caches[function], hashlib.sha256(pickle.dumps(arguments)).digest()
            cache[key] = result = cache.pop(key) if key in cache else function(*arguments)
            if len(cache) > max_entries:
                del cache[next(iter(cache))]
            return result

        return cast(Function, call_with_cache)

    return decorate
