"""Finds OpenSSL's functions in a shared library."""

from posix.dlfcn cimport RTLD_LOCAL, RTLD_NOW, dlerror, dlopen, dlsym

import os

NAMES = b"""
    TLS_method SSL_CTX_new SSL_CTX_ctrl SSL_CTX_clear_options SSL_CTX_set_ciphersuites
    SSL_CTX_set_num_tickets SSL_CTX_set_max_early_data X509_STORE_new SSL_CTX_set_cert_store
    SSL_CTX_set_psk_client_callback SSL_CTX_set_psk_server_callback SSL_new SSL_free
    SSL_set_verify SSL_set_bio SSL_get_rbio SSL_set_accept_state SSL_set_connect_state
    SSL_do_handshake SSL_session_reused SSL_read SSL_write SSL_key_update SSL_get_error
    BIO_get_new_index BIO_meth_new BIO_meth_set_read BIO_meth_set_write BIO_meth_set_ctrl
    BIO_new BIO_set_data BIO_get_data BIO_set_init BIO_set_flags BIO_clear_flags ERR_get_error
    ERR_reason_error_string ERR_clear_error OPENSSL_cleanse
""".split()

assert len(NAMES) * sizeof(void*) == sizeof(Functions)


def load(str path):
    """Raises OSError. The functions may also be in a library that this one is linked to."""
    global openssl
    cdef Functions found
    cdef void** places = <void**>&found
    cdef bytes encoded = os.fsencode(path), name
    cdef void* library = dlopen(encoded, RTLD_NOW | RTLD_LOCAL)
    if library == NULL:
        raise OSError(os.fsdecode(<bytes>dlerror()))
    for index, name in enumerate(NAMES):
        places[index] = dlsym(library, name)
        if places[index] == NULL:
            raise OSError(f"{path} lacks {name.decode()}")
    openssl = found


cdef const char* take_error() noexcept nogil:
    """The first cause of this thread's last failure, in OpenSSL's words and never the peer's."""
    cdef const char* reason = openssl.ERR_reason_error_string(openssl.ERR_get_error())
    openssl.ERR_clear_error()
    if reason == NULL:
        return "closed, or out of memory"
    return reason
