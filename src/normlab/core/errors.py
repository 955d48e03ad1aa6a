"""The errors that normlab raises on purpose, and help with wording them."""

import difflib
import itertools
import os
import traceback
from collections.abc import Iterable
from pathlib import Path

from normlab.core.paths import is_library


class NormlabError(Exception):
    """A failure whose message names the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        """A notebook shows this in place of normlab's own frames."""
        return [f"{type(self).__name__}: {self}"]


class InputError(NormlabError, ValueError):
    """A setting, file or argument cannot be used."""


class ModelChangedError(InputError):
    """A run's model is no longer the one that was validated and named."""

    def __init__(self, evidence: str) -> None:
        super().__init__(
            f"{evidence} since the study began, so its runs would mix two models. Run the command "
            "again: each version's runs get their own names."
        )


class ModelFaultError(InputError):
    """A model is refused for a fault in its wiring, which `inspect` may be able to locate."""


class StorageError(NormlabError):
    """The disk refused a write. What was stored before it is intact."""


class DamagedFileError(NormlabError):
    """A stored file no longer matches its checksum."""


class OutOfTimeError(Exception):
    """A study's time budget has ended."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Point to the nearest choice, or list them all when none is near."""
    names = list(choices)
    lowered = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(word.lower(), lowered, n=1, cutoff=0.7)
    return (
        f"Did you mean {lowered[nearest[0]]}?" if nearest else f"Choose from: {', '.join(names)}."
    )


def describe_exception(error: BaseException) -> str:
    """One line for an exception, with the last line of the user's own code that it passed."""
    summary = f"{type(error).__name__}: {error}".rstrip(":. ")  # callers end the sentence
    if "attempted relative import with no known parent" in summary:
        summary += ". Name a file in a package as a module, such as package.model:build"
    return f"{place}: {summary}" if (place := place_of(error)) else summary


def place_of(error: BaseException) -> str:
    """The last line of the user's own code that an exception passed, if any."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not is_library(frame.filename)]
    place = f"{own[-1].filename}, line {own[-1].lineno}" if own else ""
    return place.removeprefix(f"{Path.cwd()}{os.sep}")


def is_from_signal_handler(error: BaseException) -> bool:
    """True if a script's signal handler raised it. A handler is given the frame it interrupts."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, frame in itertools.pairwise(frames):
        values = list(frame.f_locals.values())
        packed = (each for value in values if type(value) is tuple for each in value)
        if any(value is caller for value in (*values, *packed)) and not is_library(
            frame.f_code.co_filename
        ):
            return True
    return False


GATED = "is gated. Ask for access on its Hugging Face page, and log in with `hf auth login`."


def is_gated(error: Exception) -> bool:
    """True if the hub refused a gated model, also where a library has wrapped its error."""
    return "Gated" in type(error).__name__ or "gated repo" in str(error).lower()
