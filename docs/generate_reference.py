"""Writes docs/reference from the code: python docs/generate_reference.py

A code's or a field's meaning is the comment beside it or above it.
"""

import ast
import importlib
import inspect
import json
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

from cyclopts import App

import normlab
from normlab.cli import commands
from normlab.core.spec import KEYS, PRESETS
from normlab.model.placements.built_in import BUILT_IN
from normlab.model.placements.holdings import constants
from normlab.studies.design.grid import MOST_CELLS, MOST_RUNS, MOST_SEEDS, SEARCHES

FOLDER = Path(__file__).with_name("reference")
CODES = {
    "The status of a watched run": "core.readings:WatchStatus",
    "Findings of `watch`": "core.readings:Code",
    "Why an automatic warmup fell back on a fixed one": "core.readings:Fallback",
    "The status of a study's run": "core.records:RunStatus",
    "`start`, of `check`": "core.readings:Start",
    "`verdict`, of `check`": "studies.check.verdict:Verdict",
    "`advice` on your present warmup": "studies.check.finding:WarmupAdvice",
    "Verdicts of `why`": "studies.why.verdict:ChangeVerdict",
    "Placements that `inspect` reads": "inspection.records:Family",
    "Faults that `inspect` finds": "inspection.records:Fault",
}
FIELDS = {
    "Every study": "reporting.results:StudyResult",
    "`run`": "studies.grid.plan:GridResult",
    "`check`": "studies.check.report:CheckResult",
    "`check -- COMMAND`": "studies.script.report:ScriptResult",
    "`why`": "studies.why.report:WhyResult",
    "`watch`": "reporting.watched:WatchResult",
    "`inspect`": "inspection.report:InspectResult",
    "A run": "core.records:RunRecord",
    "The measures by block": "core.readings:Snapshot",
    "What a watched run's reading adds": "core.readings:Reading",
}
METHODS = {
    "Your files": "train.data.reading",
    "Token ids": "train.data.prepare",
    "Labelled tables": "train.data.labelled",
    "Inits": "model.init",
    "Intervals": "reporting.cells",
    "Searching the rate": "studies.search",
    "The quick look": "probe.judging.look",
    "`check`": "studies.check.verdict",
    "`check -- COMMAND`": "studies.script.verdict",
    "`why`": "studies.why.plan",
    "The signal": "probe.signal",
    "The gain": "probe.gain",
    "The automatic warmup": "probe.ramp",
    "The rescue": "probe.judging.triage",
    "The rescue's states": "live.states",
    "The second experiment of `inspect`": "inspection.faults.confirming",
    "A Dask cluster": "studies.runner.cluster",
}


def table(headers, rows):
    lines = [headers, ["---"] * len(headers), *rows]
    cells = ([" ".join(str(each).split()).replace("|", "\\|") for each in row] for row in lines)
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def source_of(module):
    return inspect.getsource(importlib.import_module(f"normlab.{module}"))


def comment(lines, node):
    """The comment at the end of a node's line, or else the lines of comment above it."""
    if beside := lines[node.end_lineno - 1].partition("  # ")[2]:
        return beside
    above = []
    while (line := lines[node.lineno - 2 - len(above)].strip()).startswith("# "):
        above.insert(0, line[2:])
    return " ".join(above)


def members(place):
    """The words of a Literal, or the fields of a class, each with its comment."""
    module, _, name = place.partition(":")
    lines = (source := source_of(module)).splitlines()
    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef) and node.name == name:
            fields = (each for each in node.body if isinstance(each, ast.AnnAssign))
            public = (each for each in fields if not each.target.id.startswith("_"))
            return [(f"`{each.target.id}`", comment(lines, each)) for each in public]
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == name:
            return [(f"`{each.value}`", comment(lines, each)) for each in node.value.slice.elts]
    raise LookupError(place)


def prose(text):
    """A docstring as Markdown, with each section of named entries as a list."""
    text = re.sub(r"\n {8}(?=\S)", " ", inspect.cleandoc(text))
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^(Args|Raises):$", r"\1:\n", text, flags=re.MULTILINE)


