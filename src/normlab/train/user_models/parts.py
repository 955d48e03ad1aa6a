"""What a job trains: its model, and any placement, norm, optimizer or schedule of a user's.

Each holds all that a worker needs to build it.
"""

from pathlib import Path
from typing import Any, Literal

from normlab.core.errors import InputError
from normlab.core.records import Record, TargetRecord
from normlab.core.spec import NORM, OPTIMIZER, PLACEMENT, SCHEDULE
from normlab.model.placements.rules import Placement
from normlab.train.user_models.bundle import Bundle, write_bundle
from normlab.train.user_models.importing import UserCode, files_read

FORMS = {
    NORM: "a class or function that takes a width and gives an nn.Module",
    OPTIMIZER: "a subclass of torch.optim.Optimizer, or a function of (params, lr) or (model, lr)",
    SCHEDULE: "a function of (step, steps) that gives a share of the peak rate",
}


class Part(Record):
    """A user's placement, norm, optimizer or schedule."""

    bundle: str  # a file name in the job's bundle folder
    code: str  # its text and the hashes of its modules
    files: dict[str, str]  # what the code read, with hashes

    @property
    def fingerprint(self) -> str:
        return "\n# ".join([self.code, *self.files.values()])


class BuiltInModel(Record):
    """normlab's transformer."""

    kind: Literal["built-in"] = "built-in"
    bundle: None = None
    files: dict[str, str] = {}  # that a user's parts read as it was built
    notes: list[str] = []


class UnvalidatedModel(Record):
    kind: Literal["unvalidated"] = "unvalidated"
    bundle: str


class UserModel(Record):
    """A validated language model or task. Every run must match its shapes and files."""

    kind: Literal["language-model", "task"]
    bundle: str
    record: TargetRecord
    shapes: str  # a hash
    files: dict[str, str]


JobModel = BuiltInModel | UnvalidatedModel | UserModel


def load_part(key: str, code: UserCode) -> Any:
    part, name = code.load(), code.bundle.target
    if key == PLACEMENT and not (isinstance(part, type) and issubclass(part, Placement)):
        raise InputError(f"{name} is no placement. Subclass normlab.Placement.")
    if not callable(part):
        raise InputError(f"{key} takes {FORMS[key]}, and {name} is a {type(part).__name__}.")
    return part


def resolve_part(key: str, bundle: Bundle, folder: Path) -> Part:
    """Load a part once to fingerprint it. That names its runs, so an edit never reuses one."""
    with UserCode(bundle) as code, files_read(bundle) as files:
        load_part(key, code)
    hashes = [f"{name} {source.sha256}" for name, source in bundle.modules.items()]
    content = bundle.target if bundle.kind == "module" else bundle.content_id or bundle.content
    return Part(
        bundle=write_bundle(bundle, folder), code="\n# ".join([content, *hashes]), files=files
    )
