"""The receiver's account of `max_buffered`: what is used, and when the sender gets it back.

Where a write could reset a sender that has exited, credit is returned only along with something
else that is sent, or to a sender that waits.
"""

cimport cython

from ferrule._base.lists cimport append, first, init_list, unlink
from ferrule._protocol cimport frames
from ferrule._protocol.frames cimport MAX_UNPAID, cost_of
from ferrule._protocol.message cimport total_of


@cython.final
@cython.no_gc
cdef class Budget:
    def __init__(self, Link link, uint64_t limit):
        self.link, self.limit = link, limit
        init_list(&self.payable)

    cdef bint charge(self, uint64_t cost) noexcept nogil:
        if cost > self.limit - self.charged - self.spare:
            return self.link.broken("it sent more than its credit allows")
        self.charged += cost
        return True

    cdef void refund(self, uint64_t cost) noexcept nogil:
        self.charged -= cost
        self.spare += cost
        if first(&self.payable) != NULL:
            self.pay()
        elif not self.link.stream.resets:
            self.return_credit_if_due()

    cdef void pass_through(self, uint64_t cost) noexcept nogil:
        """For credit that the sender has spent or released, and that nothing here holds."""
        if self.charge(cost):
            self.refund(cost)

    cdef bint add_unpaid(self, Message* message, bint counted) noexcept nogil:
        if counted and self.unpaid == MAX_UNPAID:
            return self.link.broken("it announced more than %lu messages", MAX_UNPAID)
        message.unpaid, message.counted = True, counted
        self.unpaid += counted
        if cost_of(message.size, message.parts) <= self.limit:
            append(&self.payable, &message.in_unpaid, message)
        return True

    cdef void request(self, Message* message, uint64_t limit) noexcept nogil:
        """For a message that a receive has asked for, and so costs nothing."""
        message.incoming.allowed = limit
        self.link.frame(frames.REQUEST, message.incoming.serial, &limit, 1)
        if limit == total_of(message):
            self.forget(message)
            self.pay()
            self.return_credit()

    cdef void forget(self, Message* message) noexcept nogil:
        """It no longer waits."""
        self.unpaid -= message.counted
        message.unpaid = message.counted = False
        unlink(&message.in_unpaid)

    cdef void pay(self) noexcept nogil:
        """In order, so that small messages cannot starve a large one."""
        cdef Message* message
        cdef bint paid = False
        while (message := <Message*>first(&self.payable)) != NULL:
            if cost_of(message.size, message.parts) > self.spare:
                return
            message.charge, paid = cost_of(message.size, message.parts), True
            self.spare -= message.charge
            self.charged += message.charge
            self.forget(message)
            message.incoming.allowed = total_of(message)
            self.link.frame(frames.REQUEST, message.incoming.serial, &message.incoming.allowed, 1)
        if paid:
            self.return_credit()

    cdef void return_credit(self) noexcept nogil:
        if self.spare and first(&self.payable) == NULL:
            self.link.frame(frames.CREDIT, self.spare)
            self.spare = 0
