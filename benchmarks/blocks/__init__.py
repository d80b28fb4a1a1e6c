"""Scattered blocks between two processes: ferrule, NIXL, Mooncake and three ceilings."""
