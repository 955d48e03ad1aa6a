"""Draw a stored report again, or watched runs side by side."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from normlab.api.requests import PathLike
from normlab.core.errors import InputError
from normlab.core.paths import user_path
from normlab.core.store.files import read_document
from normlab.core.store.folder import PAGE, STORE_NAME, Store
from normlab.core.text import count
from normlab.inspection.report import save_inspection, stored_inspection
from normlab.live.folder import stored_record
from normlab.reporting.cells import gather
from normlab.reporting.files import write_paper
from normlab.reporting.paper import FORMATS
from normlab.reporting.results import Result, StudyResult
from normlab.reporting.tensorboard import Scalars, export_scalars, study_scalars
from normlab.reporting.watched import save_comparison, save_watch, watch_scalars
from normlab.studies.driver import publish, read_runs, stored_study
from normlab.studies.runner.progress import Observer
from normlab.studies.script.report import save_script_check
from normlab.studies.script.verdict import ScriptRecord

Note = Callable[[str], None]
Curves = Callable[[], dict[str, Scalars]]  # by run, and read only for TensorBoard


def report(
    out: PathLike | Sequence[PathLike],
    *,
    format: str | Sequence[str] = (),
    tensorboard: PathLike | None = None,
    progress: bool = True,
    into: PathLike | None = None,
) -> StudyResult | Any:
    """Draw the report of a study, a watched run or an inspection again. Nothing is trained.

    Args:
        out: Its output folder; or several watched runs' folders, to show them side by side.
        format: "pdf", "tex" or both: also write figures and tables for a paper, to `out/paper`.
        tensorboard: A folder to export the runs' curves to.
        into: The folder for several runs' page; by default `normlab-runs/compared`.
    """
    note = Observer(progress).note
    formats = (format if isinstance(format, str) else ",".join(format)).replace(",", " ").split()
    if unknown := [name for name in formats if name.lower() not in FORMATS]:
        raise InputError(
            f"--format takes pdf, tex or pdf,tex, and not {unknown[0]!r}. The page, SVG, PNG, JSON "
            "and CSV files are always written."
        )
    folders = map(user_path, [out] if isinstance(out, str | os.PathLike) else out)
    stores = [Store(f.parent if f.name in (STORE_NAME, PAGE) else f) for f in folders]
    if len(stores) == 1 and into is None:
        store = stores[0]
        result, curves = _redrawn(store, note)
    else:
        store = Store(user_path(into or "normlab-runs/compared"))
        result, curves = _compared(stores, store, note)
    if tensorboard is not None:
        if not (runs := curves()):
            raise InputError(f"{store.out} has no curves for TensorBoard.")
        export_scalars(runs, user_path(tensorboard))
        note(f"Exported {count(len(runs), 'run')}: tensorboard --logdir {tensorboard}")
    if formats:
        write_paper(store, result, [name.lower() for name in formats], note)
    return result


def _redrawn(store: Store, note: Note) -> tuple[Result, Curves]:
    if not store.study_path.exists():
        if store.watch_path.exists():
            record = stored_record(store)
            result = save_watch(store, record, note, exports=True)
            return result, lambda: {"watch": watch_scalars(record)}
        if store.probes_path.exists():
            probed = ScriptRecord.of(read_document(store.probes_path))
            return save_script_check(store, probed, note), dict
        if store.inspection_path.exists():
            return save_inspection(store, stored_inspection(store)), dict
    study = stored_study(store)
    published = publish(store, study, note)
    return published, lambda: study_scalars(gather(study, read_runs(store, study)[0]))


def _compared(stores: Sequence[Store], into: Store, note: Note) -> tuple[Result, Curves]:
    for store in stores:
        if not store.watch_path.exists():
            raise InputError(f"{store.out} holds no watched run. Only those can be compared.")
    if len(folders := dict.fromkeys(store.out.resolve() for store in stores)) < 2:
        raise InputError("Name two or more different folders to compare.")
    into.check_usable()
    shared = Path(os.path.commonpath([folder.parent for folder in folders]))
    records = {f.relative_to(shared).as_posix(): stored_record(Store(f)) for f in folders}
    result = save_comparison(into, records, note)
    return result, lambda: {label: watch_scalars(record) for label, record in records.items()}
