"""Read where the norms sit in any model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from normlab.api.requests import flags
from normlab.core.errors import InputError, suggest
from normlab.core.paths import user_path
from normlab.core.spec import ARGS
from normlab.core.store.folder import PAGE, Store
from normlab.core.store.outputs import check_outputs
from normlab.inspection.records import Family, Fault, Inspection
from normlab.inspection.report import InspectResult, differences, inspect_result, save_inspection
from normlab.studies.design.files import toml_value
from normlab.train.settings import checked_value, flatten


def inspect(
    model: Any,
    inputs: Any = None,
    *,
    set: Mapping[str, Any] | None = None,
    pretrained: bool = False,
    trust_remote_code: bool = False,
    expect: str | None = None,
    against: Any = None,
    strict: bool = False,
    allow: Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
) -> InspectResult:
    """Trace one forward pass, and read the placement, the formulas and any wiring faults from it.

    The model is left as it was.

    A sublayer is a sum of the stream and a branch that is computed from it. A block runs up to the
    first feed-forward after something that mixes tokens, and each of a list of like modules begins
    one. A stack is an unbroken stream of blocks. A lone sum in a head, a convolution that encodes
    positions, and a first sublayer that has only the embedding's norm are shown, and not counted.

    Only what these inputs run in eval mode is seen, up to 150,000 operations, and neither the loss
    nor the labels. A module that fails in eval mode is read in training mode. Work outside torch is
    `unknown` unless it behaves as a norm. A projected skip is read around attention, and where it
    opens a stage, as in a ResNet. A reversible block is read as one sublayer. A model that takes
    time first gets `mixes-batch` if its first axis is no longer than its second. Without weights no
    fault can be confirmed.

    Args:
        model: A `torch.nn.Module`, or any target that `check` takes.
        inputs: A tensor, a tuple of arguments or a dict of keyword arguments. Made up if left out.
        set: A factory's arguments or a config's fields, such as `{"model.args.depth": 4}`.
        pretrained: Load a Hugging Face model's weights, rather than build it from its config.
        trust_remote_code: Let a Hugging Face model run its own code.
        expect: A placement. Any other is listed in the result's `mismatches`.
        against: Another model, or a (model, inputs) pair. Differences in structure are listed in
            the result's `mismatches`.
        strict: List any fault in the result's `mismatches`.
        allow: Codes of findings that are meant, and so are no faults.
        out: A folder for the page, its figures and results.json.

    Raises:
        InputError: If the model cannot be found, built or run.
    """
    if expect is not None and expect not in get_args(Family):
        raise InputError(f"--expect cannot be {expect!r}. {suggest(expect, get_args(Family))}")
    allowed = [allow] if isinstance(allow, str) else list(allow)
    if unknown := [code for code in allowed if code not in get_args(Fault)]:
        raise InputError(
            f"--allow: {unknown[0]!r} is no fault. {suggest(unknown[0], get_args(Fault))}"
        )
    changes = {key: checked_value(key, value) for key, value in flatten(set or {})}
    if other := [key for key in changes if not key.startswith(ARGS)]:
        raise InputError(f"--set {other[0]}: `inspect` trains nothing, and takes only {ARGS}NAME.")
    args = {key.removeprefix(ARGS): value for key, value in changes.items()}
    store = None if out is None else Store(user_path(out))
    if store is not None:
        store.check_usable()
        check_outputs(store, [PAGE, "results.json"])

    from normlab.inspection.targets import read_target

    analysis = read_target(model, inputs, args, pretrained, trust_remote_code)
    findings = [replace(f, fault=f.fault and f.code not in allowed) for f in analysis.findings]
    analysis, matches, mismatches = replace(analysis, findings=findings), [], []
    if expect is not None and analysis.placement != expect:
        mismatches.append(f"expected {expect}, and found {analysis.placement}")
    if strict and analysis.faults:
        mismatches.append(f"expected no fault, and found {len(analysis.faults)}")
    other_name = None if against is None else _name(against)
    if other_name:
        found = differences(analysis, read_target(against, None, {}, False, trust_remote_code))
        mismatches += [f"against {other_name}, {difference}" for difference in found]
        matches += [] if found else [f"It has the same structure as {other_name}."]

    command = ["normlab", "inspect", _name(model)]
    command += flags(pretrained=pretrained, trust_remote_code=trust_remote_code, strict=strict)
    command += flags(set=[f"{key}={toml_value(value)}" for key, value in changes.items()])
    command += flags(allow=allowed, expect=expect, against=other_name, out=out)
    are_named = all(isinstance(each, str | os.PathLike | None) for each in (model, against))
    inspection = Inspection(
        target=_name(model),
        command=command if are_named and inputs is None else [],
        reading=analysis,
        matches=matches,
        mismatches=mismatches,
    )
    return inspect_result(inspection) if store is None else save_inspection(store, inspection)


def _name(target: Any) -> str:
    if isinstance(target, str | os.PathLike):
        return os.fspath(target)
    named = target[0] if isinstance(target, tuple | list) else target
    return getattr(named, "__name__", type(named).__name__)
