"""No fault of normlab's own may end someone's training."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from normlab.core.errors import is_from_signal_handler


class Guard(AbstractContextManager[None]):
    """Hands an exception of its `with` block to `report`, in place of raising it.

    One from a script's signal handler is the script's own, as at a preemption, and goes through.
    """

    def __init__(self, report: Callable[[Exception], object] = lambda _: None) -> None:
        self._report = report

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, Exception) or is_from_signal_handler(error):
            return False
        self._report(error)
        return True
