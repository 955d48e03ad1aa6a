"""What a page may ask for, and the study settings that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator

from normlab.core.errors import InputError
from normlab.core.records import Value
from normlab.core.spec import PLACEMENT, RATE, WARMUP
from normlab.core.text import count
from normlab.model.placements.built_in import BUILT_IN

STEPS = 400
MOST_BLOCKS, MOST_RUNS = 24, 4
SHORTEST_TEXT, LONGEST_TEXT = 5_000, 1_000_000  # characters
_SHORT_TEXT = 100_000  # a model learns less by heart from single characters than from words

Rate = Annotated[float, Field(ge=1e-5, le=1)]
Side = Literal[0, 1]


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Recipe(_Strict):
    """One side's controls."""

    placement: str
    depth: Annotated[int, Field(ge=1, le=MOST_BLOCKS)]
    rate: Rate
    warmup: Annotated[int, Field(ge=0, le=STEPS)] | Literal["auto"]

    @field_validator("placement")
    @classmethod
    def _is_built_in(cls, name: str) -> str:
        """Allow only built-in placements: any other name would be code to import."""
        if name not in BUILT_IN:
            raise ValueError(f"choose from {', '.join(BUILT_IN)}")
        return name

    def settings(self) -> dict[str, Value]:
        """The keys that differ from the defaults. The rest is as in the bundled study `quick`."""
        own: dict[str, Value] = {PLACEMENT: self.placement, "model.depth": self.depth}
        own |= {RATE: self.rate, WARMUP: self.warmup}
        return own | {"model.scale_embeddings": True, "train.steps": STEPS}


Seed = Annotated[int, Field(ge=0, le=999_999)]


class Begin(_Strict):
    do: Literal["start"]
    side: Side
    run: int  # the page's number for it, which all its news carries
    recipe: Recipe
    seed: Seed
    paused: bool


class Press(_Strict):
    do: Literal["pause", "go", "step", "rescue", "stop"]
    side: Side


class Drag(_Strict):
    do: Literal["rate"]
    side: Side
    rate: Rate


class Paste(_Strict):
    do: Literal["text"]
    text: str | None  # None for the built-in one


class Keep(_Strict):
    do: Literal["keep"]
    recipes: tuple[Recipe, Recipe]
    seed: Seed


Order = Begin | Press | Drag | Paste | Keep
_ORDERS = TypeAdapter[Order](Annotated[Order, Field(discriminator="do")])


def parse_order(message: Any) -> Order:
    try:
        return _ORDERS.validate_python(message)
    except ValidationError as error:
        first = error.errors()[0]
        names = (part for part in reversed(first["loc"]) if part in {*Recipe.model_fields, "seed"})
        reason = first["msg"].removeprefix("Value error, ").replace("Input", "it")
        reason = reason.partition(", unable to parse")[0]
        given = str(first["input"])[:40]
        raise InputError(f"The {next(names, 'order')} cannot be “{given}”: {reason}.") from None


def text_settings(text: str) -> dict[str, Value]:
    """How a pasted text is read, or an error if it cannot be."""
    if not SHORTEST_TEXT <= len(text) <= LONGEST_TEXT:
        raise InputError(
            f"That text has {count(len(text), 'character')}. Paste from {SHORTEST_TEXT:,} to "
            f"{LONGEST_TEXT:,}. `normlab run --data FILE` takes any length."
        )
    tokenizer = "bytes" if len(text) < _SHORT_TEXT else "bpe"
    return {"data.encoding": "utf-8", "data.tokenizer": tokenizer}
