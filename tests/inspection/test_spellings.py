import pytest
from inspection.spellings import CASES

import normlab

# True, though the labels did not ask for them.
ALSO_FOUND = {"batch-norm": {"norm-mixes-positions"}} | {
    name: {"mask-leaks"} for name in ("wrong-axis", "flattened-norm", "group-norm-over-time")
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_spelling(name):
    case = CASES[name]
    result = normlab.inspect(*case.build())
    assert (result.placement, result.norm, result.qk_norm, result.final_norm) == case[1:5]
    codes = {finding["code"] for finding in result.findings}
    assert codes >= case.findings
    assert codes - case.findings - {"no-gradient", "zero-gradient"} == ALSO_FOUND.get(name, set())
