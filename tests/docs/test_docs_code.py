"""Every Python block in the README and the manual is a program, and it runs.

A block that listens on a fixed port and dials nobody is a server. It stays up for the blocks after
it on its page. Each fixed address becomes a free port on loopback. A page or an example that needs
more, such as RDMA, is left to the test elsewhere that names it.
"""

import contextlib
import re
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ferrule._cli import arguments
from tests.dask import namespace
from tests.docs.pages import PAGES, ROOT, blocks, name_of

FIXED_ADDRESS = re.compile(r'"((?:\w+://)?)(?:[\w.-]+|\[[\w:]+\]):([1-9]\d*)"')
OTHER_TESTS = "".join(
    path.read_text()
    for path in (ROOT / "tests").rglob("*.py")
    if path.parent.name not in ("docs", "package")
)
OUR_PAGES = [
    page
    for page in PAGES
    if blocks(page, "python") and (page.parent == ROOT or page.name not in OTHER_TESTS)
]


def reserve_port(stack):
    """While this socket is bound the kernel gives the port to nobody, but a server may name it."""
    sock = stack.enter_context(socket.socket())
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(("127.0.0.1", 0))
    return sock.getsockname()[1]


def wait_until_listening(server, port):
    """Dialing to find out would use up a server that takes one client."""
    while f"0100007F:{port:04X} 00000000:0000 0A" not in Path("/proc/net/tcp").read_text():
        assert server.poll() is None, server.stderr.read()
        time.sleep(0.02)


def command_for(program):
    """Dask takes fixed ports and may aim a socket at a public address, so it gets a namespace."""
    if "from distributed import" not in program.read_text():
        return [sys.executable, program]
    if package := namespace.missing_package():
        pytest.skip(f"needs the Debian package {package}")
    return namespace.isolated(sys.executable, program)


@pytest.mark.parametrize("page", OUR_PAGES, ids=name_of)
def test_the_programs_on_a_page_run(page, tmp_path):
    ports, servers = {}, []
    with contextlib.ExitStack() as stack:
        for number, code in enumerate(blocks(page, "python")):
            named = [port for _, port in FIXED_ADDRESS.findall(code)]
            ports.update({port: reserve_port(stack) for port in set(named) - set(ports)})
            program = tmp_path / f"block_{number}.py"
            program.write_text(
                FIXED_ADDRESS.sub(lambda match: f'"{match[1]}127.0.0.1:{ports[match[2]]}"', code)
            )
            process = stack.enter_context(
                subprocess.Popen(
                    command_for(program), cwd=tmp_path, stderr=subprocess.PIPE, text=True
                )
            )
            stack.callback(process.kill)
            if named and "listen(" in code and "connect(" not in code:
                wait_until_listening(process, ports[named[0]])
                servers.append(process)
            else:
                assert (process.stderr.read(), process.wait()) == ("", 0), code
        for server in servers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                assert server.wait(0.5) == 0, server.stderr.read()
            server.kill()
            assert server.stderr.read() == ""


def test_the_workers_example_runs():
    output = subprocess.check_output([sys.executable, ROOT / "examples/workers.py"], text=True)
    assert output == "3 workers hashed 20 blocks over shm\n"


def test_every_example_has_a_test():
    names = {path.name for path in (ROOT / "examples").glob("*.py")} - {"workers.py"}
    assert not {name for name in names if name not in OTHER_TESTS}


def shell_commands(program):
    lines = (line for page in PAGES for code in blocks(page, "sh") for line in code.splitlines())
    for line in lines:
        if found := re.match(rf"(?:\S*/|python3? -m )?{program} ([^|&>]*)", line):
            yield shlex.split(found[1], comments=True)


def test_the_ferrule_commands_in_the_manual_are_valid():
    commands = [arguments.parse(words).command for words in shell_commands("ferrule")]
    assert set(commands) == {"info", "serve", "ping", "bench"}


def test_the_make_targets_in_the_manual_exist():
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    named = {words[0] for words in shell_commands("make")}
    named |= {name for page in PAGES for name in re.findall(r"`make ([\w-]+)", page.read_text())}
    assert "demo" in named
    assert named <= targets


@pytest.mark.parametrize("command", ["info", "serve", "ping", "bench"])
def test_every_option_of_the_command_is_in_the_manual(command, capsys):
    with pytest.raises(SystemExit):
        arguments.parse([command, "--help"])
    options = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    page = (ROOT / "docs/command-line.md").read_text()
    assert "--json" in options
    assert not {option for option in options if f"`{option}" not in page}
