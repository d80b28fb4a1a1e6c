from libc.stdint cimport uint64_t

from ferrule._base.lists cimport List, Node
from ferrule._base.segments cimport Segments
from ferrule._base.stages cimport Stage
from ferrule._protocol.frames cimport table_size
from ferrule._protocol.link cimport Incoming, Ticket, Window
from ferrule._protocol.stream cimport Copy

cdef enum Mode:
    INTO  # its target is given
    NEW  # it returns new memory, which is made for a large message while that is on its way
    BY_SIZES  # its target depends on the sizes of the parts
    BY_FIRST_PART  # and on what the first of them says
    PROBE
    DISCARD  # its message is freed once it is whole, since until then it may be withdrawn

cdef struct Mailbox:  # of one tag
    uint64_t tag
    List messages, receives, probes
    Receive* holder  # it has finished, but its caller may yet give its message back
    Message* returned  # the last that was given back, while it is queued
    char withdrawn  # the message that a probe reported
    char seeking
    char cut_short  # the connection ended in the middle of one of its messages

cdef struct Receive:
    Ticket ticket
    Mode mode
    uint64_t tag
    bint any_tag
    bint holds  # see Mailbox.holder
    bint planning  # Python is choosing its target
    bint touched  # its target may have been written
    Segments* target
    Message* message  # which it owns once it has finished
    Mailbox* box
    Node in_mailbox, in_inbox, in_unplanned

cdef struct Read:  # the sender has offered the rest of a message to be read from its memory
    Copy copy
    Segments remote
    Segments own  # for a window on memory of the message's own
    uint64_t start
    bint copying
    Node node

cdef struct Message:
    Incoming incoming  # its bytes are the table of parts, then the payload
    uint64_t number  # in the order of arrival
    uint64_t tag, size
    uint64_t charge  # against max_buffered
    int parts  # -1 if it is not in parts
    char complete, unpaid, counted, probed
    char in_target  # its payload lands in the receive's target, not in `memory`
    char awaited  # it has been read for a receive, and its END is due
    char stays  # in `memory`, since it has been copied back once
    uint64_t* table
    char* memory
    uint64_t capacity
    Mailbox* box
    Receive* receive
    Read* read
    Node in_mailbox, in_arrivals, in_unpaid


cdef inline uint64_t total_of(Message* message) noexcept nogil:
    return table_size(message.parts) + message.size


cdef inline uint64_t payload_landed(Message* message) noexcept nogil:
    return message.incoming.landed - min(message.incoming.landed, table_size(message.parts))


cdef inline Stage* stage_of(Message* message) noexcept nogil:
    """NULL unless it is landing in a staged target."""
    return message.receive.target.stage if message.in_target else NULL


cdef bint awaits_plan(Message* message) noexcept nogil
cdef uint64_t needed_for_plan(Message* message) noexcept nogil
cdef bint table_adds_up(Message* message) noexcept nogil
cdef bint open_window(Message* message, uint64_t end, Segments* own, Window* window) noexcept nogil
cdef void move_to_target(Message* message) noexcept nogil
cdef bint move_from_target(Message* message) noexcept nogil
cdef void free_read(Message* message) noexcept nogil
cdef void free_message(Message* message) noexcept nogil
