import subprocess
import sys

# What conda's Python lacks, since it is built for glibc 2.17.
PROGRAM = """
import fcntl, os, re

for module in (os, fcntl):
    for name in dir(module):
        if re.match("memfd_create|MFD_|pidfd_open|F_.*SEAL", name):
            delattr(module, name)

import ferrule

with ferrule.Node("shm://127.0.0.1:0") as node:
    node.connect(node.address).send(b"hello")
    connection = node.accept()
    print(connection.transport, connection.recv().decode())
"""


def test_shared_memory_works_in_a_python_without_memfd_create():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "shm hello\n"
