// An ELF file of kernels, as HIP loads it.
#pragma once

#include <functional>

#include "msgpack.h"

struct Wave;
using Step = std::function<void(Wave&)>;  // does one instruction

// What the hardware reads to start a kernel. LLVM's "User Guide for AMDGPU Backend" describes its fields.
struct Descriptor {
  u32 shared_bytes, scratch_bytes, argument_bytes, reserved;
  i64 entry;  // from the descriptor's own address
  u32 more_reserved[5], resources3, resources1, resources2;
  u16 properties, preload;
};

// One instruction. It is decoded when it first runs.
struct Line {
  string text;
  u32 first_word = 0, bytes = 0;
  Step step;
};

struct CodeObject;

struct Kernel {
  CodeObject& object;
  string name;
  const Packed& metadata;
  Descriptor descriptor;
  u64 entry;
  int generation;  // 9 for CDNA, 11 or 12 for RDNA
  int lanes;
  int registers;          // vector ones
  int first_accumulator;  // among those
};

struct CodeObject {
  CodeObject(const u8* elf, int device);
  ~CodeObject();
  Kernel* kernel(const string& name);  // or null
  Line& line_at(u64 address);

  string chip;
  int device;

 private:
  void disassemble();

  vector<u8> file;
  Packed metadata;
  u8* image;  // its segments, in the device's memory
  u64 image_size = 0;
  vector<std::pair<string, u64>> symbols;
  vector<Kernel*> kernels;
  vector<Line> lines;  // one for each word of the image
};
