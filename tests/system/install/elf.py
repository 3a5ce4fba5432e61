"""Reads what a 64-bit little-endian ELF library asks of the system."""

import dataclasses
import struct

_SHT_DYNAMIC, _SHT_GNU_VERNEED = 6, 0x6FFFFFFE
_DT_NEEDED, _DT_RPATH, _DT_RUNPATH = 1, 15, 29


@dataclasses.dataclass
class Needs:
  libraries: set[str]
  search_paths: set[str]
  symbol_versions: set[str]


def needs(data):
  (table,) = struct.unpack_from("<Q", data, 0x28)
  size, count = struct.unpack_from("<HH", data, 0x3A)
  # Each section's type, offset, size, string table and number of entries.
  sections = [
    struct.unpack_from("<4xI16xQQII", data, table + i * size)
    for i in range(count)
  ]

  def string(strings, index):
    start = sections[strings][1] + index
    return data[start : data.index(0, start)].decode()

  found = Needs(set(), set(), set())
  for kind, offset, length, strings, entries in sections:
    if kind == _SHT_DYNAMIC:
      for tag, value in struct.iter_unpack("<qQ", data[offset:][:length]):
        if tag == _DT_NEEDED:
          found.libraries.add(string(strings, value))
        elif tag in (_DT_RPATH, _DT_RUNPATH):
          found.search_paths.add(string(strings, value))
    elif kind == _SHT_GNU_VERNEED:
      for _ in range(entries):
        versions, first, step = struct.unpack_from("<2xH4xII", data, offset)
        position = offset + first
        for _ in range(versions):
          name, skip = struct.unpack_from("<8xII", data, position)
          found.symbol_versions.add(string(strings, name))
          position += skip
        offset += step
  return found
