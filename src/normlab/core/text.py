"""Numbers and lists as text."""

import re
from collections.abc import Sequence

# Control codes steer terminals and are illegal in SVG; direction overrides disguise text.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def number(value: float | None) -> str:
    """Three significant digits, without an exponent at the sizes that people read."""
    if value is None:
        return "n/a"
    if abs(value) >= 1e6 or 0 < abs(value) < 1e-3:
        return f"{value:.2e}"
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def terse(value: float) -> str:
    """A number in as few digits as a label needs, such as 380, 0.25 or 3e-9."""
    if 0 < value < 0.01:
        return f"{value:.0e}".replace("e-0", "e-")
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"


def rounded(value: float, digits: int) -> float:
    """The value with only so many significant digits, so that it prints short."""
    return float(f"{value:.{digits}g}")


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def listing(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def first_few(items: Sequence[str], most: int, separator: str = "; ") -> str:
    """A short list, such as "a; b; and 3 more"."""
    more = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return separator.join([*items[:most], *more])


def sentence(text: str) -> str:
    """The text with a capital first letter, unless it begins with a file's name."""
    return text if ".py:" in text.partition(" ")[0] else text[:1].upper() + text[1:]


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def bytes_text(amount: float) -> str:
    if amount >= 1e9:
        return f"{amount / 1e9:,.1f} GB"
    return f"{amount / 1e6:.0f} MB" if amount >= 1e7 else f"{amount / 1e6:.2g} MB"


def percent(share: float) -> str:
    """A share as text, such as 41%, 0.32% or, where zeros would take over, 3e-15."""
    if share < 1e-4:
        return terse(share)
    return f"{100 * share:.0f}%" if share >= 0.0995 else f"{100 * share:#.2g}%"


def quoted(text: str) -> str:
    """The text in quotation marks, with its line breaks and tabs made visible."""
    return "“" + text.replace("\n", "\\n").replace("\t", "\\t") + "”"


def rate_text(rate: float, digits: int = 2) -> str:
    """A learning rate as text, such as 1e-3, 2.5e-4 or 0.1."""
    if not 0 < rate < 0.1:
        return f"{rate:.{digits}g}"
    mantissa, exponent = f"{rate:.{digits - 1}e}".split("e")
    return f"{mantissa.removesuffix('.0')}e{int(exponent)}"


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)
