"""What one member sends, receives and computes in a collective: lists of steps, with no I/O.

Every call begins with a roll call. In its round k a member sends the call's header to rank - 2**k
and hears from rank + 2**k, so whoever gets through knows that all have entered the same call. Small
data rides along, as in Bruck's allgather. Larger data follows, to receives that are posted already.

Each item is combined in one step from all members' operands, in the order of ranks. So a result
does not depend on the method, and so not on the length of the data either.

The steps come in stages, so that a long call does not need a long list.

A long call is also cut into *legs*, each of which needs no more than that leg of the other members.
So a member whose data is on a device can work on a *window*, which holds one leg: row r lies at
r * span in it, unless the call has only one leg. The messages are the same either way.
"""

from libc.stdlib cimport free, realloc
from libc.string cimport memset

cdef enum:
    MAX_CARRIED = 32 << 10  # that a broadcast or a row of an allgather sends with the roll call
    MAX_CARRIED_TOTAL = 128 << 10  # that a member receives with it
    TINY = 1024  # a message that costs what an empty one does
    MANY = 16  # members, from which relaying tiny messages beats sending one to each
    MAX_PIECE = 512 << 10  # so that it is combined while it is in the cache
    MAX_SLOT = 8 << 20  # a piece from every member
    SLOTS = 4  # one is being combined, one is being sent for, and peers may be two further on
    MIN_BROADCAST_SHARE = 128 << 10
    BROADCAST_SLICES = 4
    LINE = 64
    LEG = 8 << 20  # of all rows together
    BROADCAST_LEG = 16 << 20
    LEGS_AHEAD = 2  # so that a sender which runs ahead still finds its receive

cdef uint64_t AT_THE_END = <uint64_t>-1

cdef struct Row:  # a leg of one
    Place source, target
    uint64_t size, whole


cdef inline uint64_t ceiling(uint64_t size, uint64_t unit) noexcept nogil:
    return (size + unit - 1) // unit


cdef inline int above(Schedule* s, int distance) noexcept nogil:
    return (s.rank + distance) % s.members


cdef inline int below(Schedule* s, int distance) noexcept nogil:
    return (s.rank + s.members - distance) % s.members


