import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[1] / "examples/demo.py"


def test_the_demo_moves_weights_and_blocks_and_sums_through_a_death():
    run = subprocess.run([sys.executable, DEMO], capture_output=True, text=True, check=False)
    assert (run.returncode, run.stderr) == (0, "")
    weights, blocks, _, *steps = map(str.strip, run.stdout.splitlines())
    assert weights.startswith("Weights: 36 arrays, 63 MB, updated in place over shm")
    assert blocks.startswith("Blocks: 1536 scattered pages")
    assert steps == [
        *(f"step {step}: 4 members, sum 1111" for step in (1, 2)),
        "rank 2 was killed; 3 members go on",
        *(f"step {step}: 3 members, sum 1011" for step in (3, 4, 5, 6)),
    ]
