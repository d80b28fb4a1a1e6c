import re

import pytest

from tests.rdma.guest.support import A
from tests.rdma.harness import ROOT


@pytest.mark.provider("rxe")
def test_examples_in_the_manual_run():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/sidr.md").read_text(), re.DOTALL)
    assert len(examples) == 3
    for example in examples:
        exec(example, {"HOST": A})
