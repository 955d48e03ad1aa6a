"""Reads a built-in corpus, a file or a folder into one cleaned text.

- Tables are CSV, TSV, JSON, JSON Lines, Parquet and Excel or OpenDocument workbooks. Title rows,
  empty rows and a header of two rows or none are allowed. Any other file is plain text. Text may be
  compressed with gzip, bzip2 or xz.
- The text column is `data.field`, which may join several, as `question+answer`. Else it is `text`,
  a chat, an instruction with its answer, or the only column of prose.
- A byte-order mark decides the encoding, then `data.encoding`, then chardet. Line ends and accents
  are normalized, so the same text gives the same runs however it was saved.
- A folder is read in order of name, less hidden, empty and binary files. A damaged file is an error
  with its line.
"""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from normlab.core.errors import InputError, suggest
from normlab.core.paths import user_path
from normlab.core.spec import DataSpec
from normlab.core.store.folder import STORE_NAME
from normlab.train.data import tables
from normlab.train.data.decoding import NoTextError, TextFile, clean, clean_chunks, identify
from normlab.train.data.tokenizing import Spool

_COMPRESSED = (".gz", ".bz2", ".xz")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_OUTPUTS = (STORE_NAME, "report.html", "results.json", "results.csv", "figures")
_NOTES_SHOWN = 20
CORPORA = {
    "python-docs": "The Python language reference that ships with CPython. Needs no download.",
    "tinyshakespeare": "1 MB of Shakespeare, gathered by Andrej Karpathy. Downloaded once.",
}

SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/"
    "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt"
)
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def read_text(source: str, spec: DataSpec, spool: Spool, notes: list[str]) -> None:
    """Put the text of `source` in `spool`, and note whatever was guessed or left out."""
    if source == "python-docs":
        spool.write(clean(python_docs()))
        return
    path = fetch_shakespeare() if source == "tinyshakespeare" else locate(source)
    if path.is_dir():
        _read_folder(path, spec, spool, notes)
    else:
        _read_file(path, spec, spool, notes)


def locate(source: str) -> Path:
    path = user_path(source)
    try:
        if source and (path.is_file() or path.is_dir()):
            return path
        if source and path.exists():
            raise InputError(f"{source} is a pipe or a device. Save its text to a file first.")
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}.") from error
    raise InputError(
        f"The data {source!r} does not exist: it is no file, folder or built-in corpus. "
        f"Check the path, or name a corpus. {suggest(source, CORPORA)}"
    )


def _read_file(path: Path, spec: DataSpec, spool: Spool, notes: list[str]) -> None:
    content = rows_or_text(path, spec, spec.field, notes)
    if isinstance(content, TextFile):
        chunks = clean_chunks(content)
        if spec.field:
            notes.append(f"{path} is read as plain text, so data.field does not apply to it.")
    else:
        rows = enumerate(tables.texts_and_labels(path, content, spec.field, "", notes))
        chunks = ("\n\n" * bool(number) + text for number, (_, text, _) in rows)
    has_text = False
    for chunk in chunks:
        has_text = has_text or bool(chunk.strip())
        spool.write(chunk)
    if not has_text:
        raise NoTextError(path, "is empty: it has only white space")


def rows_or_text(
    path: Path, spec: DataSpec, column: str, notes: list[str]
) -> Iterator[tables.Row] | TextFile:
    """A table's rows, or else the file as text. The name of a `column` helps to find a header."""
    suffix = (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()
    if suffix == ".parquet":
        return tables.parquet_rows(path)
    if suffix in _WORKBOOKS:
        return tables.sheet_rows(path, column, notes)
    file = identify(path, spec.encoding)
    if file.note:
        notes.append(file.note)
    if suffix in (".jsonl", ".ndjson"):
        return tables.json_lines_rows(file)
    if suffix in _DELIMITERS:
        return tables.delimited_rows(file, _DELIMITERS[suffix], column, notes)
    if suffix == ".json":
        if (rows := tables.json_rows(file)) is not None:
            return rows
        notes.append(f"{path} is no list of rows, so it is read as plain text.")
    return file


def _read_folder(folder: Path, spec: DataSpec, spool: Spool, notes: list[str]) -> None:
    skipped: list[str] = []
    remarks: list[str] = []
    read = 0
    held_out = user_path(spec.validation).resolve() if spec.validation else None
    for path in _files(folder, held_out, skipped, set()):
        start = spool.size
        try:
            spool.write("\n\n" if read else "")
            _read_file(path, spec, spool, remarks)
            read += 1
        except NoTextError as error:
            spool.truncate(start)
            skipped.append(f"Skipped {path}: it {error.reason}.")
    if not read:
        causes = "".join(f" {cause}" for cause in skipped[:3])
        raise InputError(f"{folder} is empty of text.{causes} Pass a folder with text files.")
    notes.append(f"{folder}: read {read:,} of its files, and skipped {len(skipped):,}.")
    for group, kind in ((skipped, "were skipped"), (remarks, "have a note like these")):
        notes += group[:_NOTES_SHOWN]
        if len(group) > _NOTES_SHOWN:
            notes.append(f"{len(group) - _NOTES_SHOWN:,} more files in {folder} {kind}.")


def _files(
    folder: Path, held_out: Path | None, skipped: list[str], seen: set[Path]
) -> Iterator[Path]:
    """Every file below `folder`, in an order that is the same on every system."""
    seen.add(folder.resolve())
    try:
        entries = sorted(folder.iterdir(), key=lambda p: unicodedata.normalize("NFC", p.name))
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from error
    for path in entries:
        if reason := _reason_to_skip(path, held_out, seen):
            skipped.append(f"Skipped {path}: it {reason}.")
        elif path.is_dir():
            yield from _files(path, held_out, skipped, seen)
        else:
            yield path


def _reason_to_skip(path: Path, held_out: Path | None, seen: set[Path]) -> str | None:
    if path.name.startswith("."):
        return "is hidden"
    if not path.is_file() and not path.is_dir():
        return "is a broken link, a pipe or a device"
    if path.resolve() == held_out:
        return "is the validation text"
    if path.resolve() in seen:
        return "links to a folder that was already read"
    beside_a_store = path.name in _OUTPUTS and (path.parent / STORE_NAME).is_dir()
    if beside_a_store or (path / STORE_NAME).is_dir():
        return "holds normlab's own results"
    return None


def python_docs() -> str:
    """The reference without its repeated paragraphs, which would leak into validation."""
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise InputError(
            "This Python was built without its reference text (pydoc_data). Pass --data FILE."
        ) from error
    paragraphs = (part.strip("\n") for key in sorted(topics) for part in topics[key].split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs)))


def fetch_shakespeare() -> Path:
    import pooch

    pooch.get_logger().setLevel("WARNING")
    try:
        path = pooch.retrieve(
            SHAKESPEARE_URL,
            known_hash=f"sha256:{SHAKESPEARE_SHA256}",
            fname="tinyshakespeare.txt",
            path=os.environ.get("NORMLAB_CACHE") or pooch.os_cache("normlab"),
        )
    except (OSError, ValueError) as error:
        cause = "the download failed" if isinstance(error, OSError) else "its checksum is wrong"
        raise InputError(
            f"Cannot get tinyshakespeare: {cause} ({type(error).__name__}). If you are offline, "
            f"pass a file with --data FILE. The text is at {SHAKESPEARE_URL}"
        ) from error
    return Path(path)
