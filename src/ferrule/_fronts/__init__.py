"""The objects that applications hold. Blocking and asyncio ones differ only in how they wait."""
