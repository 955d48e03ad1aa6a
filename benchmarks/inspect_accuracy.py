"""How often does `inspect` read other people's models right?

    pip install --no-deps timm==1.0.32 vit-pytorch==1.26.14 monai==1.6.2
    pip install ".[benchmarks]" diffusers==0.43.0
    # and what the last files in inspect_cases name
    python benchmarks/inspect_accuracy.py [--lot fifth_lot]

A reading is right if its placement, block count, QK-norm and final norm all are, and it reports no
fault that the model lacks. A file in inspect_cases is held out for its first reading, and the rules
are fitted to it afterwards. To judge a change, add a new lot, and name it with --lot.
"""

import argparse
import importlib
import warnings
from collections import Counter
from pathlib import Path

import torch

import normlab


def outcome(case, model):
    try:
        result = normlab.inspect(model, case.inputs())
    except Exception as error:
        return "crash", repr(error)
    counted = {each["block"] for each in result.sublayers if each["counted"]} - {0}
    read = vars(result) | {"blocks": len(counted)}
    fields = ("placement", "blocks", "qk_norm", "final_norm")
    wrong = [f"{n} {read[n]}, not {vars(case)[n]}" for n in fields if read[n] != vars(case)[n]]
    false_faults, missed = set(result.faults) - case.faults, case.faults - set(result.faults)
    if result.placement == "unknown" != case.placement and not false_faults:
        return "unknown", result.finding
    if wrong or false_faults:
        return "wrong", [*wrong, *false_faults]
    return ("right, but missed a fault", sorted(missed)) if missed else ("right", "")


def takes_made_up_inputs(model):
    try:
        normlab.inspect(model)
    except normlab.InputError:
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lot", default="[a-z]*", help="a file in inspect_cases")
    parser.add_argument("--only", default="", help="a part of the models' names")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    paths = sorted(Path(__file__).parent.glob(f"inspect_cases/{options.lot}.py"))
    files = [importlib.import_module(f"inspect_cases.{path.stem}") for path in paths]
    tally = Counter()
    for case in (case for file in files for case in file.CASES if options.only in case.name):
        torch.manual_seed(0)
        model = case.build()
        verdict, detail = outcome(case, model)
        is_made_up = takes_made_up_inputs(model)
        tally.update([verdict, "models", *["ran on made-up inputs"] * is_made_up])
        if verdict != "right" or not is_made_up:
            print(case.name, verdict, detail or "", "needs inputs" * (not is_made_up), flush=True)
    print(dict(tally))


if __name__ == "__main__":
    main()
