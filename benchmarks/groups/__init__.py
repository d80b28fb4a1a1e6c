"""Collectives: the back end for PyTorch and `ferrule.Group`, beside Gloo and mpi4py."""
