cpdef bint on_service_thread() noexcept
