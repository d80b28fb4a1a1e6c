"""Where the bytes of one incoming message land, as receives come and go.

They go straight to a receive's target if there is one. Otherwise they go to memory of the
message's own, which is allocated only when they come.
"""

from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from ferrule._base.lists cimport unlink
from ferrule._base.segments cimport add_segment, clear_segments, copy_in, copy_out
from ferrule._base.stages cimport note_reached, restart_stage
from ferrule._base.storage cimport allocate

cdef enum:
    WORTH_PLANNING = 16 << 10  # a smaller message is as quickly copied
    MAX_PLANNED_PARTS = 1024  # each takes a page before any of its bytes has come


cdef bint awaits_plan(Message* message) noexcept nogil:
    """Whether Python has yet to make or choose the target of its receive: to make a *plan*."""
    if message.receive == NULL or message.receive.target != NULL:
        return False
    if message.receive.mode != NEW:
        return message.receive.mode != DISCARD
    if message.stays or message.complete:
        return False
    return message.size >= WORTH_PLANNING and message.parts <= MAX_PLANNED_PARTS


cdef uint64_t needed_for_plan(Message* message) noexcept nogil:
    """How much of it has to land first, as far as is known yet."""
    cdef uint64_t table = table_size(message.parts)
    if message.receive.mode == BY_FIRST_PART and 0 < table <= message.incoming.landed:
        return table + message.table[0]
    return table


cdef bint table_adds_up(Message* message) noexcept nogil:
    cdef uint64_t left = message.size
    cdef int index
    for index in range(message.parts):
        if message.table[index] > left:
            return False
        left -= message.table[index]
    return left == 0


cdef bint reserve(Message* message, uint64_t size, uint64_t kept) noexcept nogil:
    cdef char* memory
    if size > message.capacity:
        if (memory := allocate(size)) == NULL:
            return False
        if kept:
            memcpy(memory, message.memory, kept)
        free(message.memory)
        message.memory, message.capacity = memory, size
    return True


cdef bint open_window(Message* message, uint64_t end, Segments* own,
                      Window* window) noexcept nogil:
    """For its next bytes, up to `end` at most. Returns false if there is no memory."""
    cdef uint64_t table = table_size(message.parts), landed = message.incoming.landed
    clear_segments(own)
    if landed < table:
        if message.table == NULL:
            message.table = <uint64_t*>malloc(table)
        window[0] = Window(own, landed, table - landed)
        return message.table != NULL and add_segment(own, <char*>message.table, table)
    window[0] = Window(own, landed - table, end - landed)
    if message.in_target:
        window.segments = message.receive.target
        return True
    if not reserve(message, end - table, landed - table):
        return False
    return add_segment(own, message.memory, end - table)


cdef void move_to_target(Message* message) noexcept nogil:
    """A whole message keeps its own copy, in case it is given back."""
    cdef Stage* stage = message.receive.target.stage
    message.receive.touched = True
    if stage != NULL:
        if message.complete or payload_landed(message) > stage.ready:
            return  # Python copies it from the message's own memory, once it is whole
        stage.message_size = message.size
        note_reached(stage, payload_landed(message))
    copy_in(message.receive.target, 0, message.memory, payload_landed(message))
    if not message.complete:
        free(message.memory)
        message.memory, message.capacity, message.in_target = NULL, 0, True


cdef bint move_from_target(Message* message) noexcept nogil:
    """Once moved it stays, or a loop of short timeouts would copy it back and forth."""
    cdef uint64_t size = payload_landed(message), start = 0
    cdef Stage* stage = stage_of(message)
    if stage != NULL:
        start = stage.drained
        restart_stage(stage)
    if start:  # these bytes have left the ring, and only Python can read them back
        if stage.saved == NULL:
            return False
        message.memory, message.capacity, stage.saved = stage.saved, message.size, NULL
    if message.in_target and size:
        if not reserve(message, message.size, 0):
            return False
        copy_out(message.receive.target, start, message.memory + start, size - start)
        message.stays = True
    message.in_target = False
    return True


cdef void free_read(Message* message) noexcept nogil:
    if message.read != NULL:
        unlink(&message.read.node)
        clear_segments(&message.read.remote)
        free(message.read)
        message.read = NULL


cdef void free_message(Message* message) noexcept nogil:
    free_read(message)
    free(message.table)
    free(message.memory)
    free(message)
