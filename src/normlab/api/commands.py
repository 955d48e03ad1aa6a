"""Check an unchanged training command."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from normlab.api.requests import PathLike, check_positive, flags
from normlab.core.errors import InputError
from normlab.core.paths import user_path
from normlab.core.secrets import without_secrets
from normlab.core.store.folder import Store
from normlab.core.store.outputs import check_outputs
from normlab.studies.runner.progress import Observer
from normlab.studies.script.plan import ScriptCheck
from normlab.studies.script.report import OUTPUTS, ScriptResult, save_script_check
from normlab.studies.script.sandbox import Sandbox
from normlab.studies.script.verdict import ScriptRecord


def check_command(
    command: str | Sequence[PathLike],
    *,
    quick: bool = False,
    search: bool = True,
    minutes: float = 15,
    steps: int | None = None,
    unguarded: bool = False,
    out: PathLike | None = None,
    progress: bool = True,
) -> ScriptResult:
    """Find the rate and the warmup for a training command, by starting it several times.

    Each probe has another rate and is ended early. What it writes goes to a scratch folder.

    A probe can read back what Python wrote, and the kernel refuses any other write, except to the
    download caches of Hugging Face and torch. wandb is disabled, an HTTP request other than a read
    raises, and all its processes are killed at its end. It starts nothing without Linux 6.2 and
    Landlock, or if the command names a program such as `sbatch`, `ssh` or `docker`. Another network
    client, such as gRPC, is not stopped, nor is another program's change of a file's mode. A probe
    cannot import a module that it has just written.

    Probes see one seed's training loss, and no overfitting or late failure. A script that resumes
    is probed from there. An interrupted check goes on from its probes, unless the command, its code
    or its environment has changed.

    Args:
        command: Its words, or one line that is split as a shell would.
        quick: Find whether it starts and the highest safe rate, and no best one.
        search: False finds only whether it starts as written.
        minutes: The budget. If it ends too soon, the verdict is inconclusive.
        steps: The updates in a whole run; by default, as the script's variables show them.
        unguarded: Start it even where a probe cannot be kept from writing or sending anything.
        out: The output folder; by default `normlab-runs/check-<script>`.
        progress: Report progress on standard error.
    """
    note = Observer(progress).note
    words = shlex.split(command) if isinstance(command, str) else [*map(str, command)]
    if not words:
        raise InputError("Name the command that trains, as in: normlab check -- python train.py")
    check_positive(minutes=minutes)
    if steps is not None and not (isinstance(steps, int) and steps > 0):
        raise InputError(f"--steps cannot be {steps!r}. Give the updates in a whole run.")
    options = flags(quick=bool(quick), no_search=not search, unguarded=bool(unguarded))
    options += [f"--minutes={minutes:g}"] * (minutes != 15) + [f"--steps={steps}"] * bool(steps)
    shown = without_secrets(["normlab", "check", *options, "--", *words])
    sandbox = Sandbox(words, unguarded)
    store = Store(user_path(out) if out else Path("normlab-runs", f"check-{_name(shown)}"))
    store.check_usable(store.probes_path)
    check_outputs(store, OUTPUTS)
    record = ScriptRecord(
        command=shown, quick=quick, search=search, minutes=minutes, run_steps=steps
    )
    with store.locked("training", lambda: note("Waiting for another check in this folder.")):
        ScriptCheck(words, record, sandbox, store, note).run()
        return save_script_check(store, record, note)


def _name(shown: list[str]) -> str:
    """The name of the command's script or module, or else of its program."""
    words = shown[shown.index("--") + 1 :]
    pairs = zip(["", *words], words, strict=False)
    named = (word for before, word in pairs if word.endswith((".py", ".sh")) or before == "-m")
    return Path(next(named, words[0])).name.removesuffix(".py").removesuffix(".sh")
