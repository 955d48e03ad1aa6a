"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from cyclopts import Parameter

import normlab
from normlab.core.paths import command_line

if TYPE_CHECKING:
    from normlab.reporting.results import Result

Changes = Annotated[list[str] | None, Parameter(metavar="KEY=VALUE", json_list=False)]
ResultT = TypeVar("ResultT", bound="Result")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Output:
    json: bool = False
    "Print one JSON document on standard output, and nothing else."

    open: bool = False
    "Open the report in a browser."


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Training:
    """
    Args:
        data: A built-in corpus, a file or a folder.
        set: Change a setting; repeatable. One value fixes a key, and a list varies it.
        seeds: How many seeds.
        out: The output folder; by default normlab-runs/ and the study's name.
        jobs: Worker processes; by default one a core, as far as memory allows.
        device: cpu, auto, cuda, cuda:N or mps.
        scheduler: Train on a Dask cluster: its scheduler's address, or its scheduler file.
        trust_remote_code: Let a Hugging Face model run its own code.
        dry_run: List the cells and estimate the time, and write nothing.
    """

    data: Annotated[str | None, Parameter(metavar="SOURCE")] = None
    set: Changes = None
    seeds: int | None = None
    out: Annotated[str | None, Parameter(metavar="DIR")] = None
    jobs: int | None = None
    device: str = "cpu"
    scheduler: Annotated[str | None, Parameter(metavar="ADDRESS")] = None
    trust_remote_code: bool = False
    dry_run: bool = False


def run(
    study: str = "warmup", /, *, training: Training | None = None, output: Output | None = None
) -> int:
    """Train a study's cells and explain the result.

    Args:
        study: A TOML file, or the name of a bundled study.
    """
    return _train(partial(normlab.run, study), training, output)


def play(*, port: int | None = None, no_open: bool = False) -> None:
    """See the lesson live in a browser, with your hand on the controls.

    Args:
        port: Where to listen on 127.0.0.1; by default 8765, or a free one if that is in use.
        no_open: Print the address, and open no browser.
    """
    from normlab.play.server import serve

    serve(port, not no_open, partial(print, flush=True))


def why(
    study: str = "warmup",
    /,
    *,
    step: Annotated[str, Parameter(metavar="KEY")] = "train.warmup",
    training: Training | None = None,
    output: Output | None = None,
) -> int:
    """Find which other choice a recipe step is compensating for.

    Args:
        study: A TOML file, or the name of a bundled study.
        step: The step to remove: any key with an off value, such as train.clip.
    """
    return _train(partial(normlab.why, study, step=step), training, output)


def check(
    target: str,
    /,
    *,
    lr: float,
    minutes: float = 15,
    needs: Annotated[float, Parameter(metavar="RATIO")] = 1.5,
    helps: Annotated[float, Parameter(metavar="RATIO")] = 1.05,
    no_search: bool = False,
    stand_in: bool = False,
    quick: bool = False,
    pretrained: bool = False,
    label: Annotated[str | None, Parameter(metavar="COLUMN")] = None,
    training: Training | None = None,
    output: Output | None = None,
) -> int:
    """Find whether your model needs warmup at a learning rate, and how much.

    For an unchanged script, `normlab check -- COMMAND` finds the rate too: see `check --help --`.

    Args:
        target: A factory's file.py:name or module:name, or a Hugging Face name, folder or config.
        lr: The peak learning rate.
        minutes: The budget. If it ends before the evidence is in, the verdict is inconclusive.
        needs: Warmup is needed if perplexity is over this many times worse without it.
        helps: Warmup helps if perplexity is over this many times worse without it.
        no_search: Stop at the answer, without looking for a safe rate or the shortest warmup.
        stand_in: Train a narrower copy of a Hugging Face model in its place.
        quick: Train only until it is clear whether the model starts without warmup.
        pretrained: Start from a Hugging Face model's weights. By default they are fresh.
        label: The column of the --data table to predict from its text.
    """
    work = partial(normlab.check, target, lr, minutes=minutes, needs=needs, helps=helps)
    work = partial(work, search=not no_search, stand_in=stand_in, quick=quick)
    return _train(partial(work, pretrained=pretrained, label=label), training, output)


