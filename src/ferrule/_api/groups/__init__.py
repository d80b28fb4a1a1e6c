"""`ferrule.Group` and `ferrule.aio.Group`."""
