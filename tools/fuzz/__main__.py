"""Fuzzes ferrule's parsers with atheris. `make fuzz` runs it against the sanitized build.

    make fuzz ARGS="--seconds 300 frames ring"

What each target has learnt stays in build/fuzz/TARGET, and an input that fails lands beside it.
To run such an input again, give its path with --replay.
"""

import argparse
import ctypes
import os
import subprocess
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ferrule"]):
    from tools.fuzz.targets import TARGETS

FOLDER = Path("build/fuzz")


def follow_compiled_code():
    if "FERRULE_SANITIZED" not in os.environ:
        return
    counters = ctypes.CDLL(os.environ["FERRULE_SANITIZED"] + "/coverage.so")
    fuzzer = ctypes.CDLL(str(next(Path(atheris.__file__).parent.glob("core_with_libfuzzer*.so"))))
    count = ctypes.c_size_t.in_dll(counters, "ferrule_edge_count").value
    for function, name, size in [
        ("__sanitizer_cov_8bit_counters_init", "ferrule_edges", count),
        ("__sanitizer_cov_pcs_init", "ferrule_edge_table", 16 * count),
    ]:
        start = ctypes.addressof(ctypes.c_char.in_dll(counters, name))
        fuzzer[function](ctypes.c_void_p(start), ctypes.c_void_p(start + size))


def fuzz(name, seconds):
    target, seeds = TARGETS[name]
    corpus = FOLDER / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    follow_compiled_code()
    options = [f"-max_total_time={seconds}", f"-artifact_prefix={corpus}-", "-max_len=2048"]
    atheris.Setup([sys.argv[0], *options, "-print_final_stats=1", str(corpus)], target)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", help=f"some of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--seconds", type=int, default=180, help="for each target")
    parser.add_argument("--replay", type=Path)
    arguments = parser.parse_args()
    names = arguments.targets or list(TARGETS)
    if unknown := set(names) - set(TARGETS):
        parser.error(f"there is no target {unknown.pop()}")
    if arguments.replay:
        return TARGETS[names[0]][0](arguments.replay.read_bytes())
    if len(names) == 1:
        return fuzz(names[0], arguments.seconds)
    command = [sys.executable, "-m", "tools.fuzz", f"--seconds={arguments.seconds}"]
    failed = [name for name in names if subprocess.run([*command, name], check=False).returncode]
    return f"these targets failed: {', '.join(failed)}" if failed else 0


sys.exit(main())