def check_command(
    *command: Annotated[str, Parameter(allow_leading_hyphen=True)],
    quick: bool = False,
    no_search: bool = False,
    minutes: float = 15,
    steps: int | None = None,
    unguarded: bool = False,
    out: Annotated[str | None, Parameter(metavar="DIR")] = None,
    output: Output | None = None,
) -> None:
    """Find the rate and the warmup for an unchanged script, by starting it several times.

    Args:
        command: What trains, after --. Each probe is ended early, and writes to a scratch folder.
        quick: Find whether it starts and the highest safe rate, and no best one.
        no_search: Find only whether it starts as written.
        minutes: The budget. If it ends too soon, the verdict is inconclusive.
        steps: The updates in a whole run; by default, as the script's variables show them.
        unguarded: Start it even where a probe cannot be kept from writing or sending anything.
        out: The output folder; by default normlab-runs/check- and the script's name.
    """
    work = partial(normlab.check_command, command, quick=quick, search=not no_search, out=out)
    present(partial(work, minutes=minutes, steps=steps, unguarded=unguarded), output)


def inspect(
    target: str,
    /,
    *,
    set: Changes = None,
    pretrained: bool = False,
    trust_remote_code: bool = False,
    expect: Annotated[str | None, Parameter(metavar="PLACEMENT")] = None,
    against: Annotated[str | None, Parameter(metavar="OTHER")] = None,
    strict: bool = False,
    allow: Annotated[list[str] | None, Parameter(metavar="CODE")] = None,
    out: Annotated[str | None, Parameter(metavar="DIR")] = None,
    output: Output | None = None,
) -> int:
    """Show where the norms sit in a model, and catch wiring faults.

    Args:
        target: A factory's file.py:name or module:name, or a Hugging Face name, folder or config.
        set: Give a factory an argument, or a config a field: model.args.NAME=VALUE. Repeatable.
        pretrained: Load a Hugging Face model's weights. By default none are downloaded.
        trust_remote_code: Let a Hugging Face model run its own code on this machine.
        expect: Exit 1 unless the placement is this one.
        against: Exit 1 if this other target differs in structure.
        strict: Exit 1 if there is any fault.
        allow: A finding that is meant, and so is no fault. Repeatable.
        out: Write a page with the diagram and charts to this folder.
    """
    if output and output.open and out is None:
        raise normlab.InputError("--open needs a page to open. Add --out DIR.")
    options: dict[str, Any] = {"pretrained": pretrained, "trust_remote_code": trust_remote_code}
    options |= {"set": _parsed(set), "expect": expect, "against": against, "out": out}
    work = partial(normlab.inspect, target, strict=strict, allow=allow or (), **options)
    return int(bool(present(work, output).mismatches))


def watch(
    command: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *arguments: Annotated[str, Parameter(allow_leading_hyphen=True)],
    out: Annotated[str | None, Parameter(metavar="DIR")] = None,
    rescue: bool = False,
    rescue_memory: Annotated[float | None, Parameter(metavar="GB")] = None,
    auto_warmup: bool = False,
    stop: bool = False,
    replay: bool = False,
    log: Annotated[str, Parameter(metavar="wandb,tensorboard")] = "",
) -> int:
    """Run a training script or command unchanged, and say so if its run goes wrong.

    Args:
        command: A Python script, -m MODULE, or any command. normlab's options go before it.
        arguments: Its own.
        out: The folder for the page and results.json; by default a new one in normlab-runs.
        rescue: Keep a failing run alive: skip a bad update, or go back and lower the rate.
        rescue_memory: For a rescue's states; by default a quarter of the machine's. Then, disk.
        auto_warmup: Multiply the script's rates by the automatic warmup.
        stop: End a run that has collapsed or diverged, and cannot be rescued, with exit 1.
        replay: Also run the first batch again now and then, without dropout, for the signal.
        log: Also put the measures and findings into the run that the script has opened there.
    """
    from normlab.live.launch import launch

    switches = {"rescue": rescue, "auto_warmup": auto_warmup, "stop": stop, "replay": replay}
    return launch([command, *arguments], out, log, rescue_memory, **switches)


