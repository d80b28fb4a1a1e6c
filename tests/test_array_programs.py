import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("example", "output"),
    [
        ("parameter_server.py", "learned [2.0, -3.0, 0.5]\n"),
        ("cache_blocks.py", "pulled blocks full of [3, 41, 7, 63]\n"),
    ],
)
def test_example_prints_its_result(example, output):
    command = [sys.executable, ROOT / "examples" / example]
    run = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert (run.returncode, run.stdout, run.stderr) == (0, output, "")


def test_page_on_arrays_runs_from_top_to_bottom():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/arrays.md").read_text(), re.DOTALL)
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
