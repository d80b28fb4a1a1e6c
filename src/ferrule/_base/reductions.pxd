cdef enum Operator:  # in the order of `items.OPERATORS`
    SUM
    PROD
    MIN
    MAX
    MEAN
    AND
    OR
    XOR

cdef enum Number:  # in the order of `items.NUMBERS`
    BOOL
    INT8
    INT16
    INT32
    INT64
    UINT8
    UINT16
    UINT32
    UINT64
    FLOAT16
    BFLOAT16
    FLOAT32
    FLOAT64
    COMPLEX64
    COMPLEX128


# Combines `size` bytes of each operand, from the first to the last. `into` may be one of them.
cdef void reduce(Number number, Operator operator, char* into, char** operands, int count,
                 size_t size) noexcept nogil
