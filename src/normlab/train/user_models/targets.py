"""From a target's code or config to its factory."""

import copy
import functools
from typing import Any

import torch
from torch import nn

from normlab.core.errors import InputError
from normlab.core.spec import RunSpec
from normlab.core.task import Task
from normlab.train.seeding import seed_streams
from normlab.train.user_models import hub
from normlab.train.user_models.bundle import Bundle
from normlab.train.user_models.factory import ModelFactory, bind_arguments
from normlab.train.user_models.fine_tuning import labelled_task, load_tokenizer, truncation_notes
from normlab.train.user_models.importing import UserCode

_FRESH = "The weights are fresh, as in training from scratch. For a fine-tune, add --pretrained."


def factory_for(
    code: UserCode, spec: RunSpec, vocab: int, makes_task: bool = False
) -> ModelFactory:
    """With `makes_task`, the target is a factory that is known to return a Task."""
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
        config = hub.shrunken(config)
        hub.set_vocabulary(config, vocab)
    config.use_cache = False
    notes = [] if spec.model.pretrained else [_FRESH]

    def build(head: Any, **options: Any) -> Any:
        if not spec.model.pretrained:
            trust = bundle.trust_remote_code
            return head.from_config(
                copy.deepcopy(config), dtype=torch.float32, trust_remote_code=trust
            )
        model, fresh = hub.load_pretrained(bundle, head, config, **options)
        notes.extend(fresh)
        return model

    if table := bundle.table:
        head = transformers.AutoModelForSequenceClassification
        if type(config) not in head._model_mapping and not getattr(config, "auto_map", None):
            raise InputError(f"A {config.model_type} model has no head to predict a label with.")
        tokenizer = load_tokenizer(spec.data.tokenizer, bundle.trust_remote_code)
        config.num_labels, config.problem_type = table.classes or 1, None
        config.get_text_config().pad_token_id = tokenizer.pad_token_id
        notes += truncation_notes(table, tokenizer, spec.model.context)
        make = functools.partial(build, head, ignore_mismatched_sizes=True)
        return ModelFactory(make, labelled_task(make, table, tokenizer, spec), notes=notes)
    heads = {
        "masked-token": transformers.AutoModelForMaskedLM,
        "next-token": transformers.AutoModelForCausalLM,
    }
    remote = getattr(config, "auto_map", None) or {}
    fitting = [
        task
        for task, auto in heads.items()
        if type(config) in auto._model_mapping or auto.__name__ in remote
    ]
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
        mask_token = load_tokenizer(spec.data.tokenizer, bundle.trust_remote_code).mask_token_id
    return ModelFactory(functools.partial(build, heads[task]), task, mask_token, notes)
