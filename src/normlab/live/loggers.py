"""Put readings and findings where the script already logs. Nothing is opened or closed here."""

import gc
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from normlab.core.errors import InputError, suggest

_WRITER_MODULES = ("torch.utils.tensorboard.writer", "tensorboardX.writer")


def checked_loggers(log: str | Sequence[str]) -> list[str]:
    names = (log if isinstance(log, str) else ",".join(log)).lower().replace(",", " ").split()
    if unknown := [name for name in names if name not in LOGGERS]:
        raise InputError(f"--log cannot write to {unknown[0]!r}. {suggest(unknown[0], LOGGERS)}")
    return list(dict.fromkeys(names))


class Wandb:
    """Logs on a step axis of its own, so that the script's step is never moved."""

    missing = "no run of wandb's was open. Call wandb.init() in the script"

    def __init__(self) -> None:
        self._run: Any = None

    def log(self, step: int, values: Mapping[str, float], texts: Mapping[str, str]) -> bool:
        """Log, and return whether there was anywhere to log to."""
        run = getattr(sys.modules.get("wandb"), "run", None)
        if run is None:
            return False
        if run is not self._run:
            self._run = run
            run.define_metric("normlab/*", step_metric="normlab/step")
        run.log({**values, "normlab/step": step}, commit=False)
        run.summary.update(dict(texts))
        return True


class TensorBoard:
    missing = "no SummaryWriter was open. Make one in the script"

    def __init__(self) -> None:
        self._writer: Any = None
        self._texts: dict[str, str] = {}

    def log(self, step: int, values: Mapping[str, float], texts: Mapping[str, str]) -> bool:
        if not _is_open(self._writer):  # writing to a closed one would start another file
            self._writer, self._texts = _open_writer(), {}
        if self._writer is None:
            return False
        for tag, value in values.items():
            self._writer.add_scalar(tag, value, step)
        for tag, text in texts.items() - self._texts.items():
            self._writer.add_text(tag, text, step)
        self._texts = dict(texts)
        return True


def _is_open(writer: Any) -> bool:
    return getattr(writer, "all_writers", None) is not None


def _open_writer() -> Any:
    kinds = [sys.modules[name].SummaryWriter for name in _WRITER_MODULES if name in sys.modules]
    kinds += [subclass for kind in kinds for subclass in kind.__subclasses__()]
    holders = gc.get_referrers(*kinds) if kinds else []  # an instance refers to its class
    return next((each for each in holders if type(each) in kinds and _is_open(each)), None)


LOGGERS: dict[str, type[Wandb | TensorBoard]] = {"wandb": Wandb, "tensorboard": TensorBoard}