cdef inline uint64_t share(Schedule* s, uint64_t size, int index, int count) noexcept nogil:
    """Where that one starts, of `count` nearly equal runs of items."""
    cdef uint64_t items = size // s.itemsize
    return (items // count * index + min(<uint64_t>index, items % count)) * s.itemsize


cdef uint64_t data_row(Schedule* s, int rank) noexcept nogil:
    return s.data_rows[rank] if s.data_rows != NULL else share(s, s.data_size, rank, s.members)


cdef uint64_t out_row(Schedule* s, int rank) noexcept nogil:
    return s.out_rows[rank] if s.out_rows != NULL else share(s, s.out_size, rank, s.members)


cdef inline uint64_t data_row_size(Schedule* s, int rank) noexcept nogil:
    return data_row(s, rank + 1) - data_row(s, rank)


cdef inline uint64_t out_row_size(Schedule* s, int rank) noexcept nogil:
    return out_row(s, rank + 1) - out_row(s, rank)


cdef inline bint is_reduction(Schedule* s) noexcept nogil:
    return ALLREDUCE <= s.kind <= REDUCE_SCATTER


cdef inline bint wants_all(Schedule* s, int rank) noexcept nogil:
    return s.kind == ALLREDUCE or (s.kind == REDUCE and rank == s.root)


cpdef uint64_t row_span(int members) noexcept nogil:
    return ceiling(<uint64_t>LEG // members, LINE) * LINE


cdef inline Place in_row(Schedule* s, Space space, int row, uint64_t start,
                         uint64_t offset) noexcept nogil:
    """For a row that begins at `start`."""
    if s.windowed and s.legs > 1:
        return Place(space, row * s.span + offset % s.span)
    return Place(space, start + offset)


cdef inline uint64_t leg_size(Schedule* s, uint64_t row_size, uint64_t leg) noexcept nogil:
    return min(s.span, row_size - min(row_size, leg * s.span))


cdef void prepare(Schedule* s) noexcept nogil:
    """The method follows only from what the header says, so all members choose the same."""
    s.method, s.stages, s.scratch, s.legs = DIRECT, 1, 0, 1
    if is_reduction(s):
        prepare_reduction(s)
    elif s.kind == BARRIER:
        s.method = CARRIED
    elif s.kind == BROADCAST:
        if s.data_size <= MAX_CARRIED:
            s.method, s.scratch = CARRIED, s.data_size
            return
        if s.members <= 2 or s.data_size // (s.members - 1) < MIN_BROADCAST_SHARE:
            s.method = RELAYED
        s.span = BROADCAST_LEG
        s.stages = s.legs = ceiling(s.data_size, s.span)
    elif s.kind == ALLGATHER and s.out_size <= max(
        <uint64_t>2 * MAX_CARRIED, <uint64_t>TINY * s.members
    ):
        s.method, s.scratch = CARRIED, s.out_size
    else:
        prepare_rows(s)


cdef void prepare_rows(Schedule* s) noexcept nogil:
    """A row's last message is short, if need be empty, so a peer can tell if the size differs."""
    cdef uint64_t largest = 0
    cdef int peer
    for peer in range(s.members):
        if row_goes(s, peer, s.rank):
            largest = max(largest, row_between(s, peer, s.rank, 0).whole)
        if row_goes(s, s.rank, peer):
            largest = max(largest, row_between(s, s.rank, peer, 0).whole)
    s.span = row_span(s.members)
    s.stages = s.legs = largest // s.span + 1


cdef void prepare_reduction(Schedule* s) noexcept nogil:
    cdef uint64_t largest = 0
    cdef int rank
    if s.data_size <= max(<uint64_t>LINE, <uint64_t>MAX_CARRIED_TOTAL // max(1, s.members - 1)):
        s.method, s.scratch = CARRIED, s.members * s.data_size
        return
    for rank in range(s.members):
        largest = max(largest, data_row_size(s, rank))
    if s.members >= MANY and largest <= TINY:
        s.method, s.piece, s.scratch = RELAYED, largest, 3 * s.members * largest
        return
    s.piece = min(<uint64_t>MAX_PIECE, <uint64_t>MAX_SLOT // s.members, largest)
    s.piece = ceiling(s.piece, LINE) * LINE
    s.slices = ceiling(largest, s.piece)
    s.stages, s.scratch = 1 + s.slices, min(<uint64_t>SLOTS, s.slices) * s.members * s.piece
    s.span = max(<uint64_t>1, row_span(s.members) // s.piece) * s.piece
    s.legs = ceiling(largest, s.span)


cdef void list_steps(Schedule* s, uint64_t stage, Steps* steps) noexcept nogil:
    steps.count, steps.short_of_memory = 0, False
    if stage == 0 or not is_reduction(s):
        turn(s, steps, stage)
    if is_reduction(s):
        if s.method == CARRIED:
            carry_reduction(s, steps)
        elif s.method == RELAYED:
            relay_reduction(s, steps)
        elif stage == 0:
            begin_pipeline(s, steps, 0)
        else:
            reduce_slice(s, steps, stage - 1)
    elif s.kind == BARRIER:
        call_roll(s, steps)
    elif s.kind == BROADCAST:
        if s.method == CARRIED:
            carry_broadcast(s, steps)
        elif s.method == RELAYED:
            relay_broadcast(s, steps, stage)
        else:
            spread_broadcast(s, steps, stage)
    elif s.method == CARRIED:
        carry_rows(s, steps)
    else:
        exchange_rows(s, steps, stage)
    if stage + 1 == s.stages:
        wait(steps, AT_THE_END)
        turn(s, steps, s.legs)


# Steps

cdef Step* add(Steps* steps, Action action, Step* spare) noexcept nogil:
    cdef Step* step = spare
    cdef Step* grown
    if steps.count == steps.capacity:
        grown = <Step*>realloc(steps.items, (2 * steps.count + 16) * sizeof(Step))
        if grown == NULL:
            steps.short_of_memory = True
        else:
            steps.items, steps.capacity = grown, 2 * steps.count + 16
    if steps.count < steps.capacity:
        step = &steps.items[steps.count]
        steps.count += 1
    memset(step, 0, sizeof(Step))
    step.action = action
    return step


cdef void transfer(Steps* steps, Action action, int peer, Flow flow, Place place, uint64_t size,
                   uint64_t due, uint64_t earlier=0) noexcept nogil:
    cdef Step spare
    cdef Step* step = add(steps, action, &spare)
    step.peer, step.flow, step.due, step.earlier = peer, flow, due, earlier
    step.source, step.target, step.size = place, place, size


cdef void turn(Schedule* s, Steps* steps, uint64_t leg) noexcept nogil:
    cdef Step spare
    if s.windowed:
        wait(steps, AT_THE_END)
        add(steps, TURN, &spare).due = leg


cdef inline (uint64_t, uint64_t) legs_to_receive(Schedule* s, uint64_t leg) noexcept nogil:
    """The range of those whose receives start now: some ahead, where there is room for them."""
    if s.windowed:
        return leg, leg + 1
    return leg + LEGS_AHEAD if leg else 0, min(leg + LEGS_AHEAD + 1, s.legs)


cdef void wait(Steps* steps, uint64_t due) noexcept nogil:
    cdef Step spare
    add(steps, WAIT, &spare).due = due


cdef void copy(Steps* steps, Place source, Place target, uint64_t size) noexcept nogil:
    cdef Step spare
    cdef Step* step
    if size:
        step = add(steps, COPY, &spare)
        step.source, step.target, step.size = source, target, size


cdef void combine(Schedule* s, Steps* steps, Place own, uint64_t blocks, uint64_t stride,
                  Place target, uint64_t size) noexcept nogil:
    """Block 0 stands in for memory that is not flat."""
    cdef Place block = Place(SCRATCH, blocks)
    cdef bint detours = target.space == OUT and not s.flat_out
    cdef Step spare
    cdef Step* step
    if size == 0:
        return
    if own.space == DATA and not s.flat_data:
        copy(steps, own, block, size)
        own = block
    step = add(steps, COMBINE, &spare)
    step.source, step.target = own, block if detours else target
    step.blocks, step.stride, step.size = blocks, stride, size
    if detours:
        copy(steps, block, target, size)


# The roll call, and what rides along

cdef void call_round(Schedule* s, Steps* steps, int distance, Place source, uint64_t sent,
                     Place target, uint64_t received) noexcept nogil:
    transfer(steps, SEND, below(s, distance), ROLL_CALL, source, sent, 0)
    transfer(steps, RECEIVE, above(s, distance), ROLL_CALL, target, received, 0)
    wait(steps, 0)


cdef void call_roll(Schedule* s, Steps* steps) noexcept nogil:
    cdef int distance = 1
    while distance < s.members:
        call_round(s, steps, distance, Place(SCRATCH, 0), 0, Place(SCRATCH, 0), 0)
        distance *= 2


cdef uint64_t block_start(Schedule* s, int block) noexcept nogil:
    """Among those that are gathered, of which this member's own is the first."""
    cdef int rank = s.rank + block
    if is_reduction(s):
        return block * (s.data_size if s.method == CARRIED else s.piece)
    if rank > s.members:
        return s.out_size + out_row(s, rank - s.members) - out_row(s, s.rank)
    return out_row(s, rank) - out_row(s, s.rank)


cdef void gather_blocks(Schedule* s, Steps* steps, Place own) noexcept nogil:
    """Each round doubles those that a member has. Block 0 is filled only if it is passed on."""
    cdef int distance = 1, count
    cdef uint64_t start
    if own.space != SCRATCH and s.members > 2:
        copy(steps, own, Place(SCRATCH, 0), block_start(s, 1))
        own = Place(SCRATCH, 0)
    while distance < s.members:
        count, start = min(distance, s.members - distance), block_start(s, distance)
        call_round(
            s, steps, distance, own, block_start(s, count), Place(SCRATCH, start),
            block_start(s, distance + count) - start,
        )
        distance *= 2


cdef void carry_rows(Schedule* s, Steps* steps) noexcept nogil:
    cdef uint64_t start = out_row(s, s.rank), end = out_row(s, s.rank + 1)
    gather_blocks(s, steps, Place(DATA, 0))
    copy(steps, Place(DATA, 0), Place(OUT, start), end - start)
    copy(steps, Place(SCRATCH, end - start), Place(OUT, end), s.out_size - end)
    copy(steps, Place(SCRATCH, s.out_size - start), Place(OUT, 0), start)


cdef void carry_reduction(Schedule* s, Steps* steps) noexcept nogil:
    cdef uint64_t start = 0, size = s.data_size if wants_all(s, s.rank) else 0
    if s.kind == REDUCE_SCATTER:
        start, size = data_row(s, s.rank), data_row_size(s, s.rank)
    gather_blocks(s, steps, Place(DATA, 0))
    combine(s, steps, Place(DATA, start), start, s.data_size, Place(OUT, 0), size)


cdef void carry_broadcast(Schedule* s, Steps* steps) noexcept nogil:
    """The rounds hold a binomial tree from any root."""
    cdef int distance = 1, position = (s.root - s.rank + s.members) % s.members
    cdef bint sends, receives
    while distance < s.members:
        sends = position < min(distance, s.members - distance)
        receives = distance <= position < 2 * distance
        call_round(
            s, steps, distance, Place(SCRATCH if position else DATA, 0), sends * s.data_size,
            Place(SCRATCH, 0), receives * s.data_size,
        )
        distance *= 2
    if position:
        copy(steps, Place(SCRATCH, 0), Place(OUT, 0), s.data_size)


# Reductions of which each member computes its share

cdef void relay_reduction(Schedule* s, Steps* steps) noexcept nogil:
    """Bruck's all-to-all. Block j starts as that for rank - j, and ends as that of rank + j."""
    cdef uint64_t piece = s.piece, outgoing = s.members * piece, incoming = 2 * outgoing, size
    cdef int distance = 1, block, rank
    for block in range(s.members):
        rank = below(s, block)
        copy(
            steps, Place(DATA, data_row(s, rank)), Place(SCRATCH, block * piece),
            data_row_size(s, rank),
        )
    while distance < s.members:
        size = move_blocks(s, steps, distance, outgoing, True)
        call_round(
            s, steps, distance, Place(SCRATCH, outgoing), size, Place(SCRATCH, incoming), size
        )
        move_blocks(s, steps, distance, incoming, False)
        distance *= 2
    size = data_row_size(s, s.rank)
    if s.kind == REDUCE_SCATTER:
        combine(s, steps, Place(SCRATCH, 0), 0, piece, Place(OUT, 0), size)
        return
    combine(s, steps, Place(SCRATCH, 0), 0, piece, Place(SCRATCH, 0), size)
    gather_blocks(s, steps, Place(SCRATCH, 0))
    for block in range(s.members if wants_all(s, s.rank) else 0):
        rank = above(s, block)
        copy(
            steps, Place(SCRATCH, block * piece), Place(OUT, data_row(s, rank)),
            data_row_size(s, rank),
        )


cdef uint64_t move_blocks(Schedule* s, Steps* steps, int bit, uint64_t packed,
                          bint packs) noexcept nogil:
    """Packs or unpacks the blocks whose number has this bit. Returns their size."""
    cdef uint64_t total = 0, size
    cdef int block = bit
    cdef Place apart, together
    while block < s.members:
        size = min(bit, s.members - block) * s.piece
        apart, together = Place(SCRATCH, block * s.piece), Place(SCRATCH, packed + total)
        copy(steps, apart if packs else together, together if packs else apart, size)
        total, block = total + size, block + 2 * bit
    return total


cdef inline uint64_t piece_size(Schedule* s, uint64_t row_size, uint64_t index) noexcept nogil:
    return min(s.piece, row_size - min(row_size, index * s.piece))


cdef inline uint64_t slot_start(Schedule* s, uint64_t index) noexcept nogil:
    return index % SLOTS * s.members * s.piece


cdef inline uint64_t pipeline_end(Schedule* s, uint64_t index) noexcept nogil:
    """The slice before which the pipeline has to drain."""
    cdef uint64_t count = s.span // s.piece
    return min(s.slices, (index // count + 1) * count) if s.windowed else s.slices


cdef inline Place piece_in(Schedule* s, Space space, int rank, uint64_t index) noexcept nogil:
    return in_row(s, space, rank, data_row(s, rank), index * s.piece)


cdef void receive_parts(Schedule* s, Steps* steps, uint64_t index) noexcept nogil:
    """Even empty parts are sent, or a member with a short row would run ahead of the rest."""
    cdef uint64_t size = piece_size(s, data_row_size(s, s.rank), index)
    cdef int block
    for block in range(1, s.members):
        transfer(
            steps, RECEIVE, above(s, block), PARTS,
            Place(SCRATCH, slot_start(s, index) + block * s.piece), size, index + 1,
        )


cdef void move_pieces(Schedule* s, Steps* steps, Action action, uint64_t index) noexcept nogil:
    """Sends each owner its part of a slice, or receives its result."""
    cdef uint64_t size, due = index + SLOTS
    cdef int distance, rank
    for distance in range(1, s.members):
        rank = below(s, distance)
        size = piece_size(s, data_row_size(s, rank), index)
        if action == SEND:
            transfer(steps, SEND, rank, PARTS, piece_in(s, DATA, rank, index), size, due)
        elif size and wants_all(s, s.rank):
            transfer(steps, RECEIVE, rank, RESULTS, piece_in(s, OUT, rank, index), size, due)


cdef void begin_pipeline(Schedule* s, Steps* steps, uint64_t first) noexcept nogil:
    cdef uint64_t index
    for index in range(first, min(first + SLOTS - 1, pipeline_end(s, first))):
        receive_parts(s, steps, index)
    move_pieces(s, steps, RECEIVE, first)
    if first == 0:
        call_roll(s, steps)
    move_pieces(s, steps, SEND, first)


cdef void reduce_slice(Schedule* s, Steps* steps, uint64_t index) noexcept nogil:
    """In place, a result lands on the part that its owner has received, and so has gone."""
    cdef uint64_t size = piece_size(s, data_row_size(s, s.rank), index)
    cdef uint64_t end = pipeline_end(s, index), slot = slot_start(s, index)
    cdef Place result = Place(SCRATCH, slot)
    cdef int distance
    if wants_all(s, s.rank):
        result = piece_in(s, OUT, s.rank, index)
    elif s.kind == REDUCE_SCATTER:
        result = in_row(s, OUT, 0, 0, index * s.piece)
    if index + SLOTS - 1 < end:
        receive_parts(s, steps, index + SLOTS - 1)
    if index + 1 < end:
        move_pieces(s, steps, RECEIVE, index + 1)
        move_pieces(s, steps, SEND, index + 1)
    wait(steps, index + 1)
    combine(s, steps, piece_in(s, DATA, s.rank, index), slot, s.piece, result, size)
    for distance in range(1, s.members if size else 0):
        if wants_all(s, above(s, distance)):
            transfer(steps, SEND, above(s, distance), RESULTS, result, size, index + SLOTS)
    if index + 1 == end < s.slices:
        turn(s, steps, end * s.piece // s.span)
        begin_pipeline(s, steps, end)


# Larger broadcasts

cdef void move_part(Schedule* s, Steps* steps, Action action, int peer, uint64_t leg, int number,
                    int count, uint64_t due) noexcept nogil:
    """That one of `count` parts of a leg."""
    cdef uint64_t whole = leg_size(s, s.data_size, leg), start = whole // count * number
    cdef Place place = in_row(s, DATA if action == SEND else OUT, 0, 0, leg * s.span + start)
    cdef uint64_t size = whole - start if number + 1 == count else whole // count
    transfer(steps, action, peer, PARTS, place, size, due)


cdef void relay_broadcast(Schedule* s, Steps* steps, uint64_t leg) noexcept nogil:
    """A binomial tree."""
    cdef int distance = 1, position = (s.rank - s.root + s.members) % s.members
    cdef uint64_t first, end, ahead
    while distance <= position:
        distance *= 2
    first, end = legs_to_receive(s, leg)
    for ahead in range(first, end if position else 0):
        move_part(s, steps, RECEIVE, below(s, distance // 2), ahead, 0, 1, ahead + 1)
    if leg == 0:
        call_roll(s, steps)
    wait(steps, leg + 1)
    while position + distance < s.members:
        move_part(s, steps, SEND, above(s, distance), leg, 0, 1, leg + 2)
        distance *= 2


cdef void move_share(Schedule* s, Steps* steps, Action action, int peer, int owner, uint64_t leg,
                     int index) noexcept nogil:
    """Each member but the root passes on a share of a leg, in slices."""
    cdef uint64_t due = (leg + 2) * BROADCAST_SLICES
    if action == RECEIVE and owner == s.rank:
        due = leg * BROADCAST_SLICES + index + 1
    move_part(
        s, steps, action, peer, leg, BROADCAST_SLICES * (owner - (owner > s.root)) + index,
        BROADCAST_SLICES * (s.members - 1), due,
    )


cdef void spread_broadcast(Schedule* s, Steps* steps, uint64_t leg) noexcept nogil:
    """No member sends more than the size of the data."""
    cdef int index, distance, peer
    cdef uint64_t first, end, ahead
    first, end = legs_to_receive(s, leg)
    for ahead in range(first, end if s.rank != s.root else 0):
        for index in range(BROADCAST_SLICES):
            for distance in range(1, s.members):
                peer = above(s, distance)
                move_share(
                    s, steps, RECEIVE, peer, s.rank if peer == s.root else peer, ahead, index
                )
    if leg == 0:
        call_roll(s, steps)
    for index in range(BROADCAST_SLICES):
        wait(steps, leg * BROADCAST_SLICES + index + 1)
        for distance in range(1, s.members):
            if (peer := below(s, distance)) != s.root:
                move_share(s, steps, SEND, peer, peer if s.rank == s.root else s.rank, leg, index)


# Rows that go straight to where they belong

cdef inline bint row_goes(Schedule* s, int source, int target) noexcept nogil:
    if s.kind == GATHER:
        return target == s.root
    return s.kind != SCATTER or source == s.root


cdef Row row_between(Schedule* s, int source, int target, uint64_t leg) noexcept nogil:
    """Only the side of it that this member knows is set."""
    cdef Row row
    cdef uint64_t offset = leg * s.span
    memset(&row, 0, sizeof(row))
    if source == s.rank and (s.kind == SCATTER or s.kind == ALLTOALL):
        row.source = in_row(s, DATA, target, data_row(s, target), offset)
        row.whole = data_row_size(s, target)
    elif source == s.rank:
        row.source, row.whole = in_row(s, DATA, 0, 0, offset), s.data_size
    if target == s.rank and s.kind == SCATTER:
        row.target, row.whole = in_row(s, OUT, 0, 0, offset), s.out_size
    elif target == s.rank:
        row.target = in_row(s, OUT, source, out_row(s, source), offset)
        row.whole = out_row_size(s, source)
    row.size = leg_size(s, row.whole, leg)
    return row


cdef void move_rows(Schedule* s, Steps* steps, Action action, uint64_t leg) noexcept nogil:
    cdef int distance, source, target
    cdef Row row
    for distance in range(1, s.members):
        source = s.rank if action == SEND else above(s, distance)
        target = below(s, distance) if action == SEND else s.rank
        if row_goes(s, source, target):
            row = row_between(s, source, target, leg)
            if leg * s.span <= row.whole:
                transfer(
                    steps, action, target if action == SEND else source, PARTS,
                    row.source if action == SEND else row.target, row.size, leg + 1, leg * s.span,
                )


cdef void exchange_rows(Schedule* s, Steps* steps, uint64_t leg) noexcept nogil:
    """Where only two members know a row's size, a second roll call confirms that all fitted."""
    cdef uint64_t first, end, ahead
    cdef Row row
    first, end = legs_to_receive(s, leg)
    for ahead in range(first, end):
        move_rows(s, steps, RECEIVE, ahead)
    if leg == 0:
        call_roll(s, steps)
    move_rows(s, steps, SEND, leg)
    if row_goes(s, s.rank, s.rank):
        row = row_between(s, s.rank, s.rank, leg)
        copy(steps, row.source, row.target, row.size)
    wait(steps, leg + 1)
    if s.kind != ALLGATHER and leg + 1 == s.legs:
        call_roll(s, steps)


def simulate(Kind kind, int rank, int members, int root, uint64_t itemsize, data, out, bint flat):
    """The scratch memory and the steps of a call, for Python to follow.

    `data` and `out` are each a size, or an array("Q") of where their rows start and the last ends.
    """
    cdef Schedule s = Schedule(
        kind, rank, members, root, itemsize, 0, 0, NULL, NULL, flat, flat, False, DIRECT,
        0, 0, 0, 0, 0, 0,
    )
    cdef Steps steps = Steps(NULL, 0, 0, False)
    cdef uint64_t stage
    s.data_size, s.out_size = size_of(data, &s.data_rows), size_of(out, &s.out_rows)
    prepare(&s)
    found = []
    try:
        for stage in range(s.stages):
            list_steps(&s, stage, &steps)
            found += [
                (
                    <int>step.action, step.peer, <int>step.flow, step.due, <int>step.source.space,
                    step.source.offset, <int>step.target.space, step.target.offset, step.size,
                    step.blocks, step.stride,
                )
                for step in steps.items[:steps.count]
            ]
    finally:
        free(steps.items)
    return s.scratch, found


cdef uint64_t size_of(value, uint64_t** rows) except? 0:
    if isinstance(value, int):
        return value
    rows[0] = <uint64_t*><size_t>value.buffer_info()[0]
    return value[-1]
