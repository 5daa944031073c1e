// As much of MessagePack as a code object's metadata uses.
#pragma once

#include "base.h"

struct Packed {
  u64 number = 0;
  string text;
  vector<Packed> items;  // of an array, or a map's keys and values in turn

  // The value of a key, or an empty one.
  const Packed& operator[](const string& key) const {
    static const Packed nothing;
    for (size_t n = 0; n < items.size(); n += 2)
      if (items[n].text == key) return items[n + 1];
    return nothing;
  }

  static Packed read(const u8*& next) {
    auto big_endian = [&](int bytes) {
      u64 value = 0;
      while (bytes--) value = value << 8 | *next++;
      return value;
    };
    Packed packed;
    u64 items = 0, letters = 0;
    u8 tag = *next++;
    if (tag < 0x80) packed.number = tag;
    else if (tag < 0x90) items = 2 * (tag & 15);
    else if (tag < 0xA0) items = tag & 15;
    else if (tag < 0xC0) letters = tag & 31;
    else if (tag == 0xC2 || tag == 0xC3) packed.number = tag & 1;
    else if (tag >= 0xCC && tag <= 0xCF) packed.number = big_endian(1 << (tag - 0xCC));
    else if (tag >= 0xD9 && tag <= 0xDB) letters = big_endian(1 << (tag - 0xD9));
    else if (tag == 0xDC) items = big_endian(2);
    else if (tag == 0xDE) items = 2 * big_endian(2);
    else throw Fault("the metadata has the MessagePack tag " + hex(tag));
    packed.text.assign((const char*)next, letters);
    next += letters;
    while (items--) packed.items.push_back(read(next));
    return packed;
  }
};
