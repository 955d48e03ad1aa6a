"""The entry point: parses the command line, and turns errors into messages and exit codes.

- 0: the work was done. A collapsed or diverged run is a result.
- 1: a run crashed, the disk refused a write, `inspect` found a mismatch, or `--stop` ended a run.
- 2: bad input. The message has the cause and the remedy.
- 130 and 143: Ctrl-C and SIGTERM. Otherwise `watch` exits with its script's code.
"""

import io
import itertools
import os
import signal
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from normlab.cli import commands
from normlab.core.errors import InputError, NormlabError
from normlab.version import __version__

app = App(
    name="normlab",
    help="Measure what norm placement and learning-rate warmup do to a transformer.",
    version=__version__,
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)
for order, command in enumerate(commands.ALL):
    app.command(command, name=command.__name__.rstrip("_"), sort_key=order)
# `check` is another command when a training command follows its --.
_script_check = App(
    name="normlab check",
    default_command=commands.check_command,
    usage="Usage: normlab check [OPTIONS] -- COMMAND",
    version_flags=(),
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)


def execute(arguments: Sequence[str]) -> int:
    """Carry out one command line, and return its exit code."""
    parser, words = app, _with_script_set_off(arguments)
    own = [word.partition("=")[0] for word in itertools.takewhile("--".__ne__, words)]
    hint = ""
    if own[:1] == ["check"] and "--lr" not in own and "--" in words:
        parser, words = _script_check, words[1:]
    elif own[:1] == ["check"] and ("--lr" not in own or "--" in words):
        hint = " A script needs no --lr: normlab check -- python train.py."
    try:
        return parser(words, print_error=False, exit_on_error=False, verbose=False) or 0
    except CycloptsError as error:
        return _fail(f"{error}{hint} See `normlab --help`.", 2)
    except NormlabError as error:
        return _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print("\nStopped. The same command goes on from what is stored.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # such as `normlab list | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _with_script_set_off(arguments: Sequence[str]) -> list[str]:
    """The words with -- before the script of `watch`, so that even --help is the script's."""
    words = list(arguments)
    for index in range(1, len(words)) if words[:1] == ["watch"] else ():
        if words[index] == "--":
            break
        is_value = words[index - 1] in ("--out", "--log", "--rescue-memory")
        if words[index] == "-m" or not (words[index].startswith("-") or is_value):
            return [*words[:index], "--", *words[index:]]
    return words


def main() -> None:
    if sys.argv[2:3] == ["watch"] and sys.argv[1].startswith(("--local_rank=", "--local-rank=")):
        sys.argv.append(sys.argv.pop(1))  # DeepSpeed's launcher means it for the script
    if sys.argv[1:2] == ["watch"]:  # the streams are the script's
        sys.exit(execute(sys.argv[1:]))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it tidies up
    is_json = "--json" in itertools.takewhile("--".__ne__, sys.argv)
    if is_json:  # keep out what a user's model, its C code or its children print
        sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
        os.dup2(2, 1)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    code = execute(sys.argv[1:])
    if is_json:  # and what they print at exit
        sys.stdout.close()
        sys.stdout = sys.stderr
    sys.exit(code)


def _fail(message: str, code: int) -> int:
    from normlab.reporting.terminal import new_console, say

    say(new_console(stderr=True), f"normlab: {message}", "red")
    return code
