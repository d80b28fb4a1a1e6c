"""A scheduler and three workers over two network namespaces, started as a user would."""

import contextlib
import os
import subprocess
import sys
import tempfile

from distributed import Client

from tests.dask.namespace import NEAR

PATIENCE = 100


class Cluster(contextlib.ExitStack):
    """`far` is what `namespace.second_host` yields. Workers are named "near..." or "far..."."""

    def __init__(self, scheme, far, port=8786):
        super().__init__()
        self.scheme, self.far, self.port = scheme, far, port
        self.address = f"{scheme}://{NEAR}:{port}"
        self.workers = {}

    def start(self):
        self._folder = self.enter_context(tempfile.TemporaryDirectory())
        place = f"--protocol {self.scheme} --host {NEAR} --port {self.port}"
        self._run([], f"scheduler {place} --dashboard-address 127.0.0.1:0")
        for name in ("near-1", "near-2", "far"):
            self.add_worker(name)
        self.client = self.enter_context(
            Client(self.address, timeout=PATIENCE, set_as_default=False)
        )
        self.client.wait_for_workers(3, timeout=PATIENCE)
        return self

    def add_worker(self, name):
        """It is given no host, and has to find the one that faces the scheduler."""
        options = f"--name {name} --nthreads 1 --no-nanny --dashboard-address 127.0.0.1:0"
        prefix = self.far if name.startswith("far") else []
        self.workers[name] = self._run(prefix, f"worker {self.address} {options}")

    def _run(self, prefix, arguments):
        environment = {
            "DASK_TEMPORARY_DIRECTORY": self._folder,
            "DASK_LOGGING__DISTRIBUTED": "error",
            "PYTHONWARNINGS": "ignore::RuntimeWarning",  # that there is no route to the internet
        }
        command = [*prefix, sys.executable, "-m", "dask", *arguments.split(), "--no-dashboard"]
        process = self.enter_context(subprocess.Popen(command, env=os.environ | environment))
        self.callback(process.kill)
        return process
