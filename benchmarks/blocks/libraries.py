"""How each library moves a batch. `move` returns something true if it failed."""

import mmap
import os
import socket
import threading
from typing import ClassVar

import numpy as np

import ferrule
from benchmarks.blocks.side import POOL, Side


class Ferrule(Side):
    def offer(self):
        self.listener = ferrule.listen(f"{self.transport}://127.0.0.1:0")
        return str(self.listener.address)

    def admit(self):
        self.connection = self.listener.accept(timeout=30)
        self.region = self.connection.expose(self.pool, writable=True)
        self.connection.send(self.region.key)

    def join(self, address):
        self.connection = ferrule.connect(address)
        self.key = self.connection.recv(timeout=30)

    def move(self, writing, offsets, at, size):
        if writing:
            self.connection.put_many(self.key, offsets, size, data=self.pool, at=at)
        else:
            self.connection.get_many(self.key, offsets, size, into=self.pool, at=at)


class Nixl(Side):
    """As vLLM calls it: a table of all blocks made once, then indices into it."""

    needs = "nixl-cu12"
    parameters: ClassVar = {}
    caller_has_thread = True

    def start(self, name, thread):
        os.environ.update(NIXL_LOG_LEVEL="FATAL", UCX_LOG_LEVEL="fatal", UCX_NET_DEVICES="lo")
        os.environ.pop("NIXL_ETCD_ENDPOINTS", None)
        if self.transport == "tcp":
            os.environ["UCX_TLS"] = "tcp"
        from nixl_cu12._api import nixl_agent, nixl_agent_config

        self.agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=thread, backends=[]))
        self.agent.create_backend("UCX", self.parameters)
        self.agent.register_memory([(self.base, POOL, 0, "")], "DRAM")

    def offer(self):
        self.start("owner", True)
        return self.agent.get_agent_metadata(), self.base

    def join(self, offer):
        self.start("caller", self.caller_has_thread)
        self.owner, self.far = self.agent.add_remote_agent(offer[0]), offer[1]

    def prepare(self, size):
        def table(name, base):
            rows = np.zeros((POOL // size, 3), np.uint64)
            rows[:, 0], rows[:, 1] = base + np.arange(0, POOL, size), size
            return self.agent.prep_xfer_dlist(name, rows, "DRAM")

        self.tables = table("NIXL_INIT_AGENT", self.base), table(self.owner, self.far)

    def move(self, writing, offsets, at, size):
        near, far = (at // size).astype(np.int32), (offsets // size).astype(np.int32)
        verb = "WRITE" if writing else "READ"
        handle = self.agent.make_prepped_xfer(verb, self.tables[0], near, self.tables[1], far)
        state = self.agent.transfer(handle)
        while state == "PROC":  # the pair is killed if this takes too long
            state = self.agent.check_xfer_state(handle)
        handle.release()
        return None if state == "DONE" else state


class TunedNixl(Nixl):
    """No second polling thread in the caller, and no detection of dead peers."""

    parameters: ClassVar = {"ucx_error_handling_mode": "none"}
    caller_has_thread = False


class Mooncake(Side):
    """As SGLang calls it: three lists. Without RDMA it uses TCP, even within one host."""

    needs = "mooncake-transfer-engine-non-cuda"

    def offer(self):
        os.environ.update(MC_LOG_LEVEL="ERROR", MC_FORCE_TCP="1")
        # Release 0.3.13 fails a batch of over 2,048 blocks without this.
        os.environ["MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER"] = "65535"
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        if self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""):
            raise OSError("it did not start")
        if self.engine.register_memory(self.base, POOL):
            raise OSError("it did not register the pool")
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.base

    def join(self, offer):
        self.offer()
        self.owner, self.far = offer

    def move(self, writing, offsets, at, size):
        lists = (self.base + at).tolist(), (self.far + offsets).tolist(), [size] * len(at)
        if writing:
            return self.engine.batch_transfer_sync_write(self.owner, *lists)
        return self.engine.batch_transfer_sync_read(self.owner, *lists)


class Memcpy(Side):
    """A ceiling: the caller maps the owner's pool, and copies on one core."""

    transports = ("shm",)

    def offer(self):
        memory = os.memfd_create("pool")
        os.ftruncate(memory, POOL)
        self.pool = np.frombuffer(mmap.mmap(memory, POOL), np.uint8)
        return f"/proc/{os.getpid()}/fd/{memory}"

    def join(self, path):
        self.far = np.frombuffer(mmap.mmap(os.open(path, os.O_RDWR), POOL), np.uint8)
        self.far[:: mmap.PAGESIZE] = 0

    def move(self, writing, offsets, at, size):
        ends = (self.far, offsets, self.pool, at) if writing else (self.pool, at, self.far, offsets)
        return self.native("copy", *ends, len(at), size)


class ProcessVm(Side):
    """A ceiling: process_vm_readv or _writev with 1,024 pieces a call, on one core."""

    transports = ("shm",)

    def offer(self):
        return os.getpid(), self.base

    def join(self, offer):
        self.pid, self.far = offer

    def move(self, writing, offsets, at, size):
        ends = self.pool, at, self.far, offsets
        return self.native("copy_across", self.pid, *ends, len(at), size, writing)


class Socket(Side):
    """A ceiling: one TCP stream, gathered and scattered 1 MiB a call, served without the GIL."""

    transports = ("tcp",)

    def adopt(self, sock):
        self.sock = sock
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def offer(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        return self.listener.getsockname()

    def admit(self):
        self.adopt(self.listener.accept()[0])
        arguments = "serve", self.sock.fileno(), self.pool
        threading.Thread(target=self.native, args=arguments, daemon=True).start()

    def join(self, address):
        self.adopt(socket.create_connection(address))

    def move(self, writing, offsets, at, size):
        fd = self.sock.fileno()
        return self.native("ask", fd, self.pool, at, offsets, len(at), size, writing)


PEERS = {
    "ferrule": Ferrule,
    "nixl": Nixl,
    "nixl-tuned": TunedNixl,
    "mooncake": Mooncake,
    "process_vm": ProcessVm,
    "socket": Socket,
    "memcpy": Memcpy,
}
