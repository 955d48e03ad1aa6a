"""The watcher on BERT-base and GPT-2 at their real size, each trained on for the truth.

    python benchmarks/watch_real_size.py

It judges the stored numbers. With another --out it downloads pretrained BERT, trains for about 25
minutes on one core, and goes on from where it was.
"""

import argparse
from pathlib import Path

import transformers
from watch_families import VOCAB, fine_tuning, language
from watch_runs import Case, as_steps, judged, trained


def fresh(kind, **fields):
    """The library's default shape: 12 blocks of width 768, with dropout."""
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCAB, use_cache=False, **fields)
    return language(transformers.AutoModelForCausalLM.from_config(config), rows=4)


BUILDS = {
    "BERT-base decoder": lambda *_: fresh("bert", is_decoder=True),
    "GPT-2": lambda *_: fresh("gpt2"),
    "Pretrained BERT": lambda dropout, _: fine_tuning("google-bert/bert-base-uncased", dropout, 8),
}
CASES = [
    *(Case("BERT-base decoder", "post", lr, 0, 0.1, 64) for lr in (1e-3, 2e-4)),
    # Each has a long plateau, and has not left it when a schedule of 160 steps has decayed.
    Case("BERT-base decoder", "post", 5e-5, 0, 0.1, 480),
    Case("GPT-2", "pre", 1e-3, 0, 0.1, 480),
    *(Case("Pretrained BERT", "post", lr, 0, 0.1, 160) for lr in (1e-3, 3e-5)),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "raw/watch-real-size")
    folder = parser.parse_args().out
    print("| Model | Rate | Steps | Loss at 48 | Findings | Last status | Gain |")
    for case in CASES:
        run = trained(BUILDS[case.family], case, folder, replays=False)
        judge, loss = judged(run), next(s.reading.loss for s in as_steps(run) if s.step == 48)
        findings = ", ".join(f"{each.code} at {each.step}" for each in judge.findings) or "none"
        row = [case.family, case.lr, case.steps, f"{loss:.2f}", findings, judge.status]
        print("|", " | ".join(map(str, row)), f"| {run['gain']:.2f} |", flush=True)


if __name__ == "__main__":
    main()
