"""The options of `listen` and `connect`, which choose the header."""

from ferrule.compat._plain.settings import CommonOptions, Settings, parse
from ferrule.compat.libfabric._header import LibfabricHeader
from ferrule.compat.libfabric._xrc.protocol import XrcHeader


class LibfabricOptions(CommonOptions, total=False):
    xrc: bool


def for_libfabric(given: LibfabricOptions) -> Settings:
    settings = parse(LibfabricHeader(), given, LibfabricOptions.__annotations__)
    if settings.xrc and settings.shared_receive_queue:
        raise ValueError("an XRC connection has its own receives; leave out shared_receive_queue")
    return settings._replace(header=XrcHeader()) if settings.xrc else settings
