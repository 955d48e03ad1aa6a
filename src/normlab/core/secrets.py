"""A script's command line without the values that may be secret."""

import re
from collections.abc import Sequence

HIDDEN = "HIDDEN"
_SECRET_NAME = re.compile(r"(?i)token(?!s|iz)|key|secret|pass|pwd|pin\b|auth|cred|otp|session")
_NAME = r"[A-Za-z]+\d{0,2}(?:[-_.][A-Za-z]+\d{0,2})*"
_FLAG = re.compile(rf"-[A-Za-z]|--|--(?={_NAME}$)[a-z\d_.-]{{1,60}}")
_ASSIGNMENT = re.compile(
    rf"((?:--|[+~]*)(?:(?=[a-z\d_.-]+=)|(?=[A-Z\d_]+=)){_NAME})=([^=].*)", re.S
)
_HARMLESS = re.compile(r"(?i)[-+]?(\d{1,9}(\.\d{0,9})?|\.\d{1,9})(e[-+]?\d{1,3})?|true|false|none")
_SCRIPT = re.compile(r"(?!.*://)[\w./\\:~-]+\.(py|sh)")
_MODULE = re.compile(r"[a-z_]\w*(\.[a-z_]\w*)*")


def without_secrets(command: Sequence[str]) -> list[str]:
    """Keeps the names of options, the program and its script, and values such as numbers.

    `command` is `normlab watch` or `check`, with its own options, and then the script's command.
    """
    start = 2
    while start < len(command) and command[start].startswith("--"):
        start += 2 if command[start] in ("--out", "--log", "--rescue-memory") else 1
    kept, has_script = list(command[: start + 1]), False
    for before, word in zip(command[start:], command[start + 1 :], strict=False):
        has_script |= before.endswith((".py", ".sh")) or before == "-c"
        if before.startswith("-") and "=" not in before and _SECRET_NAME.search(before):
            word = word if _FLAG.fullmatch(word) and word.startswith("--") else HIDDEN
        elif assignment := _ASSIGNMENT.fullmatch(word):
            name, value = assignment.groups()
            is_harmless = _HARMLESS.fullmatch(value) and not _SECRET_NAME.search(name)
            word = f"{name}={value if is_harmless else HIDDEN}"
        elif not has_script and before == "-m" and _MODULE.fullmatch(word):
            has_script = True
        elif not (_FLAG.fullmatch(word) or _HARMLESS.fullmatch(word)):
            word = word if not has_script and _SCRIPT.fullmatch(word) else HIDDEN
        kept.append(word)
    return kept
