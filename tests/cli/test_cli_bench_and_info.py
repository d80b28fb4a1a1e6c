import contextlib
import os
import pty
import re
import resource
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ferrule
from ferrule._cli import info, main
from ferrule._cli.service import WELCOME
from tests.cli import command

TRANSPORTS = {"shm", "rdma", "tcp"}


def test_bench_alone_covers_every_transport_from_8_bytes_to_64_mib():
    report = command.report("bench", *command.QUICKLY)
    measured = {result["transport"] for result in report["results"]}
    assert measured >= {"shm", "tcp"}
    assert set(report["missing"]) == TRANSPORTS - measured
    for transport in measured:
        sizes = [row["size"] for row in report["results"] if row["transport"] == transport]
        assert (sizes[0], sizes[-1]) == (8, 64 << 20)
    for result in report["results"]:
        assert result["latency_seconds"] > 0
        assert result["bytes_per_second"] == result["messages_per_second"] * result["size"] > 0


def test_bench_of_a_server_prints_a_table_and_why_a_transport_is_missing():
    with command.serving("--transport", "tcp") as server:
        done = command.run("bench", server.address, "--sizes", "1M,8", *command.QUICKLY)
    lines = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (0, "")
    assert lines[0].split() == ["transport", "size", "latency", "bandwidth", "messages/s"]
    for line, size in zip(lines[1:3], ["8 B", "1 MiB"], strict=True):
        assert re.fullmatch(rf"tcp +{size} +[0-9.]+ [um]?s +[0-9.]+ [kMG]B/s +[0-9,]+", line)
    assert re.fullmatch("shm is missing: .*at the server.*", lines[-2])


def test_bench_checks_what_the_sink_received():
    words = ["--sizes", "1M", "--duration", "1e-9", "-t", "tcp"]
    with ferrule.listen("127.0.0.1:0") as listener, ThreadPoolExecutor() as pool:
        line = pool.submit(command.failure, 1, "bench", listener.address, *words)
        echo, sink = (listener.next_request(timeout=60).accept(WELCOME) for _ in range(2))
        for _ in range(2):
            echo.send(echo.recv(timeout=60))
        size = len(sink.recv(timeout=60))
        sink.send(struct.pack("<Q", size))
        sink.send(bytes(8))
        assert "1 MiB over tcp" in line.result()
        assert "received other bytes" in line.result()


def test_a_terminal_gets_a_progress_bar_that_is_then_erased():
    ours, theirs = pty.openpty()
    words = ["bench", "-t", "tcp", "--sizes", "8,64", *command.QUICKLY]
    with command.started(*words, stderr=theirs) as bench, open(ours, "rb", 0) as terminal:
        os.close(theirs)
        drawn = b""
        with contextlib.suppress(OSError):  # how a terminal says that its other end has closed
            while piece := terminal.read(4096):
                drawn += piece
        assert bench.wait() == 0
    assert re.search(rb"\[#{15} {15}\]  50%  tcp, 64 B", drawn)
    assert drawn.endswith(b"\r\x1b[K")


def children_of(parent):
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{parent}\n" in status.read_text(errors="replace"):
                yield int(status.parent.name)


def test_the_second_process_ends_even_if_bench_is_killed():
    with command.started("-v", "bench", "-t", "tcp", "--duration", 60) as bench:
        next(line for line in bench.stderr if "connected over tcp" in line)
        (child,) = children_of(bench.pid)
        bench.kill()
    deadline = time.monotonic() + 60
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        while b"(zombie)" not in Path(f"/proc/{child}/status").read_bytes():
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_second_process_that_crashes_is_quoted(tmp_path):
    script = "import sys\nif 'serve' in sys.orig_argv: import ferrule; del ferrule.listen\n"
    (tmp_path / "sitecustomize.py").write_text(script)
    line = command.failure(1, "bench", PYTHONPATH=str(tmp_path))
    assert line.startswith("ferrule: starting a second process: AttributeError")


def test_info_tries_each_transport_and_gives_the_limits():
    report = command.report("info")
    assert set(report["transports"]) == TRANSPORTS
    assert report["transports"]["shm"]["usable"]
    assert report["transports"]["tcp"]["usable"]
    if not report["rdma_devices"]:
        assert not report["transports"]["rdma"]["usable"]
        assert "rdma link add" in report["transports"]["rdma"]["reason"]
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    assert report["locked_memory_limit"] == (None if limit == resource.RLIM_INFINITY else limit)
    copy = report["cross_process_copy"]
    assert copy["allowed"] == (copy["reason"] is None)


@pytest.mark.unsanitized
def test_info_notices_when_cross_process_copy_is_refused(tmp_path):
    source, library = tmp_path / "refuse.c", tmp_path / "refuse.so"
    source.write_text(
        "#include <errno.h>\n"
        "long process_vm_readv(void) { errno = EPERM; return -1; }\n"
        "long process_vm_writev(void) { errno = EPERM; return -1; }\n"
    )
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    text = command.run("info", LD_PRELOAD=str(library)).stdout
    assert "shm   usable" in text
    assert re.search("Cross-process copy: refused: .*two copies; .*(ptrace_scope|SYS_PTRACE)", text)


def test_info_describes_an_adapter(monkeypatch, capsys):
    port = {"number": 1, "state": "active", "link_layer": "InfiniBand", "rate": "100 Gb/sec"}
    port |= {"interfaces": [], "addresses": ["fe80::1"]}
    device = {"name": "mlx5_0", "software": False, "ports": [port]}
    device["abilities"] = {"iwarp": False, "xrc": True, "max_read_depth": 16}
    monkeypatch.setattr(info.rdma, "devices", lambda: [device])
    assert main(["info"]) == 0
    assert (
        "  mlx5_0 (hardware)\n"
        "    port 1: active, InfiniBand, 100 Gb/sec\n"
        "      addresses: fe80::1\n"
        "    abilities: xrc, max_read_depth 16\n"
    ) in capsys.readouterr().out


def test_bench_measures_the_transports_that_the_environment_names():
    report = command.report("bench", "--sizes", 8, *command.QUICKLY, FERRULE_TRANSPORTS="tcp")
    assert [row["transport"] for row in report["results"]] == ["tcp"]
    assert "FERRULE_TRANSPORTS" in command.failure(2, "bench", FERRULE_TRANSPORTS="udp")
