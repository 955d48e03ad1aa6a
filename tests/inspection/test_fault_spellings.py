import pytest
import torch
from inspection import fault_spellings

import normlab

pytestmark = pytest.mark.slow

CODES = {code for code, _ in fault_spellings.FAULTS.values()}


def found(build, *arguments):
    torch.manual_seed(0)
    findings = normlab.inspect(lambda: build(*arguments)).findings
    return {each["code"]: each["message"] for each in findings if each["code"] in CODES}


@pytest.mark.parametrize("name", fault_spellings.FAULTS)
def test_a_fault_is_found_with_a_line_of_its_own_file(name):
    code, build = fault_spellings.FAULTS[name]
    assert f"{fault_spellings.__file__}:" in found(build, True)[code]


@pytest.mark.parametrize("name", fault_spellings.FAULTS)
def test_its_twin_is_sound(name):
    assert found(fault_spellings.FAULTS[name][1], False) == {}


@pytest.mark.parametrize("name", fault_spellings.SOUND)
def test_a_look_alike_is_sound(name):
    assert found(fault_spellings.SOUND[name]) == {}
