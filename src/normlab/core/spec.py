"""Every setting of a run, with its default and its meaning.

A run's name is built from the settings that differ from RELEASED_DEFAULTS, so a default may
improve while stored runs keep their names.
"""

from typing import Annotated, Any, Literal, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from normlab.core.schedule import Decay, OwnDecay, Schedule


def _as_number(value: Any) -> Any:
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _as_whole(value: Any) -> Any:
    number = _as_number(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _as_switch(value: Any) -> Any:
    words = {"true": True, "false": False}
    return words.get(value.lower(), value) if isinstance(value, str) else value


def _as_word(value: Any) -> Any:
    return str(value) if type(value) is int else value


Number = Annotated[float, BeforeValidator(_as_number)]
Whole = Annotated[int, BeforeValidator(_as_whole)]
Switch = Annotated[bool, BeforeValidator(_as_switch)]
Word = Annotated[str, BeforeValidator(_as_word)]
Own = Annotated[str, Field(pattern=r"^(<.+>|.+:[\w.]+)$")]  # file.py:name, or a Python object
Argument = bool | int | float | str
Init = Literal["auto", "normal", "gpt2", "xavier", "torch", "deepnorm"]

PRESETS: dict[str, dict[str, Any]] = {
    "none": {},
    "2017": {
        "placement": "post",
        "activation": "relu",
        "positions": "sinusoidal",
        "biases": True,
        "scale_embeddings": True,
        "dropout": 0.1,
        "init": "xavier",
    },
    "llama": {
        "placement": "pre",
        "norm": "rmsnorm",
        "activation": "swiglu",
        "mlp_ratio": 8 / 3,
        "positions": "rotary",
        "tie_embeddings": False,
    },
}


def _key(default: Any, meaning: str, **limits: Any) -> Any:
    return Field(default, description=meaning, **limits)


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)


class DataSpec(_Section):
    source: Word = _key("python-docs", "a built-in corpus, a file or a folder")
    validation: Word = _key("", "a file or folder to validate on; else the last 10% is held out")
    field: Word = _key("", "the text column of a table or of JSON Lines; else it is guessed")
    encoding: Word = _key("", "the encoding of the files; else it is detected")
    tokenizer: Word = _key("bpe", "bpe, bytes, a tokenizer.json or a Hugging Face name")
    vocab: Whole = _key(1024, "the most tokens that bpe may learn", ge=256, le=1_000_000)
    eval_tokens: Whole = _key(65_536, "the most validation tokens to score", ge=64, le=2**24)
    label: Word = _key("", "a table's column for a Hugging Face target to predict from the text")


class ModelSpec(_Section):
    preset: Annotated[Literal["none", "2017", "llama"], BeforeValidator(_as_word)] = _key(
        "none", "fills in the model keys that the study leaves out"
    )
    placement: Word = _key("pre", "where the norms sit: see `normlab list`, or file.py:Class")
    depth: Whole = _key(12, "blocks", ge=1, le=2048)
    width: Whole = _key(64, "size of the residual stream", ge=2, le=65_536)
    heads: Whole = _key(2, "attention heads; must divide the width", ge=1)
    context: Whole = _key(32, "tokens in a sequence", ge=2, le=2**20)
    mlp_ratio: Number = _key(4.0, "the MLP's hidden size over the width", gt=0, le=64)
    activation: Literal["gelu", "gelu-tanh", "relu", "swiglu"] = _key("gelu", "of the MLP")
    norm: Literal["layernorm", "rmsnorm", "dyt"] | Own = _key(
        "layernorm", "dyt is Dynamic Tanh; your own is name(width), which gives a module"
    )
    norm_eps: Number = _key(1e-5, "added to the variance in a norm", gt=0)
    final_norm: Annotated[Literal["auto"] | bool, BeforeValidator(_as_switch)] = _key(
        "auto", "a norm before the output; auto follows the placement"
    )
    qk_norm: Switch = _key(False, "normalize each head's queries and keys")
    positions: Literal["learned", "sinusoidal", "rotary"] = _key("learned", "position encoding")
    biases: Switch = _key(False, "biases in the blocks' linear layers")
    dropout: Number = _key(0.0, "on embeddings, attention weights and branch outputs", ge=0, lt=1)
    init: Init = _key("auto", "how weights start; auto follows the placement")
    init_std: Number = _key(0.02, "of the embeddings, and of normal and gpt2 weights", gt=0)
    scale_embeddings: Switch = _key(False, "multiply token embeddings by sqrt(width)")
    tie_embeddings: Switch = _key(True, "the output layer shares the token embeddings")
    output_bias: Switch = _key(False, "an output bias that starts at the log token frequencies")
    target: Word = _key("", "your own model: file.py:name, module:name or a Hugging Face config")
    task: Literal["auto", "next-token", "masked-token"] = _key(
        "auto", "what a target predicts; auto is masked-token for a Hugging Face encoder"
    )
    stand_in: Switch = _key(False, "train a narrower copy of a Hugging Face target in its place")
    args: dict[str, Argument] = {}  # model.args.NAME: a factory's argument or a config's field
    pretrained: Switch = _key(False, "start from a Hugging Face target's weights")
    placement_args: dict[str, Argument] = {}  # model.placement_args.NAME: one of its constants

    def __hash__(self) -> int:
        return hash(self.model_dump_json(exclude={"args", "placement_args"}))

    @property
    def hidden(self) -> int:
        return max(1, round(self.mlp_ratio * self.width))

    def parameters(self, vocab: int) -> int:
        """The weights in the model's matrices, which is all but a few of its parameters."""
        mlp_matrices = 3 if self.activation == "swiglu" else 2
        block = self.width * (4 * self.width + mlp_matrices * self.hidden)
        rows = vocab * (1 if self.tie_embeddings else 2)
        rows += self.context if self.positions == "learned" else 0
        return self.depth * block + rows * self.width