def report(
    *folders: str,
    format: Annotated[list[str] | None, Parameter(metavar="pdf,tex", json_list=False)] = None,
    tensorboard: Annotated[str | None, Parameter(metavar="DIR")] = None,
    out: Annotated[str | None, Parameter(metavar="DIR")] = None,
    output: Output | None = None,
) -> None:
    """Draw the report of a study, a watched run or an inspection again, finished or not.

    Args:
        folders: Its output folder; or several watched runs' folders, to show them side by side.
        format: Also write the figures (pdf) or the tables (tex) for a paper, to its folder "paper".
        tensorboard: Also export the curves to this folder.
        out: The folder for several runs' page; by default normlab-runs/compared.
    """
    if not folders:
        words = ["normlab", "report", tensorboard or "normlab-runs/warmup"]
        words += ["--tensorboard", f"{tensorboard}/tensorboard"] if tensorboard else []
        raise normlab.InputError(f"Name the output folder to report, as in: {command_line(words)}")
    options: dict[str, Any] = {"format": format or (), "tensorboard": tensorboard, "into": out}
    present(partial(normlab.report, folders, **options), output)


def list_(*, json: bool = False) -> None:
    """List the bundled studies, the placements and the corpora.

    Args:
        json: Print one JSON document.
    """
    from normlab.reporting.files import to_json
    from normlab.reporting.summary import Table
    from normlab.reporting.terminal import new_console, show_table

    catalog = normlab.catalog()
    if json:
        print(to_json(catalog), end="")
        return
    for title, entries in catalog.items():
        headers = [name.capitalize() for name in entries[0]]
        rows = [list(entry.values()) for entry in entries]
        note = "F is attention, then the MLP. Constants are for 12 blocks."
        note = note if title == "placements" else ""
        show_table(new_console(), Table(title.capitalize(), headers, rows, note))


def new(file: str, /) -> None:
    """Write a commented study to edit.

    Args:
        file: Where to write it. An existing file is never overwritten.
    """
    from normlab.reporting.terminal import new_console, say

    path = normlab.new(file)
    say(new_console(), f"Wrote {path}. Edit it, then: normlab run {command_line([str(path)])}")


def present(work: Callable[[], ResultT], output: Output | None) -> ResultT:
    from normlab.reporting.files import to_json
    from normlab.reporting.terminal import new_console, say

    output = output or Output()
    with contextlib.redirect_stdout(sys.stderr):  # a user's own code may print
        result = work()
    console = new_console(stderr=output.json)
    if output.json:
        print(to_json(result.to_dict()), end="", flush=True)
    else:
        result.show(console)
    if result.report_path:
        say(console, f"\nReport: {result.report_path}")
        if output.open and not result.open():
            say(new_console(stderr=True), "No browser was found. Open the report yourself.")
    return result


def _parsed(changes: list[str] | None) -> dict[str, Any]:
    from normlab.studies.design.files import parse_assignment

    return dict(map(parse_assignment, changes or []))


def _train(work: Callable[..., Any], training: Training | None, output: Output | None) -> int:
    """Carry out and present a study. The exit code is 1 if a run crashed."""
    options = training or Training()
    result = present(partial(work, **vars(options) | {"set": _parsed(options.set)}), output)
    runs = [*getattr(result, "runs", []), *getattr(result, "start_runs", [])]
    return int(any(run["status"] == "failed" for run in runs))


ALL: list[Callable[..., int | None]] = [play, run, watch, inspect, check, why, report, list_, new]
