"""Hugging Face configs: building a model from one, changing one, and shrinking one."""

import contextlib
import copy
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from normlab.core.errors import InputError, describe_exception, suggest
from normlab.core.text import first_few
from normlab.train.user_models.bundle import Bundle, check_limits, refusal

_STAND_IN_HEADS = 2
_HEADS = ("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads")
_INNER_SIZES = (
    "intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "intermediate_size_mlp",
    "encoder_ffn_dim",
    "decoder_ffn_dim",
    "ffn_dim",
    "d_ff",
    "n_inner",
)


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            "Hugging Face models need normlab's `hf` extra. Add it with: pip install transformers"
        ) from error
    return transformers


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    logging = import_transformers().logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def load_config(bundle: Bundle, args: Mapping[str, Any]) -> Any:
    """The bundle's config with `args`, which are set before any field is derived from them."""
    transformers, fields = import_transformers(), json.loads(bundle.content, object_hook=_untag)
    kind = fields.get("model_type")
    is_known = kind in transformers.CONFIG_MAPPING
    if not is_known and "auto_map" not in fields:
        remedy = suggest(str(kind), transformers.CONFIG_MAPPING.keys())
        remedy = remedy if remedy.startswith("Did") else "Check it, or upgrade transformers."
        raise InputError(f"transformers has no model type {kind!r}. {remedy}")
    try:
        if is_known and not (bundle.trust_remote_code and "auto_map" in fields):
            original = transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(fields))
        else:
            original = transformers.AutoConfig.from_pretrained(
                bundle.path, trust_remote_code=bundle.trust_remote_code
            )
    except Exception as error:
        raise refusal(bundle.target, "read the config of", error) from error
    check_limits(dict(args), bundle.target)
    for name, value in args.items():
        _set_field(original, fields, name.split("."), value, name)
    try:
        config = type(original).from_dict(fields)
    except Exception as error:
        cause = " ".join(describe_exception(error).split())[:400]
        raise InputError(f"model.args do not fit {bundle.target}. {cause}") from error
    config.name_or_path = original.name_or_path or bundle.path
    return config


def has_head(config: Any, head: Any) -> bool:
    """Whether an auto class, such as AutoModelForCausalLM, can build this config."""
    remote = getattr(config, "auto_map", None) or {}
    return type(config) in head._model_mapping or head.__name__ in remote


def build_fresh(bundle: Bundle, kind: Any, config: Any) -> Any:
    """A model with fresh weights, as an instance of an auto class or of a model's own class."""
    config, trust = copy.deepcopy(config), bundle.trust_remote_code
    if hasattr(kind, "from_config"):
        return kind.from_config(config, dtype=torch.float32, trust_remote_code=trust)
    return kind._from_config(config, dtype=torch.float32)


def load_pretrained(
    bundle: Bundle, kind: Any, config: Any, **options: Any
) -> tuple[Any, list[str]]:
    """The model as an instance of `kind`, and a note on any weights that its checkpoint lacks."""
    path = Path(bundle.path)
    try:
        model, loading = kind.from_pretrained(
            path.parent if path.is_file() else bundle.path,
            config=copy.deepcopy(config),
            dtype="float32",
            trust_remote_code=bundle.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    except Exception as error:
        raise refusal(bundle.target, "load the weights of", error) from error
    fresh = sorted([*loading["missing_keys"], *(each[0] for each in loading["mismatched_keys"])])
    named = first_few(fresh, 5, ", ")
    return model, [f"Not in the checkpoint, and so fresh: {named}."] if fresh else []


def _untag(fields: dict[str, Any]) -> Any:
    """Read a number that transformers has saved as {"__float__": "Infinity"}."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def _set_field(config: Any, fields: dict[str, Any], path: list[str], value: Any, key: str) -> None:
    known = config if isinstance(config, dict) else config.to_dict()
    aliases = getattr(config, "attribute_map", {})
    name = aliases.get(path[0], path[0])
    if name not in known:
        remedy = suggest(name, [*known, *aliases])
        raise InputError(f"model.args.{key}: the config has no such field. {remedy}")
    if path[1:]:
        if not isinstance(known[name], dict):
            raise InputError(f"model.args.{key}: the field {name} has no fields of its own.")
        inner = config[name] if isinstance(config, dict) else getattr(config, name)
        _set_field(inner, fields.setdefault(name, known[name]), path[1:], value, key)
        return
    for alias in (alias for alias, meant in aliases.items() if meant == name):
        fields.pop(alias, None)
    if name == aliases.get("num_hidden_layers", "num_hidden_layers") and type(value) is int:
        for listed in ("layer_types", "mlp_layer_types"):  # one entry a layer
            if fields.get(listed):
                fields[listed] = _repeated(fields[listed], value)
        if "attention_types" in known:  # GPT-Neo counts its layers a second time
            fields["attention_types"] = [[_repeated(known["attention_layers"], value), 1]]
            fields.pop("attention_layers", None)
    fields[name] = value


def _repeated(pattern: list[str], length: int) -> list[str]:
    return (pattern * length)[:length]


def shrunken(config: Any, widest_mlp: int | None = None) -> Any:
    """A copy with fewer heads, and with its MLPs narrowed in proportion or to `widest_mlp`.

    The depth stays, since both the wiring and the need for warmup vary with it.
    """
    small = copy.deepcopy(config)
    for name in getattr(small, "sub_configs", {}):
        if getattr(small, name, None) is not None:
            setattr(small, name, shrunken(getattr(small, name), widest_mlp))

    def change(name: str, value: int) -> None:
        if isinstance(getattr(small, name, None), int):
            with contextlib.suppress(AttributeError):  # derived from the others
                setattr(small, name, min(value, getattr(small, name)))

    heads, width = getattr(small, "num_attention_heads", None), getattr(small, "hidden_size", None)
    share = 1.0
    if isinstance(heads, int) and isinstance(width, int):
        change("hidden_size", -(-width // heads) * _STAND_IN_HEADS)
        share = small.hidden_size / width
        for name in (*_HEADS, "num_key_value_heads", "num_kv_heads"):
            change(name, _STAND_IN_HEADS)
    for name in _INNER_SIZES:
        if isinstance(size := getattr(small, name, None), int):
            change(name, widest_mlp or max(1, round(size * share)))
    return small
