"""The addresses of this host's network interfaces, which Python's library does not list."""

cdef extern from "<sys/socket.h>":
    enum:
        AF_INET, AF_INET6
    struct sockaddr:
        unsigned short sa_family

cdef extern from "<net/if.h>":
    enum:
        IFF_RUNNING, IFF_LOOPBACK

cdef extern from "<ifaddrs.h>":
    struct ifaddrs:
        ifaddrs* ifa_next
        unsigned int ifa_flags
        sockaddr* ifa_addr
    int getifaddrs(ifaddrs** entries)
    void freeifaddrs(ifaddrs* entries)

from ferrule._transports.rdma.verbs cimport fail


def sockaddrs():
    """Of the interfaces that are running, except loopback."""
    cdef ifaddrs* entries
    cdef ifaddrs* entry
    if getifaddrs(&entries):
        fail("getifaddrs")
    found, entry = [], entries
    try:
        while entry != NULL:
            if entry.ifa_addr and entry.ifa_flags & (IFF_RUNNING | IFF_LOOPBACK) == IFF_RUNNING:
                if entry.ifa_addr.sa_family == AF_INET:
                    found.append((<char*>entry.ifa_addr)[:16])
                elif entry.ifa_addr.sa_family == AF_INET6:
                    found.append((<char*>entry.ifa_addr)[:28])
            entry = entry.ifa_next
    finally:
        freeifaddrs(entries)
    return found