class TrainSpec(_Section):
    steps: Whole = _key(800, "updates; 0 measures the model at init only", ge=0, le=10**9)
    batch: Whole = _key(16, "sequences in a forward pass", ge=1, le=2**20)
    accumulate: Whole = _key(1, "forward passes in an update", ge=1, le=4096)
    lr: Number = _key(4e-3, "the peak learning rate", gt=0, le=1e30)
    warmup: Annotated[Whole, Field(ge=0)] | Literal["auto"] = _key(
        0, 'steps to reach the peak, a share of the run such as "10%", or "auto"'
    )
    schedule: Decay | Own = _key(
        "cosine", "after the warmup; your own is name(step, steps), which gives a share"
    )
    decay_to: Number = _key(0.1, "where cosine and linear end, as a share of the peak", ge=0, le=1)
    optimizer: Literal["adamw", "radam", "sgd", "muon"] | Own = _key(
        "adamw", "the update rule; your own is an Optimizer class, or name(params, lr)"
    )
    beta1: Number = _key(0.9, "momentum", ge=0, lt=1)
    beta2: Number = _key(0.95, "decay of Adam's second moment", ge=0, lt=1)
    eps: Number = _key(1e-8, "added to Adam's denominator", gt=0)
    weight_decay: Number = _key(0.0, "on matrices and embeddings; 0 is off", ge=0)
    clip: Number = _key(1.0, "the largest gradient norm; 0 is off", ge=0)
    z_loss: Number = _key(0.0, "weight of the squared log-partition penalty; 0 is off", ge=0)
    precision: Literal["float32", "bfloat16"] = _key("float32", "bfloat16 trains under autocast")
    compile: Switch = _key(False, "train through torch.compile, which needs a compiler")
    kernels: Literal["fast", "plain"] = _key("fast", "plain is the reference, without CPU tuning")
    validate_every: Whole = _key(0, "steps between validation losses; 0 is at the end only", ge=0)

    @property
    def has_auto_warmup(self) -> bool:
        return self.warmup == "auto"

    @property
    def fixed_warmup(self) -> int:
        return 0 if self.warmup == "auto" else self.warmup

    def rates(self, own_decay: OwnDecay | None = None) -> Schedule:
        """The rate at each step, before any automatic warmup."""
        decay = own_decay or cast(Decay, self.schedule)
        return Schedule(self.lr, self.steps, self.fixed_warmup, decay, self.decay_to)


class RunSpec(_Section):
    data: DataSpec = DataSpec()
    model: ModelSpec = ModelSpec()
    train: TrainSpec = TrainSpec()

    def changed(self, section: str, **values: Any) -> "RunSpec":
        """A copy with these values in one section. They are not checked."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def flat(self) -> dict[str, Any]:
        """The settings under their dotted keys."""
        sections = self.model_dump().items()
        flat = {f"{name}.{key}": value for name, keys in sections for key, value in keys.items()}
        for family in (ARGS, CONSTANTS):
            flat |= {family + name: value for name, value in flat.pop(family[:-1]).items()}
        return flat

    def own_parts(self) -> dict[str, str]:
        """The keys whose values name a user's code, with those values."""
        model, train = self.model, self.train
        values = (model.placement, model.norm, train.optimizer, train.schedule)
        return {key: name for key, name in zip(PART_KEYS, values, strict=True) if is_own(name)}


def is_own(name: object) -> bool:
    return isinstance(name, str) and (":" in name or name.startswith("<"))


SECTIONS: dict[str, type[_Section]] = {"data": DataSpec, "model": ModelSpec, "train": TrainSpec}
KEYS = {
    f"{name}.{key}": field
    for name, section in SECTIONS.items()
    for key, field in section.model_fields.items()
    if key not in ("args", "placement_args")
}
# A test freezes these. When a default changes, enter the old one here. A new key's released
# default is the value that gives the behaviour from before it existed.
_FORMER_DEFAULTS: dict[str, Any] = {}
RELEASED_DEFAULTS = {key: field.default for key, field in KEYS.items()} | _FORMER_DEFAULTS
ARGS, CONSTANTS = "model.args.", "model.placement_args."
PLACEMENT, TARGET, RATE, WARMUP = "model.placement", "model.target", "train.lr", "train.warmup"
NORM, OPTIMIZER, SCHEDULE = "model.norm", "train.optimizer", "train.schedule"
PART_KEYS = (PLACEMENT, NORM, OPTIMIZER, SCHEDULE)  # each also takes a user's own
TARGET_KEYS = ("model.target", "model.task", "model.stand_in", "model.pretrained")
# The keys that describe normlab's own transformer, and mean nothing to a user's model.
BUILT_IN_KEYS = tuple(
    key for key in KEYS if key.startswith("model.") and key not in (*TARGET_KEYS, "model.context")
)
