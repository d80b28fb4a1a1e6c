"""A stream that encrypts another. Until it has one, the handshake passes its bytes in and out.

A record cannot be taken back once it is sealed, so no more is sealed than the inner stream has room
for. If that still refuses some, `write` does not count those bytes as taken: they are `sealed`, the
caller offers them again, and they count once their records have gone.
"""

cimport cython
from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcpy, strcmp, strcpy
from posix.uio cimport iovec

from ferrule._base.descriptors cimport generation
from ferrule._base.segments cimport is_in_file
from ferrule._protocol.stream cimport BROKEN, FAILED, LOST, CauseKind, Stream, set_cause
from ferrule._transports.tls cimport libssl
from ferrule._transports.tls.libssl cimport openssl, take_error

from ferrule._base.errors import AuthenticationError, ProtocolError

cdef enum:
    KEY_SIZE = 32
    RECORD = 16 << 10  # the most plain bytes in one
    RECORD_OVERHEAD = 22
    KEY_UPDATE_SIZE = 27
    BATCH = 8 * RECORD  # sealed for one write
    MAX_OUTPUT = 4 * BATCH
    MAX_INPUT = 4 * RECORD  # for one call, or records without data could keep it from returning
    WRITE_COST = 1024  # what a write may use of the inner stream's room, besides its bytes
    RECORDS_PER_KEY = 1 << 23  # RFC 8446 allows AES-GCM 2**24.5

cdef const char* IDENTITY = "ferrule"
cdef const char* SLOW_PATH = (
    "encryption rules out zero-copy; on a trusted fabric, pass encrypt=False on both sides"
)
cdef void* context = NULL
cdef void* bio_method = NULL


def configure():
    """Once, after `libssl.load`. Raises OSError."""
    global context, bio_method
    cdef void* made = openssl.SSL_CTX_new(openssl.TLS_method())
    cdef void* no_roots = openssl.X509_STORE_new()
    bio_method = openssl.BIO_meth_new(
        openssl.BIO_get_new_index() | libssl.BIO_TYPE_SOURCE_SINK, "ferrule"
    )
    if made == NULL or no_roots == NULL or bio_method == NULL or not (
        openssl.SSL_CTX_ctrl(made, libssl.SSL_CTRL_SET_MIN_PROTO_VERSION, libssl.TLS1_3_VERSION,
                             NULL)
        and openssl.SSL_CTX_ctrl(made, libssl.SSL_CTRL_SET_MAX_PROTO_VERSION,
                                 libssl.TLS1_3_VERSION, NULL)
        and openssl.SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256")
        and openssl.SSL_CTX_set_num_tickets(made, 0)
        and openssl.SSL_CTX_set_max_early_data(made, 0)
        and openssl.BIO_meth_set_read(bio_method, read_ciphertext)
        and openssl.BIO_meth_set_write(bio_method, write_ciphertext)
        and openssl.BIO_meth_set_ctrl(bio_method, control)
    ):
        raise OSError(f"it cannot set up TLS 1.3: {take_error().decode()}")
    openssl.SSL_CTX_set_cert_store(made, no_roots)
    openssl.SSL_CTX_clear_options(
        made, libssl.SSL_OP_ALLOW_NO_DHE_KEX | libssl.SSL_OP_ENABLE_MIDDLEBOX_COMPAT
    )
    openssl.SSL_CTX_ctrl(made, libssl.SSL_CTRL_SET_SESS_CACHE_MODE, 0, NULL)
    openssl.SSL_CTX_ctrl(made, libssl.SSL_CTRL_MODE, libssl.SSL_MODE_RELEASE_BUFFERS, NULL)
    openssl.SSL_CTX_set_psk_client_callback(made, client_key)
    openssl.SSL_CTX_set_psk_server_callback(made, server_key)
    context = made


@cython.final
cdef class Fed(Stream):
    """What the handshake has read from its socket."""

    cdef bytes data
    cdef char* start
    cdef size_t size

    cdef size_t peek(self, char** data) noexcept nogil:
        data[0] = self.start
        return self.size

    cdef void consume(self, size_t count) noexcept nogil:
        self.start, self.size = self.start + count, self.size - count

    cdef bytes replace(self, bytes data):
        cdef bytes rest = self.start[:self.size] if self.size else b""
        self.data, self.start, self.size = data, data, len(data)
        return rest


