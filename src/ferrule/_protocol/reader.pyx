"""Takes frames from the stream, checks them, and hands each to the part that it is for."""

cimport cython
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy
from posix.uio cimport iovec

from ferrule._base.segments cimport MAX_PIECES, clear_segments, copy_in, gather
from ferrule._base.stages cimport note_reached
from ferrule._base.table cimport table_add, table_clear, table_get, table_remove
from ferrule._protocol cimport frames
from ferrule._protocol.frames cimport (
    COMMIT, HEADER_SIZE, MAX_EAGER, Header, Key, Range, cost_of, reply_to, table_size,
)
from ferrule._protocol.link cimport MESSAGE
from ferrule._protocol.message cimport Message, stage_of
from ferrule._protocol.regions cimport Service

cdef enum:
    MAX_STEP = 1 << 20
    MAX_UNREAD_ANSWERS = 4 << 20

cdef struct Shape:  # of a frame's body: arguments of 8 bytes, then from `least` to `most` items
    int arguments
    uint64_t item_size, least, most

cdef Shape SHAPES[frames.REVOKE + 1]
SHAPES[frames.EAGER] = Shape(0, 1, 1, MAX_EAGER + 1)
SHAPES[frames.ANNOUNCE].arguments = 3
SHAPES[frames.REQUEST].arguments = 1
SHAPES[frames.DATA] = Shape(0, 1, 1, 1ULL << 32)
SHAPES[frames.READ] = Shape(1, sizeof(Range), 1, frames.MAX_RANGES)
SHAPES[frames.READ_DONE].arguments = 2
SHAPES[frames.END] = Shape(0, 1, 1, 1)
SHAPES[frames.ABORT] = Shape(0, 1, 0, frames.MAX_REASON)
SHAPES[frames.GET] = SHAPES[frames.PUT] = Shape(2, sizeof(Range), 0, frames.MAX_BLOCKS)
SHAPES[frames.OUTCOME].arguments = 2
SHAPES[frames.EXPOSE] = Shape(4, sizeof(Range), 1, frames.MAX_RANGES)
SHAPES[frames.REVOKE].arguments = 2


