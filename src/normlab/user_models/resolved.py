"""The model that a job trains. Each kind holds all that a worker needs to build it."""

from typing import Literal

from normlab.records import Record, TargetRecord


class BuiltInModel(Record):
    """normlab's transformer. The other fields are set if its placement is a user's."""

    kind: Literal["built-in"] = "built-in"
    bundle: str | None = None  # a file name in the job's bundle folder
    fingerprint: str | None = None  # of the placement's code, for the run's name
    files: dict[str, str] = {}  # what the code read, with hashes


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