def command_sections():
    for function in [*commands.ALL, commands.check_command]:
        name = function.__name__.rstrip("_").replace("_command", " -- COMMAND")
        rows = []
        for each in App(default_command=function).assemble_argument_collection(
            parse_docstring=True
        ):
            info = each.field_info
            if each.parameter.help and not each.children:
                is_flag = info.kind is info.KEYWORD_ONLY
                default = "" if info.required or not info.default else f"`{info.default}`"
                default = "" if info.default is info.empty else default
                word = each.name if is_flag else info.name.upper()
                rows.append((f"`{word}`", default, each.parameter.help))
        yield f"## `normlab {name}`\n\n{inspect.getdoc(function).splitlines()[0]}"
        yield table(["Argument", "Default", "Meaning"], rows)
    yield f"## Exit codes\n\n{prose(importlib.import_module('normlab.cli.main').__doc__)}"


def choices(annotation):
    if get_origin(annotation) is Literal:
        return [f"`{each}`" for each in get_args(annotation)]
    return [word for each in get_args(annotation) for word in choices(each)]


def key_sections():
    rows = [
        (f"`{key}`", f"`{json.dumps(f.default)}`", f.description, ", ".join(choices(f.annotation)))
        for key, f in KEYS.items()
    ]
    rows += [(f"`{key}`", "`false`", meaning, "") for key, meaning in SEARCHES.items()]
    yield table(["Key", "Default", "Meaning", "Words"], rows)
    yield (
        "`model.args.NAME` sets an argument of your factory or a field of a config, and "
        "`model.placement_args.NAME` a constant of a placement. A study may have "
        f"{MOST_CELLS:,} cells, {MOST_SEEDS:,} seeds and {MOST_RUNS:,} runs."
    )
    yield "## Presets"
    yield table(
        ["Preset", "Fills in"], [(f"`{k}`", json.dumps(v)) for k, v in PRESETS.items() if v]
    )
    yield "## Placements\n\nF is attention and then the MLP. The formulas are for 12 blocks."
    formulas = {each["name"]: each["formula"] for each in normlab.catalog()["placements"]}
    yield table(
        ["Name", "Formula", "Final norm", "Init", "Constants", "Known from"],
        [
            (
                f"`{name}`",
                "`" + formulas[name].replace("\n", "; ") + "`",
                rule.final_norm,
                rule.init,
                ", ".join(f"`{key} = {value}`" for key, value in constants(rule).items()),
                rule.__doc__,
            )
            for name, rule in BUILT_IN.items()
        ],
    )
    for kind in ("studies", "corpora"):
        yield f"## Bundled {kind}"
        rows = [(f"`{each['name']}`", each["description"]) for each in normlab.catalog()[kind]]
        yield table(["Name", "What it is"], rows)


def python_sections():
    yield prose(normlab.__doc__) + " `normlab.__version__` is its version."
    for name in sorted(set(normlab.__all__) - {"__version__"}, key=str.lower):
        thing = getattr(normlab, name)
        yield f"## `normlab.{name}`\n\n{prose(thing.__doc__)}"
        if inspect.isfunction(thing):
            yield f"Arguments: `{', '.join(inspect.signature(thing).parameters) or 'none'}`."
        elif name in ("Result", "Placement"):
            methods = [(n, f) for n, f in vars(thing).items() if n[0] != "_" and callable(f)]
            yield table(["Method", ""], [(f"`{n}`", f.__doc__) for n, f in methods if f.__doc__])
    yield "## A placement's attributes"
    yield table(["Name", "Meaning"], members("model.placements.rules:Placement"))


def tables_of(places, header):
    for title, place in places.items():
        yield f"## {title}\n\n{table([header, 'Meaning'], members(place))}"


def method_sections():
    for title, module in METHODS.items():
        text = prose(ast.get_docstring(ast.parse(source_of(module))))
        path = f"../../src/normlab/{module.replace('.', '/')}.py"
        yield f"## {title}\n\n{text}\n\n[The code]({path})"
    constants = source_of("probe.judging.thresholds").partition("import math\n")[2]
    yield f"## Thresholds\n\n```text\n{constants.partition('def ')[0].strip()}\n```"


def pages():
    sections = {
        "commands": ("Commands and flags", command_sections()),
        "keys": ("Keys, placements and studies", key_sections()),
        "codes": ("Statuses, findings and verdicts", tables_of(CODES, "Code")),
        "results": ("Fields of results.json", tables_of(FIELDS, "Field")),
        "python": ("From Python", python_sections()),
        "methods": ("Formats, methods and thresholds", method_sections()),
    }
    notice = "<!-- Written by docs/generate_reference.py. Change the code, and run that. -->"
    return {
        FOLDER / f"{name}.md": "\n\n".join([notice, f"# {title}", *parts]) + "\n"
        for name, (title, parts) in sections.items()
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
