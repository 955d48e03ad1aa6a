"""Load a placement from a user's file, as a model file is loaded."""

from pathlib import Path

from normlab.errors import InputError, describe_exception
from normlab.placements.describe import wirings
from normlab.placements.rules import Placement
from normlab.placements.wiring import Wiring
from normlab.user_models.bundle import Bundle, write_bundle
from normlab.user_models.file_access import files_read
from normlab.user_models.importing import UserCode
from normlab.user_models.resolved import BuiltInModel


def load_placement(code: UserCode) -> type[Placement]:
    rule = code.load()
    if not (isinstance(rule, type) and issubclass(rule, Placement)):
        raise InputError(f"{code.bundle.target} is no placement. Subclass normlab.Placement.")
    return rule


def validate_placement(
    bundle: Bundle, title: str, depth: int, folder: Path
) -> tuple[BuiltInModel, list[Wiring]]:
    """Run the rule on symbols for every block, so that a mistake shows before any training."""
    with UserCode(bundle) as code, files_read(bundle) as files:
        rule = load_placement(code)
        try:
            drawn = wirings(title, rule, depth)
        except (Exception, SystemExit) as error:
            cause = describe_exception(error)
            raise InputError(f"The rule of {bundle.target} failed. {cause}") from error
    hashes = [f"{name} {source.sha256}" for name, source in bundle.modules.items()]
    fingerprint = "\n# ".join([bundle.content, *hashes, *files.values()])
    name = write_bundle(bundle, folder)
    return BuiltInModel(bundle=name, fingerprint=fingerprint, files=files), drawn
