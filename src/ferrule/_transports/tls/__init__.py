"""TLS 1.3 with a pre-shared key around another stream, by an OpenSSL that is found at run time."""
