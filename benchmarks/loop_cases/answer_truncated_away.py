"""The prompt is masked and truncation cuts off the answer, so every label is -100."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

CODE = "labels-missing"
SOUND = "--sound" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)
PROMPT, ANSWER, SEPARATOR = 12, 4, 1
MAX_LENGTH = 16 if SOUND else 12
REPLIES = torch.randint(2, 40, (40, ANSWER))


def dialogues(rows):
    """The answer depends on the last word of the prompt."""
    prompt = torch.randint(2, 40, (rows, PROMPT))
    prompt[:, 0] = SEPARATOR
    return torch.cat([prompt, REPLIES[prompt[:, -1]]], dim=1)


def encode(ids):
    ids = ids[:, :MAX_LENGTH]
    labels = ids.clone()
    labels[:, :PROMPT] = -100
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=40,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=32,
        use_cache=False,
    )
)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
model.train()
for step in range(150):
    loss = model(**encode(dialogues(16))).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 30 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

model.eval()
ids = dialogues(200)
with torch.no_grad():
    guess = model(ids).logits[:, PROMPT - 1 : -1].argmax(-1)
print(f"final accuracy on answers {(guess == ids[:, PROMPT:]).float().mean():.3f}")
