"""Work that the first process does for all of them."""

from collections.abc import Callable
from typing import cast

from uptrain.errors import UserError
from uptrain.runtime.launch import Launch


def by_main[T](launch: Launch, work: Callable[[], T]) -> T:
    """Every process gets the result, or the same refusal, so that none is left waiting for the first."""
    result, refusal = None, None
    if launch.is_main:
        try:
            result = work()
        except UserError as error:
            refusal = error
    result, refusal = launch.from_main((result, refusal))
    if refusal:
        raise refusal
    return cast(T, result)
