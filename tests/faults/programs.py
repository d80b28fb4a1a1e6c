"""Whole programs, run from a file as a user would run them."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import ferrule
from tests.faults.kit import PATIENCE


@contextlib.contextmanager
def running(folder, source, *arguments):
    """Yields the process, whose output is piped. Its children are killed with it."""
    (path := folder / "program.py").write_text(textwrap.dedent(source))
    with subprocess.Popen(
        [sys.executable, path, *map(str, arguments)],
        cwd=folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def read_to_the_end(connection):
    """The messages, then None for a clean end, or else the reason for the loss."""
    messages = []
    try:
        while True:
            messages.append(connection.recv(timeout=PATIENCE))
    except ferrule.Closed:
        return messages, None
    except ferrule.PeerLost as error:
        return messages, error.reason
