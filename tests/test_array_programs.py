import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PUBLISHED = "".join(
    f"version {version}: {readers} of 2 readers have the trainer's loss\n"
    for version, readers in enumerate([2, 1, 2, 2], 1)
)
DECODED = "".join(
    f"request {request}: {blocks} blocks, the same as a local prefill\n"
    for request, blocks in enumerate([104, 24, 160, 8, 80, 208])
)


@pytest.mark.parametrize(
    ("example", "output"),
    [
        ("publish_weights.py", PUBLISHED),
        ("prefill_decode.py", DECODED),
    ],
    ids=["weights", "blocks"],
)
def test_example_prints_its_result(example, output):
    command = [sys.executable, ROOT / "examples" / example]
    run = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert (run.returncode, run.stdout, run.stderr) == (0, output, "")


@pytest.mark.parametrize("page", ["arrays.md", "blocks.md"])
def test_page_runs_from_top_to_bottom(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    subprocess.run([sys.executable, "-c", "\n".join(blocks)], check=True, timeout=100)


def test_bytes_move_without_numpy():
    program = """if True:
        import sys, threading
        sys.modules["numpy"] = None
        import ferrule
        with ferrule.listen("127.0.0.1:0") as listener:
            threading.Thread(target=lambda: listener.accept().send(b"hi")).start()
            print(ferrule.connect(listener.address).recv().decode())
    """
    assert subprocess.check_output([sys.executable, "-c", program], timeout=100) == b"hi\n"
