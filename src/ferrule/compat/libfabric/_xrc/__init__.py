"""XRC connections. All but `numbers` is for the service thread, and loads rdma-core."""
