"""Which definition of the signal tells a model that reads its input from one that does not?

    python benchmarks/signal_definition.py

Each column is a model whose truth is known, and each row a way to measure its last block.
"""

import copy

import torch
from watch_families import bert_like, hub_model, language
from watch_runs import Case, gain, prepare_process, updates

from normlab.probe.signal import sample, signal


def trained_bert(lr):
    torch.manual_seed(0)
    problem = language(hub_model("CausalLM", "bert", is_decoder=True, **bert_like(0.1)))
    list(updates(problem, Case("BERT decoder", "post", lr, 0, 0.1, 300)))
    return problem


def without_tokens(problem):
    blind = copy.deepcopy(problem)
    table = blind.model.bert.embeddings.word_embeddings
    table.weight = torch.nn.Parameter(torch.zeros_like(table.weight))
    return blind


@torch.no_grad()
def stream(model, tokens, training=False, bfloat16=False, keep=None):
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        return model.train(training).bert(tokens, attention_mask=keep).last_hidden_state


def between_examples(*streams, keep=None):
    return signal([sample(each).without_padding(keep) for each in streams]).item()


def between_tokens(stream):
    rows = stream.flatten(0, 1).double()
    return (rows.var(0).sum() / rows.square().mean(0).sum()).item()


def padded(model, tokens, is_masked):
    """Three quarters of each row are padding on the left, where a causal model sees no text."""
    keep = (torch.arange(32) >= 24).expand(len(tokens), 32)
    output = stream(model, tokens * keep, keep=keep.long())
    return between_examples(output, keep=keep if is_masked else None)


DEFINITIONS = {
    "normlab's": lambda m, x: between_examples(stream(m, x)),
    "With dropout on": lambda m, x: between_examples(stream(m, x, training=True)),
    "Between all tokens": lambda m, x: between_tokens(stream(m, x)),
    "In bfloat16": lambda m, x: between_examples(stream(m, x, bfloat16=True)),
    "Four batches of one": lambda m, x: between_examples(*(stream(m, r) for r in x[:4, None])),
    "Padded, with the mask": lambda m, x: padded(m, x, is_masked=True),
    "Padded, without it": lambda m, x: padded(m, x, is_masked=False),
}


def main():
    prepare_process()
    sound = trained_bert(2e-3)
    problems = {"Sound": sound, "Collapsed": trained_bert(2e-2), "Blind": without_tokens(sound)}
    tokens = sound.batch(torch.Generator().manual_seed(0), True)[:, :-1]
    print("| |", " | ".join(f"{name} (gain {gain(p):.2f})" for name, p in problems.items()), "|")
    for name, measure in DEFINITIONS.items():
        values = (f"{measure(problem.model, tokens):.0e}" for problem in problems.values())
        print(f"| {name} |", " | ".join(values), "|")


if __name__ == "__main__":
    main()
