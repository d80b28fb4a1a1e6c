"""The four XRC objects, imitated for devices that have none.

Sending and target queue pairs are real reliable connected ones, which the kernel connects. A send
carries the number of its receive queue before its data, and the target delivers it accordingly.
"""

import contextlib
import ctypes
import errno
import itertools
import os
from collections import deque

from ferrule._runtime.reactor import READABLE, get_reactor
from ferrule._transports.rdma import verbs
from ferrule._transports.rdma.receives import Receives

LOCAL_LENGTH_ERROR = 1
domains, senders, targets, queues = set(), set(), {}, {}
_queue_numbers = itertools.count(0x100)


def supports(device):
    return True


class XrcDomain:
    def __init__(self, device, fd):
        self.identity = device.name, os.fstat(fd).st_ino
        domains.add(self)

    def close(self):
        domains.remove(self)


class ReceiveQueue:
    def __init__(self, domain, xrc, depth):
        self.number, self.fd = next(_queue_numbers), os.eventfd(0, os.EFD_NONBLOCK)
        self.arrived, self._posted = deque(), deque()
        queues[xrc.identity, self.number] = self
        self._key = xrc.identity, self.number

    def post_receive(self, ticket, memory, offset, size):
        self._posted.append((ticket, memory.address + offset, size))
        if self.arrived:
            os.eventfd_write(self.fd, 1)

    def poll(self):
        done = []
        while self.arrived and self._posted:
            data, (ticket, address, size) = self.arrived.popleft(), self._posted.popleft()
            ctypes.memmove(address, data, min(size, len(data)))
            done.append((ticket, LOCAL_LENGTH_ERROR if len(data) > size else 0, len(data)))
        return done

    def drain(self):
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.fd)

    def arm(self):
        pass

    halt = arm

    def close(self):
        del queues[self._key]
        os.close(self.fd)


class SendingPair(verbs.QueuePair):
    def __init__(self, domain, depth):
        super().__init__(domain, depth, 1)
        self._copies = deque()
        senders.add(self)

    def send(self, queue, memory, offset, size):
        data = queue.to_bytes(4) + ctypes.string_at(memory.address + offset, size)
        self._copies.append(verbs.Memory(self.domain, data, 0))
        self.post(0, verbs.SEND, self._copies[-1], 0, len(data))

    def close(self):
        self.halt()
        while self._copies:
            self._copies.pop().close()
        senders.remove(self)
        super().close()


class _Target(verbs.QueuePair):
    def __init__(self, device, identity):
        self.holders, self._identity = 0, identity
        self._receives = Receives(device, 4, 16 << 10, shared=True)
        super().__init__(self._receives.domain, 1, 4, shared=self._receives.queue)
        targets[identity, self.number] = self
        get_reactor().watch(self.fd, READABLE, self._deliver)
        self.arm()

    def _deliver(self):
        self.drain()
        self.arm()
        for slot, _, length in self.poll():
            data = bytes(self._receives.copy(slot, length))
            self._receives.post(slot, self._receives.queue)
            if queue := queues.get((self._identity, int.from_bytes(data[:4]))):
                queue.arrived.append(data[4:])
                os.eventfd_write(queue.fd, 1)

    def close(self):
        self.holders -= 1
        if not self.holders:
            del targets[self._identity, self.number]
            get_reactor().unwatch(self.fd)
            super().close()
            self._receives.close()


def TargetPair(domain, xrc, number=0):
    target = targets.get((xrc.identity, number)) if number else _Target(domain.device, xrc.identity)
    if target is None:
        raise OSError(errno.EINVAL, "ibv_open_qp: Invalid argument")
    target.holders += 1
    return target
