import collections

import lightning
import pytest
import torch
import transformers
from watched import BAD_RATE, Model, are_identical, batch, codes, loss_of, unmeasured

import normlab

pytestmark = pytest.mark.slow

CALLS = collections.Counter()
SHAPE = {"vocab_size": 32, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 6}
BART = {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 3, "attention_heads": 2, "ffn_dim": 16}.items()
}


def with_trainer(kind, head, fields, **arguments):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **fields)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    model.register_forward_pre_hook(lambda model, _: CALLS.update([model]))
    tokens, targets = batch(256)
    labels = targets[:, 0].clamp(max=1) if head == "SequenceClassification" else targets
    masks = (torch.arange(8) < torch.randint(4, 9, (256, 1))).long()
    rows = [
        {"input_ids": row, "attention_mask": mask, "labels": label}
        for row, mask, label in zip(tokens, masks, labels, strict=True)
    ]
    options = transformers.TrainingArguments(
        "trainer",
        learning_rate=0.1,
        max_steps=32,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=20,
        save_steps=20,
        use_cpu=True,
        report_to=[],
        **arguments,
    )
    transformers.Trainer(model, options, train_dataset=rows, eval_dataset=rows[:8]).train()
    return model


@pytest.mark.parametrize(
    ("kind", "head", "fields", "arguments"),
    [
        ("bert", "SequenceClassification", SHAPE | {"intermediate_size": 16}, {"bf16": True}),
        ("openai-gpt", "CausalLM", SHAPE, {}),
        (
            "bart",
            "Seq2SeqLM",
            BART | {"vocab_size": 32, "d_model": 16},
            {"gradient_checkpointing": True},
        ),
    ],
)
def test_transformers_trainer(kind, head, fields, arguments):
    alone = with_trainer(kind, head, fields, **arguments)
    with normlab.watch(out=False) as watcher:
        watched = with_trainer(kind, head, fields, **arguments)
    result = watcher.result()
    assert are_identical(alone, watched)
    assert (result.status, result.steps, unmeasured(watcher)) == ("collapsed", 32, ["signal"])
    assert codes(watcher) == ["signal-lost"] and "post-norm" in result.findings[0]["message"]
    assert all(each["low_precision"] == ("bf16" in arguments) for each in result.readings)
    assert CALLS[watched] == CALLS[alone]
    assert result.model == type(watched).__name__ and len(result.blocks) == 6


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Model()

    def training_step(self, rows):
        return loss_of(self.net(rows[0]), rows[1])

    def validation_step(self, rows):
        self.log("validation", self.training_step(rows))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), BAD_RATE, betas=(0.9, 0.95))


def with_lightning(steps, **options):
    torch.manual_seed(0)
    module, rows = Lit(), torch.utils.data.TensorDataset(*batch(256))
    loader = torch.utils.data.DataLoader(rows, batch_size=8, shuffle=True)
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=steps, accumulate_grad_batches=2, logger=False, **options
    )
    trainer.fit(module, loader, loader)
    return module


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_lightning(precision):
    alone = with_lightning(32, precision=precision)
    with normlab.watch(out=False) as watcher:
        watched = with_lightning(32, precision=precision)
    result = watcher.result()
    assert are_identical(alone, watched)
    assert (result.status, result.steps, unmeasured(watcher)) == ("collapsed", 32, ["signal"])
    assert codes(watcher) == ["signal-lost"] and "post-norm" in result.findings[0]["message"]


@pytest.mark.filterwarnings("ignore")
def test_stop_gets_out_of_lightning():
    with normlab.watch(out=False, stop=True) as watcher:
        with_lightning(500)
    assert watcher.result().ending == "stopped" and watcher.result().steps < 40
