import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ferrule
from ferrule._cli import main, output
from tests.cli import command


def test_the_installed_script_prints_the_version():
    script = Path(sys.executable).with_name("ferrule")
    assert subprocess.check_output([script, "--version"], text=True).split() == [
        "ferrule",
        ferrule.__version__,
    ]


@pytest.mark.parametrize("words", ["", "info", "serve", "ping", "bench"])
def test_help_explains_addresses_and_exit_statuses(words, capsys):
    with pytest.raises(SystemExit) as ended:
        main([*words.split(), "--help"])
    text = capsys.readouterr().out
    assert ended.value.code == 0
    assert text.startswith(f"usage: ferrule {words}")
    assert "rdma://" in text
    assert "Exit status" in text


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("", "COMMAND"),
        ("pong", "invalid choice"),
        ("ping", "ADDRESS"),
        ("ping localhost", "has no port"),
        ("ping udp://127.0.0.1:1", "scheme"),
        ("bench udp://127.0.0.1:1", "scheme"),
        ("serve :0", "has no host"),
        ("ping tcp://127.0.0.1:1 -t shm", "demands tcp"),
        ("ping 127.0.0.1:1 -c 0", "not a count"),
        ("ping 127.0.0.1:1 -s 0", "not a size"),
        ("bench --sizes 8,65M", "'65M' is not a size"),
        ("bench --duration nan", "not a positive number"),
        ("bench --timeout soon", "not a positive number"),
        ("ping 127.0.0.1:1 --secret hunter2", "unrecognized arguments"),
        ("ping 127.0.0.1:1 --secret-file /no/such/file", "No such file"),
        ("ping 127.0.0.1:1 --secret-file /dev/null", "it is empty"),
    ],
)
def test_bad_usage_gets_one_line_and_status_2(words, complaint, capsys):
    assert main(words.split()) == 2
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert complaint in line
    assert not printed.out


@pytest.mark.parametrize("words", ["--json ping nowhere", "ping nowhere --json"])
def test_a_failure_is_json_too_when_asked(words, capsys):
    assert main(words.split()) == 2
    answer = json.loads(capsys.readouterr().out)
    assert answer["step"] == "connecting"
    assert "has no port" in answer["error"]


def test_a_reader_that_has_left_causes_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    words = ["bench", "-t", "tcp", "--sizes", "8", *command.QUICKLY]
    with command.started(*words, stdout=writing) as bench:
        os.close(writing)
        assert (bench.stderr.read(), bench.wait()) == ("", 141)


def test_units_never_round_up_to_a_thousand():
    times = [0.5e-6, 9.996e-6, 999.4e-6, 999.6e-6, 1234]
    expected = ["0.50 us", "10.0 us", "999 us", "1.00 ms", "1234 s"]
    assert list(map(output.time_text, times)) == expected
    assert output.bandwidth_text(12.34e9) == "12.3 GB/s"
    assert list(map(output.size_text, [0, 1000, 4096, 64 << 20])) == [
        "0 B",
        "1000 B",
        "4 KiB",
        "64 MiB",
    ]
