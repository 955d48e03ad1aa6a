"""From a target's code or config to a factory of fresh models, each a problem to train."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.core.errors import InputError, suggest
from normlab.core.paths import user_path
from normlab.core.spec import RunSpec
from normlab.core.task import Task
from normlab.probe.blocks import find_blocks
from normlab.train.data.corpus import Corpus
from normlab.train.data.labelled import LabelledTable
from normlab.train.device import seed_streams
from normlab.train.problem import Problem
from normlab.train.text_problems import MaskedToken, NextToken
from normlab.train.user_models import hub
from normlab.train.user_models.bundle import Bundle, refusal
from normlab.train.user_models.importing import UserCode
from normlab.train.user_models.task_problem import TaskProblem

TextTask = Literal["next-token", "masked-token"]
_FRESH = "The weights are fresh, as in training from scratch. For a fine-tune, add --pretrained."
_TEXTS_MEASURED = 1000


class TokenModel(nn.Module):
    """Pads token ids to the full context, and extracts the logits from the model's output."""

    def __init__(self, model: nn.Module, context: int) -> None:
        super().__init__()
        self.model, self.context = model, context

    def forward(self, tokens: Tensor) -> Tensor:  # (b, t) -> (b, t, vocab)
        length = tokens.shape[1]
        padded = functional.pad(tokens, (0, self.context - length))
        output = self.model(padded.contiguous())
        logits = output.get("logits") if isinstance(output, Mapping) else output
        logits = getattr(logits, "logits", logits)
        logits = logits[0] if isinstance(logits, tuple | list) and logits else logits
        if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != padded.shape:
            got = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else "no tensor"
            remedy = "For any other kind of model, return a normlab.Task."
            if isinstance(logits, Tensor) and logits.shape[:2] == (len(padded), 1):
                remedy = (
                    "A model that keeps only the last position unless it is given targets needs a "
                    "subclass that passes some: `return super().forward(tokens, tokens)[0]`."
                )
            raise InputError(
                f"For token ids of shape {tuple(padded.shape)}, the model must return logits of "
                f"shape ({len(padded)}, {self.context}, vocabulary), or an object with `.logits`. "
                f"It gave {got}. {remedy}"
            )
        return logits[:, :length].float()


@dataclass(frozen=True)
class ModelFactory:
    """A model factory and its training objective."""

    make: Callable[[], Any]
    task: Task | TextTask
    mask_token: int | None = None  # a pretrained model's own
    notes: list[str] = field(default_factory=list)  # complete once a model is built

    def model(self, seed: int) -> nn.Module:
        seed_streams(seed, "weights")
        made = self.make()
        model = made[0] if isinstance(made, tuple | list) and made else made
        if not isinstance(model, nn.Module):
            raise InputError(
                "The factory must return a torch.nn.Module or a normlab.Task, and returned "
                f"{type(made).__name__}."
            )
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError("The model has no weights to train.")
        return model

    def problem(
        self, spec: RunSpec, corpus: Corpus | None, seed: int, device: str, in_nats: bool = True
    ) -> Problem:
        model = self.model(seed)
        if isinstance(self.task, Task):
            return TaskProblem(self.task, model, spec.train, seed, device, in_nats)
        assert corpus
        adapted = TokenModel(model, spec.model.context)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            adapted(torch.zeros(2, spec.model.context, dtype=torch.long))
        if self.task == "next-token":
            return NextToken(adapted, find_blocks(model), spec, corpus, seed, device)
        problem = MaskedToken(adapted, find_blocks(model), spec, corpus, seed, device)
        problem.mask_token = self.mask_token
        return problem


def bind_arguments(
    factory: Callable[..., Any], args: Mapping[str, Any], text_shape: tuple[int, int] | None = None
) -> Callable[[], Any]:
    """Bind `model.args`. A required vocabulary size or context comes from `text_shape`."""
    given, offered = dict(args), {}
    if text_shape:
        offered = {"vocab": text_shape[0], "vocab_size": text_shape[0], "context": text_shape[1]}
    try:
        parameters = inspect.signature(factory).parameters.values()
    except (ValueError, TypeError):  # a built-in may have no signature
        return functools.partial(factory, **given)
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
    for name in given.keys() - named.keys() if not takes_any else ():
        remedy = suggest(name, named) if named else "It takes none."
        raise InputError(f"model.args.{name}: the factory has no such argument. {remedy}")
    for name in (n for n, p in named.items() if p.default is p.empty and n not in given):
        if name not in offered:
            kind = named[name].annotation  # a type, or its name
            is_plain = getattr(kind, "__name__", kind) in ("int", "float", "bool", "str")
            if not is_plain and name.endswith(("config", "cfg", "args")):
                raise InputError(
                    f"The factory needs its argument {name}, an object that no flag can give. Name "
                    "a function that builds it, such as `def build(vocab, context): return "
                    f"{getattr(factory, '__name__', 'Model')}(Config(...))`. examples/gpt.py "
                    "has an example."
                )
            raise InputError(
                f"The factory needs its argument {name}. Add --set model.args.{name}=VALUE."
            )
        given[name] = offered[name]
    return functools.partial(factory, **given)


