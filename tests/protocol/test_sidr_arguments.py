"""What `ferrule.sidr` does before it needs a device."""

import subprocess
import sys

import pytest

import ferrule
from ferrule import sidr
from ferrule.sidr import aio

HERE = "127.0.0.1:9"


def test_both_fronts_have_the_same_names():
    assert sidr.__all__ == aio.__all__


@pytest.mark.parametrize(
    ("use", "kind"),
    [
        (lambda: sidr.Client().irequest(HERE, bytes(179)), ferrule.MessageTooLarge),
        (lambda: sidr.Client().irequest(HERE, "text"), TypeError),
        (lambda: sidr.Client().irequest(f"tcp://{HERE}"), ValueError),
        (lambda: sidr.Client(0), ValueError),
        (lambda: sidr.Client(source=HERE), ValueError),
        (lambda: sidr.listen(HERE, backlog=0), ValueError),
        (lambda: sidr.Messenger(HERE, 0), ValueError),
        (lambda: sidr.Messenger(HERE, retries=-1), ValueError),
        (lambda: sidr.Messenger(HERE, retry_timeout=0), ValueError),
    ],
)
def test_bad_argument_raises_at_once(use, kind):
    with pytest.raises(kind):
        use()


def test_it_imports_without_rdma_core_and_says_what_is_missing_on_use():
    program = f"""
import sys
sys.modules["ferrule._transports.rdma.cm"] = sys.modules["ferrule._transports.rdma.verbs"] = None
import ferrule.sidr as sidr, ferrule.sidr.aio
for use in (sidr.listen, sidr.Messenger, sidr.Client().request):
    try:
        use("{HERE}")
    except ferrule.TransportUnavailable as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.count("RDMA is not available") == 3
