import importlib.util

import pytest

_NEEDS_DEEPSPEED = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs the zero3 extra")


# On a CPU, DeepSpeed compiles an operator the first time that it runs on a machine.
@pytest.fixture(scope="module", params=["fsdp", pytest.param("zero3", marks=[pytest.mark.full, _NEEDS_DEEPSPEED])])
def strategy(request):
    return request.param
