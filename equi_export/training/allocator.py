"""Tuning the C library's allocator for a process that does nothing but train."""

import ctypes

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Let each step reuse the last one's pages.

    By default glibc hands every large tensor back to the system when it is freed, and faulting its
    pages in again costs more than the kernel that fills them. Other C libraries have no such setting.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