def factory_for(
    code: UserCode, spec: RunSpec, vocab: int, makes_task: bool = False
) -> ModelFactory:
    """The target's factory. With `makes_task`, the target is known to return a Task."""
    bundle = code.bundle
    if bundle.kind == "hub":
        return _hub_factory(bundle, spec, vocab)
    if spec.model.stand_in:
        raise InputError(
            "normlab can shrink only a Hugging Face config. Make your own model smaller with "
            "--set model.args.NAME=VALUE."
        )
    seed_streams(0, "import")
    target = code.load()
    torch.set_num_threads(1)  # whatever the user's code has asked for
    args = spec.model.args
    if isinstance(target, Task):
        return ModelFactory(bind_arguments(target.model, args), target)
    if isinstance(target, nn.Module) or not callable(target):
        raise InputError(
            f"{bundle.target} is a {type(target).__name__}. Every trial starts from fresh weights, "
            "so name a function that builds the model."
        )
    make = bind_arguments(target, args, None if makes_task else (vocab, spec.model.context))
    if makes_task:
        seed_streams(0, "task")  # any data that it draws is the same for every seed
        task = make()
        return ModelFactory(bind_arguments(task.model, {}), task)
    return ModelFactory(make, "next-token" if spec.model.task == "auto" else spec.model.task)


def _hub_factory(bundle: Bundle, spec: RunSpec, vocab: int) -> ModelFactory:
    transformers = hub.import_transformers()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = hub.load_config(bundle, spec.model.args)
    if spec.model.stand_in:
        text = (config := hub.shrunken(config)).get_text_config()
        text.vocab_size = vocab
        if (getattr(text, "pad_token_id", None) or 0) >= vocab:
            text.pad_token_id = None
    config.use_cache = False
    notes = [] if spec.model.pretrained else [_FRESH]

    def build(head: Any, **options: Any) -> Any:
        if not spec.model.pretrained:
            return hub.build_fresh(bundle, head, config)
        model, fresh = hub.load_pretrained(bundle, head, config, **options)
        notes.extend(fresh)
        return model

    if table := bundle.table:
        head = transformers.AutoModelForSequenceClassification
        if type(config) not in head._model_mapping and not getattr(config, "auto_map", None):
            raise InputError(f"A {config.model_type} model has no head to predict a label with.")
        tokenizer = _load_tokenizer(spec.data.tokenizer, bundle.trust_remote_code)
        config.num_labels, config.problem_type = table.classes or 1, None
        config.get_text_config().pad_token_id = tokenizer.pad_token_id
        context, texts = spec.model.context, [text for text, _ in table.train[:_TEXTS_MEASURED]]
        tokens = tokenizer(texts, truncation=True, max_length=context + 1)["input_ids"]
        if (cut := sum(len(each) > context for each in tokens) / len(texts)) >= 0.01:
            notes.append(f"{cut:.0%} of the texts are cut at {context:,} tokens (model.context).")
        make = functools.partial(build, head, ignore_mismatched_sizes=True)
        return ModelFactory(make, _labelled_task(make, table, tokenizer, spec), notes=notes)
    heads = {
        "masked-token": transformers.AutoModelForMaskedLM,
        "next-token": transformers.AutoModelForCausalLM,
    }
    fitting = [task for task, head in heads.items() if hub.has_head(config, head)]
    if config.is_encoder_decoder or not fitting:
        raise InputError(
            f"{bundle.target} is a {config.model_type} model, which does not map one sequence of "
            "tokens to logits. Give it its batches and loss in a normlab.Task."
        )
    usual = fitting[-1] if getattr(config, "is_decoder", False) else fitting[0]
    task: Any = usual if spec.model.task == "auto" else spec.model.task
    if task not in fitting:
        raise InputError(f"A {config.model_type} model has no {task} head. Leave out model.task.")
    mask_token = None
    if spec.model.pretrained and task == "masked-token":
        mask_token = _load_tokenizer(spec.data.tokenizer, bundle.trust_remote_code).mask_token_id
    return ModelFactory(functools.partial(build, heads[task]), task, mask_token, notes)


def _load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    path = user_path(name)
    try:
        tokenizer = hub.import_transformers().AutoTokenizer.from_pretrained(
            path.parent if path.is_file() else path if path.exists() else name,
            trust_remote_code=trust_remote_code,
        )
    except Exception as error:
        raise refusal(name, "load the tokenizer of", error, "Set data.tokenizer.") from error
    # Given only a config, transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer. Name one with --set data.tokenizer=NAME.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
    return tokenizer


def _labelled_task(
    build: Callable[[], Any], table: LabelledTable, tokenizer: Any, spec: RunSpec
) -> Task:
    rows = spec.train.batch

    def batch_of(examples: Sequence[tuple[str, float]]) -> dict[str, Tensor]:
        texts, labels = map(list, zip(*examples, strict=True))
        shape = {"padding": True, "truncation": True, "max_length": spec.model.context}
        inputs = tokenizer(texts, **shape, return_tensors="pt", return_token_type_ids=False)
        kind = torch.long if table.classes else torch.float32
        return {**inputs, "labels": torch.tensor(labels).to(kind)}

    def drawn(_step: int) -> dict[str, Tensor]:
        return batch_of([table.train[i] for i in torch.randint(len(table.train), (rows,)).tolist()])

    def loss(model: Any, batch: dict[str, Tensor]) -> Tensor:
        labels = batch.pop("labels")
        logits = model(**batch).logits.float()  # (b, classes), or (b, 1)
        if table.classes:
            return functional.cross_entropy(logits, labels)
        return functional.mse_loss(logits[:, 0], labels)

    starts = range(0, len(table.validation), rows)
    validation = [batch_of(table.validation[start : start + rows]) for start in starts]
    return Task(build, drawn, loss, validation=validation, in_nats=bool(table.classes))
