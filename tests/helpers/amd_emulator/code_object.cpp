#include "code_object.h"

#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <span>

#include "memory.h"

namespace {
template <class T> std::span<const T> table(const vector<u8>& file, u64 offset, u64 count) {
  return {reinterpret_cast<const T*>(file.data() + offset), count};
}
}  // namespace

CodeObject::CodeObject(const u8* elf, int device) : device(device) {
  auto header = read_as<Elf64_Ehdr>(elf);
  if (memcmp(elf, ELFMAG, SELFMAG) || header.e_machine != EM_AMDGPU) throw Fault("this is no code object");
  file.assign(elf, elf + header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr));

  auto segments = table<Elf64_Phdr>(file, header.e_phoff, header.e_phnum);
  for (auto& segment : segments) image_size = std::max(image_size, segment.p_vaddr + segment.p_memsz);
  image = memory::allocate(image_size, device);
  for (auto& segment : segments)
    if (segment.p_type == PT_LOAD) memcpy(image + segment.p_vaddr, &file[segment.p_offset], segment.p_filesz);

  auto sections = table<Elf64_Shdr>(file, header.e_shoff, header.e_shnum);
  for (auto& section : sections) {
    if (section.sh_type == SHT_RELA) throw Fault("relocations are not emulated");
    if (section.sh_type == SHT_NOTE) {
      const u8* note = &file[section.sh_offset + sizeof(Elf64_Nhdr) + sizeof "AMDGPU\0"];
      metadata = Packed::read(note);
    }
    if (section.sh_type == SHT_DYNSYM)
      for (auto& symbol : table<Elf64_Sym>(file, section.sh_offset, section.sh_size / sizeof(Elf64_Sym)))
        symbols.emplace_back((char*)&file[sections[section.sh_link].sh_offset + symbol.st_name], symbol.st_value);
  }
  const string& target = metadata["amdhsa.target"].text;
  chip = target.substr(target.find("gfx"));
  chip = chip.substr(0, chip.find(':'));
}

CodeObject::~CodeObject() {
  for (Kernel* kernel : kernels) delete kernel;
  memory::release(image);
}

Kernel* CodeObject::kernel(const string& name) {
  for (const Packed& described : metadata["amdhsa.kernels"].items)
    for (auto& [symbol, offset] : symbols)
      if (described[".name"].text == name && described[".symbol"].text == symbol) {
        auto descriptor = read_as<Descriptor>(image + offset);
        int generation = std::stoi(chip.substr(3, chip.size() - 5));
        int lanes = descriptor.properties >> 10 & 1 ? 32 : 64;
        int registers = ((descriptor.resources1 & 63) + 1) * 8, accumulator = ((descriptor.resources3 & 63) + 1) * 4;
        u64 entry = u64(image) + offset + descriptor.entry;
        if (descriptor.preload) entry += 256;  // past the code for firmware that preloads no arguments
        return kernels.emplace_back(
            new Kernel{*this, name, described, descriptor, entry, generation, lanes, registers, accumulator});
      }
  return nullptr;
}

Line& CodeObject::line_at(u64 address) {
  if (lines.empty()) disassemble();
  u64 word = (address - u64(image)) / 4;
  if (word >= lines.size() || !lines[word].bytes) throw Fault("there is no instruction at " + hex(address));
  return lines[word];
}

// llvm-objdump prints a tab, the instruction, "//", its address, a colon and its words.
void CodeObject::disassemble() {
  int copy = memfd_create("code object", 0);
  if (write(copy, file.data(), file.size()) != ssize_t(file.size())) throw Fault("the code object cannot be copied");
  string features = chip.starts_with("gfx9") ? "" : " --mattr=+real-true16";  // to tell a register's halves apart
  FILE* listing = popen(("'" OBJDUMP "' -d" + features + " /dev/fd/" + std::to_string(copy)).c_str(), "r");
  lines.resize(image_size / 4);
  for (char row[1024]; listing && fgets(row, sizeof row, listing);) {
    char* comment = strstr(row, "// ");
    if (row[0] != '\t' || !comment) continue;
    char* next;
    Line& line = lines.at(strtoul(comment + 3, &next, 16) / 4);
    line.text.assign(row + 1, comment);
    line.text.erase(line.text.find_last_not_of(' ') + 1);
    line.first_word = strtoul(++next, nullptr, 16);
    for (; next[0] == ' ' && isxdigit(next[1]); next += 9) line.bytes += 4;
  }
  close(copy);
  if (!listing || pclose(listing)) throw Fault(OBJDUMP " failed");
}
