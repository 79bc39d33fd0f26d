"""Numbers of bytes as messages give them."""

MIB = 2**20
GIB = 2**30


def format_size(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / MIB:.0f} MiB"
