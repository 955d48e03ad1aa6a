"""The model that a job trains. Each kind holds all that a worker needs to build it."""

from typing import Literal

from normlab.core.records import Record, TargetRecord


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
