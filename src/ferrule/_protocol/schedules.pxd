from libc.stdint cimport uint64_t

cpdef enum Kind:  # of a call. It is wire format
    BARRIER = 1
    BROADCAST = 2
    ALLREDUCE = 3
    REDUCE = 4
    REDUCE_SCATTER = 5
    ALLGATHER = 6
    GATHER = 7
    SCATTER = 8
    ALLTOALL = 9

cpdef enum Action:
    SEND  # starts to send `source`
    RECEIVE  # starts to receive `target`
    WAIT  # for every transfer that is due by then
    COPY
    COMBINE  # the blocks, in the order of ranks, with `source` for this member's own
    TURN  # stores the windows of the leg before `due`, and loads those of that leg

cpdef enum Space:
    DATA
    OUT  # the same memory as DATA, for a call in place
    SCRATCH

cpdef enum Flow:  # each has a tag of its own
    ROLL_CALL = 2  # its messages begin with the call's header
    PARTS = 3
    RESULTS = 4

cdef enum Method:
    CARRIED  # the roll call carries the data
    RELAYED  # through other members, in a logarithmic number of rounds
    DIRECT

cdef struct Place:
    Space space
    uint64_t offset

cdef struct Step:
    Action action
    int peer
    Flow flow
    uint64_t due
    Place source, target
    uint64_t size
    uint64_t blocks, stride  # in the scratch memory; block j is that of rank + j
    uint64_t earlier  # bytes of the same row, in the legs before

cdef struct Steps:  # all zeros is an empty one
    Step* items
    size_t count, capacity
    bint short_of_memory

cdef struct Schedule:
    Kind kind
    int rank, members, root
    uint64_t itemsize
    uint64_t data_size, out_size
    uint64_t* data_rows  # where each rank's row starts and the last ends; NULL if they are equal
    uint64_t* out_rows
    bint flat_data, flat_out  # contiguous and aligned, so that COMBINE may work there
    bint windowed  # DATA and OUT hold only one leg at a time
    # Set by `prepare`.
    Method method
    uint64_t piece, slices
    uint64_t stages, scratch
    uint64_t legs, span  # a leg has up to `span` bytes of each row


cdef void prepare(Schedule* schedule) noexcept nogil
cdef void list_steps(Schedule* schedule, uint64_t stage, Steps* steps) noexcept nogil
cpdef uint64_t row_span(int members) noexcept nogil
cdef uint64_t data_row(Schedule* schedule, int rank) noexcept nogil
cdef uint64_t out_row(Schedule* schedule, int rank) noexcept nogil