@cython.final
@cython.no_gc
cdef class Reader:
    def __init__(self, Link link, Inbox inbox, Outbox outbox, Regions regions, Accessor accessor):
        self.link, self.inbox, self.outbox = link, inbox, outbox
        self.regions, self.accessor = regions, accessor
        self.needed = HEADER_SIZE

    def __dealloc__(self):
        free(self.reason)

    cdef Py_ssize_t peek_eager(self, uint64_t tag, char** payload) noexcept nogil:
        """The size of the next frame, if it is a plain message that a receive may take at once."""
        cdef Header header
        cdef size_t size
        if self.phase != HEAD or self.filled or self.inbox.ended:
            return NEEDS_OPERATION
        if table_get(&self.inbox.mailboxes, tag) != NULL:
            return NEEDS_OPERATION
        if (size := self.link.stream.peek(payload)) < HEADER_SIZE:
            return NEEDS_OPERATION if size or self.link.stream.fault.kind else EMPTY
        memcpy(&header, payload[0], HEADER_SIZE)
        payload[0] += HEADER_SIZE
        if header.code != frames.EAGER or header.word != tag:
            return NEEDS_OPERATION
        if not 0 < header.length <= min(size - HEADER_SIZE, <size_t>MAX_EAGER + 1):
            return NEEDS_OPERATION
        size = header.length - 1
        if payload[0][size] != COMMIT or size > self.inbox.max_message_size:
            return NEEDS_OPERATION
        return size

    cdef void take_eager(self, uint64_t tag, size_t size) noexcept nogil:
        self.link.stream.consume(HEADER_SIZE + size + 1)
        self.heard += HEADER_SIZE + size + 1
        self.inbox.count(tag, size, 1)
        self.inbox.budget.pass_through(cost_of(size, -1))

    cdef Stage* stage(self) noexcept nogil:
        """That of the transfer which is being read, if it is staged."""
        if self.incoming.kind == MESSAGE:
            return stage_of(<Message*>self.incoming)
        return self.incoming.target.stage if self.incoming.target != NULL else NULL

    cdef bint is_stalled(self) noexcept nogil:
        cdef Stage* stage
        if self.phase != BODY and self.phase != DRAIN:
            return False
        if (stage := self.stage()) != NULL:
            return stage.reached >= stage.ready
        return self.incoming.kind == MESSAGE and self.inbox.stalls(<Message*>self.incoming)

    cdef size_t step(self) noexcept nogil:
        """Reads part of a frame. Returns the count of bytes, or 0 if it can go no further."""
        cdef size_t buffered = self.link.size, count
        if self.link.fault.kind or self.peer_saw_close or self.peer_aborted:
            return 0
        if self.phase == DRAIN:
            if self.is_stalled():
                return 0
            self.phase = HEAD
        if self.phase == HEAD:
            count = self.read_head()
        elif self.phase == BODY:
            count = self.read_body()
        elif self.phase == VERDICT:
            count = self.read_verdict()
        else:
            count = self.read_list()
        self.heard += count
        # Gets and puts that an OUTCOME lets start are the application's, and have their own limit.
        if self.link.size > buffered and self.frame.header.code != frames.OUTCOME:
            self.answers -= min(self.answers, self.link.flushed - self.flushed_seen)
            self.answers += self.link.size - buffered
            self.flushed_seen = self.link.flushed
            if self.answers > MAX_UNREAD_ANSWERS:
                self.link.broken("it keeps asking, and does not read the answers")
        return count

    cdef size_t read_head(self) noexcept nogil:
        cdef char* data
        cdef size_t count = min(self.link.stream.peek(&data), self.needed - self.filled)
        if count == 0:
            return 0
        memcpy(<char*>&self.frame + self.filled, data, count)
        self.link.stream.consume(count)
        self.filled += count
        if self.filled == HEADER_SIZE and not self.check_header():
            return 0
        if self.filled == self.needed:
            self.left = self.frame.header.length - (self.needed - HEADER_SIZE)
            self.filled, self.needed = 0, HEADER_SIZE
            self.begin_frame()
        return count

    cdef bint check_header(self) noexcept nogil:
        cdef Header header = self.frame.header
        cdef int kind = header.code & 0xFF
        cdef Shape shape
        cdef uint64_t rest
        if kind == 0 or (kind > frames.ANNOUNCE and header.code > frames.REVOKE):
            return self.link.broken("it sent a frame of the unknown kind %lu", header.code)
        shape = SHAPES[kind]
        rest = <uint64_t>header.length - 8 * shape.arguments
        if not shape.least * shape.item_size <= rest <= shape.most * shape.item_size or (
            rest and rest % shape.item_size
        ):
            return self.link.broken("its frame of kind %lu has %lu bytes", kind, header.length)
        self.needed = HEADER_SIZE + 8 * shape.arguments
        return True

    cdef void begin_frame(self) noexcept nogil:
        cdef Header header = self.frame.header
        cdef int kind = header.code & 0xFF, parts = <int>(header.code >> 8) - 1
        cdef Incoming* incoming
        cdef char* memory
        if self.peer_closed and kind <= frames.ANNOUNCE:
            self.link.broken("it sent a message after closing")
        elif kind == frames.EAGER:
            if table_size(parts) >= self.left:
                self.link.broken("its %lu parts do not fit in their frame", parts)
                return
            self.begin_body(
                <Incoming*>self.inbox.on_announce(
                    0, header.word, self.left - 1 - table_size(parts), parts, frames.PAID
                ),
                self.left - 1,
            )
        elif kind == frames.DATA:
            self.begin_body(self.find(header.word), self.left)
        elif kind == frames.END:
            if header.word == reply_to(header.word):
                self.link.broken("it ended a reply as if that were a message")
            elif (incoming := self.find(header.word)) != NULL:
                self.incoming, self.phase = incoming, VERDICT
        elif self.left == 0:
            self.dispatch()
        elif (memory := <char*>malloc(self.left)) == NULL:
            self.link.out_of_memory()
        else:
            self.list, self.phase = memory, LIST

    cdef void begin_body(self, Incoming* incoming, uint64_t size) noexcept nogil:
        if incoming == NULL:
            return
        if size > incoming.allowed - incoming.landed or (
            incoming.kind == MESSAGE and (<Message*>incoming).read != NULL
        ):
            self.link.broken("it sent %lu bytes that were not asked for", size)
            return
        self.incoming, self.left, self.phase = incoming, size, BODY if size else VERDICT
        if incoming.kind != MESSAGE and self.stage() != NULL:
            note_reached(self.stage(), incoming.landed)  # a put may have to be given the ring

    cdef size_t read_list(self) noexcept nogil:
        cdef size_t size = self.frame.header.length - 8 * SHAPES[self.frame.header.code].arguments
        cdef iovec piece = iovec(self.list + size - self.left, self.left)
        cdef size_t count
        self.link.expect_work(self.left)
        count = self.link.stream.read(&piece, 1)
        self.left -= count
        if self.left == 0:
            self.left, self.phase = size, HEAD
            self.dispatch()
            free(self.list)
            self.list = NULL
        return count

    cdef size_t read_body(self) noexcept nogil:
        cdef Incoming* incoming = self.incoming
        cdef Window window = Window(incoming.target, incoming.landed, self.left)
        cdef size_t count
        cdef Stage* stage
        if self.is_stalled():
            return 0
        if incoming.kind == MESSAGE:
            if not self.inbox.window(<Message*>incoming, &self.own, &window):
                return 0
        if (stage := window.segments.stage if window.segments != NULL else NULL) != NULL:
            window.size = min(window.size, stage.ready - window.offset)
        window.size = min(window.size, self.left, <uint64_t>MAX_STEP)
        count = self.read_into(&window)
        self.left -= count
        if incoming.kind == MESSAGE:
            self.inbox.advance(<Message*>incoming, count)
        else:
            incoming.landed += count
        if self.left == 0:
            self.phase = HEAD if self.frame.header.code == frames.DATA else VERDICT
        if stage != NULL:
            note_reached(stage, window.offset + count)
            if incoming.kind != MESSAGE and incoming.landed == incoming.allowed:
                self.phase = DRAIN
        return count

    cdef size_t read_into(self, Window* window) noexcept nogil:
        cdef iovec pieces[MAX_PIECES - 1]  # the stream may add one
        cdef uint64_t size = window.size
        cdef char* data
        cdef int count
        self.link.expect_work(size)
        if window.segments != NULL:
            if count := gather(window.segments, window.offset, &size, pieces, MAX_PIECES - 1):
                return self.link.stream.read(pieces, count)
        if size := min(self.link.stream.peek(&data), window.size):
            if window.segments != NULL:
                copy_in(window.segments, window.offset, data, size)
            self.link.stream.consume(size)
        return size

    cdef size_t read_verdict(self) noexcept nogil:
        cdef Incoming* incoming = self.incoming
        cdef char* data
        cdef bint committed
        if not self.link.stream.peek(&data):
            return 0
        committed, self.phase = data[0] == COMMIT, HEAD
        self.link.stream.consume(1)
        if incoming.serial:
            table_remove(&self.transfers, incoming.serial)
            self.open_messages -= incoming.kind == MESSAGE
        if incoming.kind == MESSAGE:
            self.inbox.on_end(<Message*>incoming, committed)
        else:
            self.regions.on_put_ended(<Service*>incoming, committed)
        return 1

    cdef Incoming* find(self, uint64_t serial) noexcept nogil:
        cdef Incoming* incoming = <Incoming*>table_get(&self.transfers, serial)
        if serial == reply_to(serial):
            incoming = self.accessor.find_reply(serial ^ reply_to(0))
        if incoming == NULL:
            self.link.broken("it named transfer %lu, which is not under way", serial)
        return incoming

    cdef bint is_new(self, uint64_t serial) noexcept nogil:
        if not self.last_serial < serial < reply_to(0):
            return self.link.broken("it began transfer %lu out of order", serial)
        self.last_serial = serial
        return True

    cdef void add(self, Incoming* incoming) noexcept nogil:
        if incoming != NULL:
            self.open_messages += incoming.kind == MESSAGE
            if not table_add(&self.transfers, incoming.serial, incoming):
                self.link.out_of_memory()

    cdef void dispatch(self) noexcept nogil:
        """For a frame that is whole, with `left` bytes in `list`."""
        cdef int kind = self.frame.header.code & 0xFF
        cdef uint64_t word = self.frame.header.word
        cdef uint64_t* arguments = self.frame.arguments
        cdef Key key = Key(arguments[0], arguments[1])
        cdef Range* ranges = <Range*>self.list
        cdef size_t count = self.left // sizeof(Range)
        cdef Incoming* incoming
        if kind == frames.ANNOUNCE:
            if self.is_new(word):
                self.add(<Incoming*>self.inbox.on_announce(
                    word, arguments[0], arguments[1], <int>(self.frame.header.code >> 8) - 1,
                    arguments[2],
                ))
        elif kind == frames.REQUEST:
            self.outbox.on_request(word, arguments[0])
        elif kind == frames.READ:
            if (incoming := self.find(word)) != NULL and incoming.kind == MESSAGE:
                self.inbox.on_read(<Message*>incoming, arguments[0], ranges, count)
            else:
                self.link.broken("it offered something to be read that is not a message")
        elif kind == frames.READ_DONE:
            self.outbox.on_read_done(word, arguments[0], arguments[1] != 0)
        elif kind == frames.CREDIT:
            self.outbox.on_credit(word)
        elif kind == frames.RELEASE:
            self.inbox.budget.pass_through(word)
        elif kind == frames.HELD:
            self.inbox.on_held(word)
        elif kind == frames.NONE_HELD:
            self.inbox.sender_holds = False
        elif kind == frames.SEEK:
            self.outbox.on_seek(word)
        elif kind == frames.MISS:
            self.inbox.on_seek_answered(word)
        elif kind == frames.FLUSH:
            self.link.frame(frames.FLUSHED, word)
        elif kind == frames.FLUSHED:
            self.outbox.on_flushed(word)
        elif kind == frames.CLOSE:
            if self.open_messages:
                self.link.broken("it closed in the middle of a message")
            else:
                self.peer_closed, self.peer_saw_close = True, word != 0
        elif kind == frames.ABORT:
            self.peer_aborted = True
            self.reason, self.reason_size, self.list = self.list, self.left, NULL
        elif kind == frames.PING:
            self.pings += 1
            if word:
                self.answered_pings += 1
                self.link.frame(frames.PING, 0)
        elif kind == frames.GET:
            if self.is_new(word):
                self.regions.on_get(word, key, ranges, count)
        elif kind == frames.PUT:
            if self.is_new(word):
                self.add(<Incoming*>self.regions.on_put(word, key, ranges, count))
        elif kind == frames.OUTCOME:
            self.accessor.on_outcome(word, arguments[0], arguments[1])
        elif kind == frames.EXPOSE:
            self.accessor.on_expose(key, arguments[2], arguments[3] != 0, ranges, count)
        else:
            self.accessor.on_revoke(key)

    cdef void end(self) noexcept nogil:
        """Forgets what was under way, which its owners are about to free."""
        table_clear(&self.transfers)
        clear_segments(&self.own)
        free(self.list)
        self.list, self.incoming, self.phase = NULL, NULL, HEAD
