"""Take one kernel out of a cubin, so that it can be recognised in a library whose other kernels have changed."""

import struct

_OF_ONE_KERNEL = (".text.", ".nv.shared.", ".nv.constant")
_OF_ALL_KERNELS = (".nv.constant3", ".nv.global", ".nv.global.init")  # __constant__ and __device__ variables
_HAS_NO_BYTES = 8  # ELF's SHT_NOBITS


def machine_code(cubin: bytes, kernel: str) -> bytes:
    """Its instructions, with those of the functions that it calls, its constants and the size of its shared memory."""
    (table,), (entry_bytes, count, names) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<3H", cubin, 58)
    sections = [struct.unpack_from("<II16xQQ", cubin, table + number * entry_bytes) for number in range(count)]
    parts = []
    for name_offset, kind, offset, size in sections:
        start = sections[names][2] + name_offset
        name = cubin[start : cubin.index(0, start)].decode()
        if name in _OF_ALL_KERNELS or (name.startswith(_OF_ONE_KERNEL) and name.endswith(f".{kernel}")):
            parts.append(f"{name} {size} ".encode() + (b"" if kind == _HAS_NO_BYTES else cubin[offset : offset + size]))
    return b"".join(sorted(parts))
