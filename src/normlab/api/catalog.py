"""What comes with normlab, and a study file to start from."""

import os
from dataclasses import replace
from pathlib import Path

from normlab.core.errors import InputError
from normlab.core.paths import user_path
from normlab.core.spec import ModelSpec
from normlab.model.placements.built_in import BUILT_IN
from normlab.model.placements.describe import wirings
from normlab.studies.design.files import bundled_studies, load_study, to_toml
from normlab.train.data.reading import CORPORA

_OPENING = """\
# A normlab study. Run it with `normlab run FILE`, and add --dry-run to see its cells first.
# Keys that are commented out show their defaults. Any key can also go under [vary].

"""


def catalog() -> dict[str, list[dict[str, str]]]:
    """The bundled studies, the built-in placements (at the default depth) and the corpora."""
    depth = ModelSpec().depth
    return {
        "studies": [
            {"name": name, "description": load_study(name).title} for name in bundled_studies()
        ],
        "placements": [
            {
                "name": name,
                "formula": _joined([each.formula for each in wirings(name, rule, depth)]),
                "description": str(rule.__doc__).splitlines()[0],
            }
            for name, rule in BUILT_IN.items()
        ],
        "corpora": [{"name": name, "description": text} for name, text in CORPORA.items()],
    }


def _joined(formulas: list[str]) -> str:
    return ("\n...\n" if "\n" in formulas[0] else " ... ").join(formulas)


def new(file: str | os.PathLike[str]) -> Path:
    """Write the default study to `file`, with every key and its meaning. Never overwrites."""
    path = user_path(file)
    text = _OPENING + to_toml(replace(load_study("warmup"), title=path.stem), commented=True)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8", errors="replace") as created:
            created.write(text)
    except FileExistsError as error:
        raise InputError(f"{error.filename} already exists. Choose another name.") from error
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
    return path
