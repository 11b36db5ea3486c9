"""Memory shared between processes of one user on one Linux host.

A segment is an anonymous file that peers open through its owner's /proc entry, which only the same
user may do. It has no name in any file system, so it goes when its last process does.
"""

import mmap
import os
import secrets
import weakref
from typing import NamedTuple


class Address(NamedTuple):
    pid: int
    descriptor: int
    name: str
    """Random, so that a process with the same id on another host is not taken for the owner."""

    @property
    def path(self) -> str:
        return f"/proc/{self.pid}/fd/{self.descriptor}"

    def is_open(self) -> bool:
        """Whether the owner is a live process of this host that still holds the segment."""
        try:
            return os.readlink(self.path).startswith(f"/memfd:{self.name}")
        except OSError:
            return False


class Segment:
    """Zeroed memory that other processes can attach to for as long as this object lives."""

    def __init__(self, size: int) -> None:
        if not hasattr(os, "memfd_create"):
            raise OSError("this system has no anonymous shared memory")
        name = f"tileweave-{secrets.token_hex(8)}"
        descriptor = os.memfd_create(name)
        weakref.finalize(self, os.close, descriptor)
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        self.address = Address(os.getpid(), descriptor, name)


def attach(address: Address) -> mmap.mmap:
    if not address.is_open():
        raise OSError("its memory is on another host or in another container")
    with open(address.path, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)