@cython.final
cdef class TlsStream(Stream):
    cdef Stream inner
    cdef void* ssl
    cdef unsigned generation
    cdef unsigned char key[KEY_SIZE]
    cdef public uint64_t records_per_key
    cdef uint64_t records  # under the present key
    cdef bint established
    cdef bint deaf  # after `shutdown`, which may throw away part of a record
    cdef bint used  # since the last tick

    cdef char* stage  # a record that has been decrypted
    cdef size_t stage_start, staged, input_left

    cdef char* joined  # small pieces, on their way into one record
    cdef char* output
    cdef size_t output_start, output_end, output_capacity
    cdef size_t known_room

    def __init__(self, bytes key not None, *, bint is_server):
        cdef void* bio = NULL
        if len(key) != KEY_SIZE or context == NULL or self.ssl != NULL:
            raise ValueError("it takes a key of 32 bytes, once OpenSSL has been configured")
        memcpy(self.key, <char*>key, KEY_SIZE)
        self.inner, self.generation, self.records_per_key = Fed(), generation, RECORDS_PER_KEY
        self.ssl = openssl.SSL_new(context)
        if self.ssl == NULL or (bio := openssl.BIO_new(bio_method)) == NULL:
            raise MemoryError
        openssl.BIO_set_data(bio, <void*>self)
        openssl.BIO_set_init(bio, True)
        openssl.SSL_set_bio(self.ssl, bio, bio)
        if is_server:
            openssl.SSL_set_accept_state(self.ssl)
        else:
            # Or a server could ignore the key and show any certificate. With no roots, all fail.
            openssl.SSL_set_verify(self.ssl, libssl.SSL_VERIFY_PEER, NULL)
            openssl.SSL_set_connect_state(self.ssl)

    def __dealloc__(self):
        self.free_all()

    cdef void free_all(self) noexcept nogil:
        if self.generation != generation:  # another thread may have been using it at the fork
            return
        if self.ssl != NULL:
            openssl.SSL_free(self.ssl)
            openssl.OPENSSL_cleanse(self.key, KEY_SIZE)
        self.ssl, self.established = NULL, False
        self.staged = self.output_start = self.output_end = 0
        self.free_buffers()

    cdef void free_buffers(self) noexcept nogil:
        free(self.stage)
        free(self.joined)
        free(self.output)
        self.stage = self.joined = self.output = NULL
        self.output_capacity = 0

    # For the handshake

    def feed(self, bytes data not None):
        (<Fed?>self.inner).replace(self.take_unread() + data)

    def take_unread(self):
        return (<Fed?>self.inner).replace(b"")

    def take_output(self):
        cdef size_t size = self.output_end
        self.output_end = 0
        return self.output[:size] if size else b""

    def shake_hands(self):
        """Returns whether the peer has proved the key, or false if more has to be fed."""
        cdef int result
        if self.ssl == NULL:
            raise ValueError("the stream is closed")
        self.input_left = MAX_INPUT
        openssl.ERR_clear_error()
        result = openssl.SSL_do_handshake(self.ssl)
        if result != 1:
            if openssl.SSL_get_error(self.ssl, result) == libssl.SSL_ERROR_WANT_READ:
                return False
            raise AuthenticationError(take_error().decode())
        if not openssl.SSL_session_reused(self.ssl):
            raise AuthenticationError("it did not use the key")
        openssl.OPENSSL_cleanse(self.key, KEY_SIZE)
        self.established = True
        return True

    def encrypt(self, bytes data not None):
        cdef iovec piece = iovec(<char*>data, len(data))
        if not self.seal(&piece, 0, len(data)):
            raise ProtocolError(self.fault.text.decode())
        return self.take_output()

    def decrypt(self):
        """One record at most, since what follows the handshake's last may not be TLS."""
        cdef char* data
        cdef size_t size = self.peek(&data)
        if self.fault.kind:
            raise ProtocolError(self.fault.text.decode())
        self.consume(size)
        return data[:size] if size else b""

    def attach(self, Stream inner not None):
        """Takes it over. The records go on there from where the handshake's ended."""
        self.inner, self.name, self.fd = inner, inner.name, inner.fd
        self.cheap_peek, self.resets = inner.cheap_peek, inner.resets
        if inner.name == "rdma":
            strcpy(self.slow_path, SLOW_PATH)
        inner.on_change = self.report_change

    def stats(self):
        return {"adapters": self.inner.stats().get("adapters", [])}

    def report_change(self):
        if self.on_change is not None:
            self.on_change()

    # Writing

    cdef size_t write(self, iovec* pieces, int count) noexcept nogil:
        cdef size_t offered = 0, taken = 0, step
        cdef int index
        for index in range(count):
            offered += (step := pieces[index].iov_len)
            if step >= BATCH and not is_in_file(<char*>pieces[index].iov_base + step - 1):
                set_cause(&self.fault, FAILED, "a buffer cannot be read; was its file truncated?")
        while not self.fault.kind and self.flush():
            step = min(self.sealed, offered - taken)
            self.sealed, taken = self.sealed - step, taken + step
            if taken == offered or (step := self.fit(min(offered - taken, <size_t>BATCH))) == 0:
                break
            if self.seal(pieces, taken, step):
                self.sealed = step
        self.follow_inner()
        return taken

    cdef size_t fit(self, size_t size) noexcept nogil:
        """How many of so many bytes the inner stream has room for, once they are records."""
        cdef size_t overhead = (size // RECORD + 1) * RECORD_OVERHEAD + KEY_UPDATE_SIZE
        if self.cheap_peek or self.known_room < size + overhead:  # else asking is a system call
            self.known_room = self.inner.room()
        size = min(size, self.known_room - min(self.known_room, overhead))
        self.known_room -= min(self.known_room, size + overhead + WRITE_COST)
        return size

    cdef bint seal(self, iovec* pieces, size_t offset, size_t size) noexcept nogil:
        """Adds records to the output, for `size` bytes from `offset` on."""
        cdef size_t length, filled, step
        cdef char* data
        if not self.established:
            return self.fail(FAILED, "TLS is not set up", "no handshake")
        while size:
            length, filled = min(size, <size_t>RECORD), 0
            while filled < length:
                while offset >= pieces.iov_len:
                    offset, pieces = offset - pieces.iov_len, pieces + 1
                data = <char*>pieces.iov_base + offset
                step = min(pieces.iov_len - offset, length - filled)
                if step < length:
                    if not self.need(&self.joined):
                        return False
                    memcpy(self.joined + filled, data, step)
                    data = self.joined
                filled, offset = filled + step, offset + step
            if not self.seal_record(data, length):
                return self.fail(FAILED, "cannot encrypt", take_error())
            size -= length
        return True

    cdef bint seal_record(self, char* data, int size) noexcept nogil:
        if self.records >= self.records_per_key:
            self.records = 0
            if not openssl.SSL_key_update(self.ssl, libssl.SSL_KEY_UPDATE_NOT_REQUESTED):
                return False
        self.records += 1
        return openssl.SSL_write(self.ssl, data, size) == size

    cdef bint add_output(self, const char* data, size_t size) noexcept nogil:
        cdef size_t end = self.output_end + size
        cdef char* grown
        if end > self.output_capacity:
            if end > MAX_OUTPUT or (grown := <char*>realloc(self.output, 2 * end)) == NULL:
                return False
            self.output, self.output_capacity = grown, 2 * end
        memcpy(self.output + self.output_end, data, size)
        self.output_end, self.used = end, True
        return True

    cdef bint flush(self) noexcept nogil:
        """Returns whether the inner stream has all the output, and may be given more."""
        cdef iovec rest
        if self.output_end:
            rest.iov_base = self.output + self.output_start
            rest.iov_len = self.output_end - self.output_start
            self.output_start += self.inner.write(&rest, 1)
            if self.output_start < self.output_end:
                self.known_room = 0
                if self.inner.unwritable or self.inner.fault.kind:
                    # These records will never go, so their sends must not count as done.
                    self.sealed = self.output_start = self.output_end = 0
                    self.unwritable = True
                return False
            self.output_start = self.output_end = 0
        return not self.unwritable

    # Reading

    cdef size_t peek(self, char** data) noexcept nogil:
        if self.staged == 0 and self.has_input() and self.need(&self.stage):
            self.stage_start = 0
            self.staged = self.open_record(self.stage)
        data[0] = self.stage + self.stage_start
        return self.staged

    cdef void consume(self, size_t count) noexcept nogil:
        self.stage_start += count
        self.staged -= count

    cdef size_t read(self, iovec* pieces, int count) noexcept nogil:
        cdef size_t total = 0, filled = 0, size
        cdef char* data
        while count:
            if self.staged == 0 and pieces.iov_len - filled >= RECORD:
                size = self.open_record(<char*>pieces.iov_base + filled) if self.has_input() else 0
            elif size := min(self.peek(&data), pieces.iov_len - filled):
                memcpy(<char*>pieces.iov_base + filled, data, size)
                self.consume(size)
            if size == 0:
                break
            total, filled = total + size, filled + size
            if filled == pieces.iov_len:
                pieces, count, filled = pieces + 1, count - 1, 0
        return total

    cdef bint has_input(self) noexcept nogil:
        """OpenSSL does not read ahead and is given room for any record, so it holds none back."""
        cdef char* data
        cdef size_t size
        if self.fault.kind or not self.established:
            return False
        size = self.inner.peek(&data)
        self.corked = self.inner.corked
        if size == 0 and self.inner.fault.kind:
            set_cause(&self.fault, self.inner.fault.kind, self.inner.fault.text)
        elif size and self.deaf:
            self.inner.consume(size)
        return size and not self.deaf

    cdef size_t open_record(self, char* into) noexcept nogil:
        """OpenSSL writes there only once the record has proved genuine."""
        cdef int size
        self.input_left = MAX_INPUT
        openssl.ERR_clear_error()
        size = openssl.SSL_read(self.ssl, into, RECORD)
        if size <= 0 and openssl.SSL_get_error(self.ssl, size) != libssl.SSL_ERROR_WANT_READ:
            self.fail(BROKEN, "a TLS record was damaged or forged", take_error())
        return max(size, 0)

    cdef size_t take_input(self, char* into, size_t room) noexcept nogil:
        cdef char* data
        cdef size_t size = min(self.input_left, room)
        if size and (size := min(self.inner.peek(&data), size)):
            memcpy(into, data, size)
            self.inner.consume(size)
            self.input_left -= size
        return size

    # The rest is the inner stream's

    cdef inline void follow_inner(self) noexcept nogil:
        """A loss is left to `has_input`, since it must come after all that arrived."""
        self.corked = self.inner.corked
        if self.inner.fault.kind and self.inner.fault.kind != LOST:
            set_cause(&self.fault, self.inner.fault.kind, self.inner.fault.text)

    cdef int arm(self, bint writing) noexcept nogil:
        return 0 if self.staged or self.fault.kind else self.inner.arm(writing)

    cdef void progress(self, bint woken) noexcept nogil:
        self.inner.progress(woken)
        self.follow_inner()

    cdef void tick(self, double now) noexcept nogil:
        if not self.used and not self.staged and not self.output_end:
            self.free_buffers()
        self.used = False
        self.inner.tick(now)
        self.keepalive = self.inner.keepalive
        self.follow_inner()

    cdef uint64_t undelivered(self) noexcept nogil:
        return self.inner.undelivered()

    cdef bint shutdown(self) noexcept nogil:
        self.deaf = True
        return self.inner.shutdown() and not self.sealed

    cdef void disconnect(self) noexcept nogil:
        """Freeing takes OpenSSL's locks, so it is left to the thread that a fork waits for."""
        self.inner.disconnect()
        self.fd, self.staged, self.corked, self.established = -1, 0, False, False

    def close(self):
        Stream.close(self)
        self.inner.close()
        self.free_all()

    cdef bint need(self, char** buffer) noexcept nogil:
        self.used = True
        if buffer[0] == NULL:
            buffer[0] = <char*>malloc(RECORD)
            if buffer[0] == NULL:
                set_cause(&self.fault, FAILED, "out of memory")
        return buffer[0] != NULL

    cdef bint fail(self, CauseKind kind, const char* what, const char* why) noexcept nogil:
        cdef char text[124]
        snprintf(text, sizeof(text), "%s (%s)", what, why)
        set_cause(&self.fault, kind, text)
        return False


# OpenSSL's callbacks

cdef int read_ciphertext(void* bio, char* into, int room) noexcept nogil:
    cdef void* stream = openssl.BIO_get_data(bio)
    cdef size_t size = (<TlsStream>stream).take_input(into, room)
    openssl.BIO_clear_flags(bio, libssl.BIO_FLAGS_RETRY_READ)
    if size == 0:
        openssl.BIO_set_flags(bio, libssl.BIO_FLAGS_RETRY_READ)
        return -1
    return size


cdef int write_ciphertext(void* bio, const char* data, int size) noexcept nogil:
    cdef void* stream = openssl.BIO_get_data(bio)
    openssl.BIO_clear_flags(bio, libssl.BIO_FLAGS_RETRY_READ)
    return size if (<TlsStream>stream).add_output(data, size) else -1


cdef long control(void* bio, int command, long number, void* pointer) noexcept nogil:
    return command == libssl.BIO_CTRL_FLUSH


cdef unsigned server_key(void* ssl, const char* identity, unsigned char* key,
                         unsigned room) noexcept nogil:
    cdef void* stream = openssl.BIO_get_data(openssl.SSL_get_rbio(ssl))
    if room < KEY_SIZE or identity == NULL or strcmp(identity, IDENTITY):
        return 0
    memcpy(key, (<TlsStream>stream).key, KEY_SIZE)
    return KEY_SIZE


cdef unsigned client_key(void* ssl, const char* hint, char* identity, unsigned identity_room,
                         unsigned char* key, unsigned room) noexcept nogil:
    snprintf(identity, identity_room, "%s", IDENTITY)
    return server_key(ssl, identity, key, room)
