"""Connections and messages over RDMA, shared memory and TCP."""
