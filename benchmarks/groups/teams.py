"""The processes of one library on one transport."""

import contextlib
import json
import os
import socket
import subprocess
import sys

from benchmarks.running import QUIET, ROOT

PATIENCE = 120


def commands(name, transport, ranks, folder):
    program = [sys.executable, "-m", "benchmarks.groups.rank", name, folder, str(ranks)]
    if name != "mpi4py":
        return [[*program, str(rank)] for rank in range(ranks)]
    settings = {
        "pml": "ob1",
        "btl": "self,tcp" if transport == "tcp" else "self,sm",
        "btl_tcp_if_include": "lo",
        "mpi_yield_when_idle": str(int(ranks > len(os.sched_getaffinity(0)))),
    }
    launcher = [f"{sys.prefix}/bin/mpiexec", "--allow-run-as-root", "--oversubscribe"]
    launcher += [word for pair in settings.items() for word in ("--mca", *pair)]
    return [[*launcher, "--bind-to", "none", "-n", str(ranks), *program]]


class Team(contextlib.ExitStack):
    def __init__(self, name, transport, ranks, folder):
        super().__init__()
        self.name, self.transport, self.ranks, self.links = name, transport, ranks, []
        environment = os.environ | QUIET | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        environment["FERRULE_TRANSPORTS"] = transport
        os.mkdir(folder)
        self.callback(self.reap)
        self.listener = self.enter_context(socket.socket(socket.AF_UNIX))
        self.listener.bind(f"{folder}/control")
        self.listener.listen()
        self.listener.settimeout(PATIENCE)
        self.processes = [
            subprocess.Popen(command, env=environment, cwd=ROOT, stdin=subprocess.DEVNULL)
            for command in commands(name, transport, ranks, folder)
        ]

    def turn(self, case, count):
        """The slowest rank's mean time for one call, or None if the library lacks the case."""
        while len(self.links) < self.ranks:
            link = self.enter_context(self.listener.accept()[0])
            link.settimeout(PATIENCE)
            self.links.append((link, self.enter_context(link.makefile())))
        for link, _ in self.links:
            link.sendall(json.dumps([case, count]).encode() + b"\n")
        lines = [reader.readline() for _, reader in self.links]
        if not all(lines):
            raise SystemExit(f"a rank of {self.name} over {self.transport} ended during {case}")
        seconds = [json.loads(line) for line in lines]
        return None if None in seconds else max(seconds)

    def reap(self):
        for process in self.processes:
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.terminate()
                process.wait()
