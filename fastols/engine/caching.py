"""A cached property that takes no lock.

Before Python 3.12, `functools.cached_property` has one lock for all instances. A child that is
forked while another thread holds it would wait forever.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class cached(Generic[Value]):
    """A property that is computed on first use. Racing threads may each compute it."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._name, self._compute, self.__doc__ = compute.__name__, compute, compute.__doc__

    def __get__(self, instance: Any, _: object = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value: Value = vars(instance).setdefault(self._name, self._compute(instance))
        return value
