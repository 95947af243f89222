"""What the operating system says that a server takes."""


def resident_bytes(process):
    return sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))
