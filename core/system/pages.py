"""Bytes that start on a memory page. IREE runs a module from such memory without copying it."""

import io
import mmap
import os


def _new_pages(size: int) -> memoryview:
    return memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY) if size else bytearray())


def read_pages(file: io.BufferedReader) -> memoryview:
    """The rest of the file."""
    pages = _new_pages(os.fstat(file.fileno()).st_size - file.tell())
    file.readinto(pages)
    return pages.toreadonly()


def on_pages(content: bytes | memoryview) -> memoryview:
    """A copy, unless `content` came from `read_pages`."""
    view = memoryview(content).cast("B")
    if view.readonly and isinstance(view.obj, mmap.mmap) and len(view) == len(view.obj):
        return view
    pages = _new_pages(len(view))
    pages[:] = view
    return pages.toreadonly()
