"""Reads from a cubin, which is an ELF file, what its kernels ask of a launch."""

import ctypes
import math
import struct
from dataclasses import dataclass

_HEADER, _SECTION = struct.Struct("<4s4xB23xQQI2xHHHHH"), struct.Struct("<I20xQQ")
_SIZED, _THREADS, _PARAMETER = 4, 0x10, (0x17, 0x45)  # EIFMT_SVAL, EIATTR_REQNTID and EIATTR_KPARAM_INFO(_V2)


@dataclass(frozen=True)
class Entry:
    parameters: int
    threads: int


@dataclass(frozen=True)
class Cubin:
    content: bytes
    target: int
    entries: dict[str, Entry]


def cubin_at(address):
    """Read the cubin at a host address, as the driver does. Returns None if it is not one."""
    if ctypes.string_at(address, 4) != b"\x7fELF":
        return None
    header = _HEADER.unpack(ctypes.string_at(address, _HEADER.size))
    _, abi, programs, sections, flags, program_size, program_count, size, count, names = header
    content = ctypes.string_at(address, max(programs + program_size * program_count, sections + size * count))
    table = [_SECTION.unpack_from(content, sections + size * index) for index in range(count)]
    entries = {}
    for name_offset, start, length in table:
        name = content[table[names][1] + name_offset :].partition(b"\0")[0].decode()
        if name.startswith(".nv.info."):
            entries[name.removeprefix(".nv.info.")] = _entry(content[start : start + length])
    return Cubin(content, (flags >> 8 if abi >= 8 else flags) & 0xFF, entries)


def _entry(attributes):
    parameters = threads = offset = 0
    while offset < len(attributes):
        form, attribute, size = struct.unpack_from("<BBH", attributes, offset)
        parameters += attribute in _PARAMETER
        if attribute == _THREADS:
            threads = math.prod(struct.unpack_from("<3I", attributes, offset + 4))
        offset += 4 + size * (form == _SIZED)
    return Entry(parameters, threads)
