"""Read where the norms sit in any model."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from normlab.errors import InputError, suggest
from normlab.inspection.records import Family
from normlab.inspection.report import InspectResult, inspect_figures, inspect_result
from normlab.inspection.structure import differences
from normlab.paths import user_path
from normlab.reporting.files import PAGE, write_report
from normlab.reporting.page import render_page
from normlab.spec import ARGS
from normlab.store.folder import Store
from normlab.store.outputs import check_outputs
from normlab.study.settings import checked_value, flatten
from normlab.study.writing import toml_value


def inspect(
    model: Any,
    inputs: Any = None,
    *,
    set: Mapping[str, Any] | None = None,
    pretrained: bool = False,
    trust_remote_code: bool = False,
    expect: str | None = None,
    against: Any = None,
    out: str | os.PathLike[str] | None = None,
) -> InspectResult:
    """Trace one forward pass, and read the placement, the formulas and any wiring faults from it.

    The model is left as it was.

    Args:
        model: A `torch.nn.Module`, or any target that `check` takes.
        inputs: A tensor, a tuple of arguments or a dict of keyword arguments. Made up if left out.
        set: A factory's arguments or a config's fields, such as `{"model.args.depth": 4}`.
        pretrained: Load a Hugging Face model's weights, rather than build it from its config.
        trust_remote_code: Let a Hugging Face model run its own code.
        expect: A placement. Any other is listed in the result's `mismatches`.
        against: Another model, or a (model, inputs) pair. Differences in structure are listed in
            the result's `mismatches`.
        out: A folder for the page, its figures and results.json.

    Raises:
        InputError: If the model cannot be found, built or run.
    """
    if expect is not None and expect not in get_args(Family):
        raise InputError(f"--expect cannot be {expect!r}. {suggest(expect, get_args(Family))}")
    changes = {key: checked_value(key, value) for key, value in flatten(set or {})}
    if other := [key for key in changes if not key.startswith(ARGS)]:
        raise InputError(f"--set {other[0]}: `inspect` trains nothing, and takes only {ARGS}NAME.")
    args = {key.removeprefix(ARGS): value for key, value in changes.items()}
    store = None if out is None else _usable_store(user_path(out))

    from normlab.inspection.targets import read_target

    reading = read_target(model, inputs, args, pretrained, trust_remote_code)
    mismatches, checks = [], []
    if expect is not None and reading.placement != expect:
        mismatches.append(f"expected {expect}, and found {reading.placement}")
    if against is not None:
        found = differences(reading, read_target(against, None, {}, False, trust_remote_code))
        mismatches += [f"against {_name(against)}, {difference}" for difference in found]
        checks += [] if found else [f"It has the same structure as {_name(against)}."]
    checks += [f"Mismatch: {mismatch}." for mismatch in mismatches]

    command = ["normlab", "inspect", _name(model)] if isinstance(model, str | os.PathLike) else []
    flags = {"--pretrained": pretrained, "--trust-remote-code": trust_remote_code}
    command += [flag for flag, given in flags.items() if given and command]
    command += [w for k, v in changes.items() for w in ("--set", f"{k}={toml_value(v)}") if command]
    result = inspect_result(_name(model), reading, checks, mismatches, command)
    if store is None:
        return result
    figures, summary = inspect_figures(reading), result._summary
    summary.notes.extend(
        write_report(store, result, {PAGE: render_page(summary, figures)}, figures)
    )
    return replace(result, report_path=store.out / PAGE)


def _name(target: Any) -> str:
    if isinstance(target, str | os.PathLike):
        return os.fspath(target)
    named = target[0] if isinstance(target, tuple | list) else target
    return getattr(named, "__name__", type(named).__name__)


def _usable_store(out: Path) -> Store:
    store = Store(out)
    store.check_usable()
    check_outputs(store, [PAGE, "results.json"])
    return store
