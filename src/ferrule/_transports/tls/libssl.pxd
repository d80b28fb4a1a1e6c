# The part of OpenSSL's interface that is used. It is the same from 1.1.1 on, and needs no header.

from libc.stdint cimport uint64_t

cdef enum:
    SSL_ERROR_WANT_READ = 2
    SSL_VERIFY_PEER = 1
    SSL_KEY_UPDATE_NOT_REQUESTED = 0
    SSL_CTRL_MODE = 33
    SSL_CTRL_SET_MIN_PROTO_VERSION = 123
    SSL_CTRL_SET_MAX_PROTO_VERSION = 124
    SSL_CTRL_SET_SESS_CACHE_MODE = 44
    SSL_MODE_RELEASE_BUFFERS = 0x10
    SSL_OP_ALLOW_NO_DHE_KEX = 1 << 10
    SSL_OP_ENABLE_MIDDLEBOX_COMPAT = 1 << 20
    TLS1_3_VERSION = 0x304
    BIO_TYPE_SOURCE_SINK = 0x400
    BIO_CTRL_FLUSH = 11
    BIO_FLAGS_RETRY_READ = 0x01 | 0x08

ctypedef int (*BioRead)(void* bio, char* into, int room) noexcept nogil
ctypedef int (*BioWrite)(void* bio, const char* data, int size) noexcept nogil
ctypedef long (*BioControl)(void* bio, int command, long number, void* pointer) noexcept nogil
ctypedef unsigned (*ServerKey)(void* ssl, const char* identity, unsigned char* key,
                               unsigned room) noexcept nogil
ctypedef unsigned (*ClientKey)(void* ssl, const char* hint, char* identity, unsigned identity_room,
                               unsigned char* key, unsigned room) noexcept nogil

cdef struct Functions:  # in the order of NAMES
    void* (*TLS_method)() noexcept nogil
    void* (*SSL_CTX_new)(void* method) noexcept nogil
    long (*SSL_CTX_ctrl)(void* context, int command, long number, void* pointer) noexcept nogil
    uint64_t (*SSL_CTX_clear_options)(void* context, uint64_t options) noexcept nogil
    int (*SSL_CTX_set_ciphersuites)(void* context, const char* names) noexcept nogil
    int (*SSL_CTX_set_num_tickets)(void* context, size_t count) noexcept nogil
    int (*SSL_CTX_set_max_early_data)(void* context, unsigned size) noexcept nogil
    void* (*X509_STORE_new)() noexcept nogil
    void (*SSL_CTX_set_cert_store)(void* context, void* store) noexcept nogil
    void (*SSL_CTX_set_psk_client_callback)(void* context, ClientKey callback) noexcept nogil
    void (*SSL_CTX_set_psk_server_callback)(void* context, ServerKey callback) noexcept nogil
    void* (*SSL_new)(void* context) noexcept nogil
    void (*SSL_free)(void* ssl) noexcept nogil
    void (*SSL_set_verify)(void* ssl, int mode, void* callback) noexcept nogil
    void (*SSL_set_bio)(void* ssl, void* reading, void* writing) noexcept nogil
    void* (*SSL_get_rbio)(void* ssl) noexcept nogil
    void (*SSL_set_accept_state)(void* ssl) noexcept nogil
    void (*SSL_set_connect_state)(void* ssl) noexcept nogil
    int (*SSL_do_handshake)(void* ssl) noexcept nogil
    int (*SSL_session_reused)(void* ssl) noexcept nogil
    int (*SSL_read)(void* ssl, void* into, int room) noexcept nogil
    int (*SSL_write)(void* ssl, const void* data, int size) noexcept nogil
    int (*SSL_key_update)(void* ssl, int kind) noexcept nogil
    int (*SSL_get_error)(void* ssl, int result) noexcept nogil
    int (*BIO_get_new_index)() noexcept nogil
    void* (*BIO_meth_new)(int kind, const char* name) noexcept nogil
    int (*BIO_meth_set_read)(void* method, BioRead function) noexcept nogil
    int (*BIO_meth_set_write)(void* method, BioWrite function) noexcept nogil
    int (*BIO_meth_set_ctrl)(void* method, BioControl function) noexcept nogil
    void* (*BIO_new)(void* method) noexcept nogil
    void (*BIO_set_data)(void* bio, void* data) noexcept nogil
    void* (*BIO_get_data)(void* bio) noexcept nogil
    void (*BIO_set_init)(void* bio, int ready) noexcept nogil
    void (*BIO_set_flags)(void* bio, int flags) noexcept nogil
    void (*BIO_clear_flags)(void* bio, int flags) noexcept nogil
    unsigned long (*ERR_get_error)() noexcept nogil
    const char* (*ERR_reason_error_string)(unsigned long error) noexcept nogil
    void (*ERR_clear_error)() noexcept nogil
    void (*OPENSSL_cleanse)(void* memory, size_t size) noexcept nogil

cdef Functions openssl

cdef const char* take_error() noexcept nogil
