"""Telling when memory has run out, and keeping what has been freed at hand."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_MIB = 2**20
_ON_GLIBC = platform.libc_ver()[0] == "glibc"
# From the CPU allocator on Linux and on Windows, C++, the driver, and cuBLAS and its kin.
_EXHAUSTED = re.compile(
    r"can't allocate memory|not enough memory|std::bad_alloc|error: out of memory"
    r"|\bCU[A-Z]+_(STATUS_)?(INTERNAL_ERROR_\w+_)?ALLOC(ATION)?_FAILED"
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. Only torch's own GPU allocator says so by the error's type."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_EXHAUSTED.search(str(error)))


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Stop glibc from handing each batch's activations back to the kernel.

    Otherwise every step faults the same pages in again. The thresholds cannot be read, so they
    end at the values where glibc's own adjustment tops out. A user's own settings are respected.
    """
    tuned = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"} & set(os.environ)
    if tuned or not _ON_GLIBC:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
    libc.mallopt(_M_TRIM_THRESHOLD, 2047 * _MIB)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)
        release_memory()


def release_memory() -> None:
    """Give back the gaps that freed tensors leave in glibc's heap, where no whole model fits."""
    if _ON_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
