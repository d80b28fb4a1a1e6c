# Doubly linked lists whose nodes lie inside their items, so that removing one takes no search.

cdef struct Node:
    Node* next  # NULL while it is in no list
    Node* previous
    void* item

ctypedef Node List  # a ring through a node that has no item


cdef inline void init_list(List* ring) noexcept nogil:
    ring.next = ring.previous = ring
    ring.item = NULL


cdef inline void* first(List* ring) noexcept nogil:
    """NULL if it is empty."""
    return ring.next.item


cdef inline void* following(Node* node) noexcept nogil:
    """NULL after the last."""
    return node.next.item


cdef inline bint is_linked(Node* node) noexcept nogil:
    return node.next != NULL


cdef inline void unlink(Node* node) noexcept nogil:
    """Harmless if it is in no list."""
    if node.next != NULL:
        node.next.previous, node.previous.next = node.previous, node.next
        node.next = NULL


cdef inline void insert_after(Node* place, Node* node, void* item) noexcept nogil:
    node.item, node.previous, node.next = item, place, place.next
    place.next.previous = node
    place.next = node


cdef inline void append(List* ring, Node* node, void* item) noexcept nogil:
    """Takes it out of the list that it was in, if any."""
    unlink(node)
    insert_after(ring.previous, node, item)


cdef inline void prepend(List* ring, Node* node, void* item) noexcept nogil:
    unlink(node)
    insert_after(ring, node, item)


cdef inline void* pop(List* ring) noexcept nogil:
    cdef void* item = ring.next.item
    if item != NULL:
        unlink(ring.next)
    return item


cdef inline void move_all(List* source, List* into) noexcept nogil:
    """Makes `into` a new list with the items of `source`, which is left empty."""
    init_list(into)
    if first(source) != NULL:
        into.next, into.previous = source.next, source.previous
        into.next.previous = into.previous.next = into
        init_list(source)
