"""The objects that applications hold, blocking and for asyncio."""
