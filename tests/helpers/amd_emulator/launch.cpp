// Workgroups run one after another. In a workgroup each wave runs alone up to a barrier, so a missing one shows.
#include "launch.h"

#include "wave.h"

namespace {
Step decode(const Kernel& kernel, const Line& line) {
  if (starts_with_any(line.text, {"s_wait", "s_nop", "v_nop", "s_delay_alu", "s_clause", "s_setprio",
                                  "s_barrier_signal", "s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)", "s_set_inst_prefetch",
                                  "buffer_gl", "buffer_inv", "buffer_wb", "global_inv", "global_wb"}))
    return [](Wave&) {};  // these are about time and caches, which are not emulated
  size_t join = line.text.find(" :: ");
  Instruction instruction(kernel, line.text.substr(0, join), line.first_word);
  if (join != string::npos) {
    Instruction second(kernel, line.text.substr(join + 4), line.first_word);
    return decode_dual(instruction, second);
  }
  const string& name = instruction.name;
  Step step = decode_matrix(instruction);
  if (!step) step = decode_cross_lane(instruction);
  if (!step && starts_with_any(name, {"s_", "v_s_"}) && !name.starts_with("s_load")) step = decode_scalar(instruction);
  if (!step) step = name.starts_with("v_") ? decode_vector(instruction) : decode_transfer(instruction);
  instruction.check_all_understood();
  return step;
}

void run(const Kernel& kernel, Wave& wave) {
  for (wave.state = Wave::RUNNING; wave.state == Wave::RUNNING;) {
    Line& line = kernel.object.line_at(wave.pc);
    wave.pc += line.bytes;
    try {
      if (!line.step) line.step = decode(kernel, line);
      line.step(wave);
    } catch (const std::exception& error) {
      throw Fault(kernel.name + ": " + line.text + ": " + error.what());
    }
  }
}

// The kernel's arguments in the device's memory, with the hidden ones that HIP adds.
struct Arguments {
  u8* bytes;

  Arguments(const Kernel& kernel, Extent grid, Extent block, void** given) {
    bytes = memory::allocate(kernel.descriptor.argument_bytes + 64, kernel.object.device);  // loads are rounded up
    for (const Packed& argument : kernel.metadata[".args"].items) {
      const string& kind = argument[".value_kind"].text;
      u64 hidden = 0;
      if (kind.starts_with("hidden_block_count")) hidden = grid[kind.back() - 'x'];
      if (kind.starts_with("hidden_group_size")) hidden = block[kind.back() - 'x'];
      const void* value = kind.starts_with("hidden") ? &hidden : *given++;
      memcpy(bytes + argument[".offset"].number, value, argument[".size"].number);
    }
  }
  ~Arguments() { memory::release(bytes); }
};

// As "Initial Kernel Execution State" in LLVM's guide has it. All else is poison.
void set_scalar_registers(Wave& wave, const Kernel& kernel, const u8* arguments, Extent group, u32 number) {
  const Descriptor& descriptor = kernel.descriptor;
  enum { SCRATCH_BUFFER = 0, ARGUMENTS = 3 };
  constexpr int SIZES[] = {4, 2, 2, 2, 2, 2, 1};  // of what each of the properties' first bits asks for
  memset(wave.s, POISON, sizeof wave.s);
  u32* next = wave.s;
  for (int bit = 0; bit < 7; bit++) {
    if (!(descriptor.properties >> bit & 1)) continue;
    if (bit == SCRATCH_BUFFER) next[3] = 1 << 23;
    if (bit == ARGUMENTS) memcpy(next, &arguments, 8);
    next += SIZES[bit];
  }
  memcpy(next, arguments + 4 * (descriptor.preload >> 7), 4 * (descriptor.preload & 127));
  next = wave.s + (descriptor.resources2 >> 1 & 31);
  if (kernel.generation == 12) {
    wave.s[TTMP + 9] = group[0], wave.s[TTMP + 7] = group[1] | group[2] << 16, wave.s[TTMP + 8] = number << 25;
    return;
  }
  for (int axis = 0; axis < 3; axis++)
    if (descriptor.resources2 >> (7 + axis) & 1) *next++ = group[axis];
}

void start(Wave& wave, const Kernel& kernel, const u8* arguments, Extent block, Extent group, u32 number) {
  wave.state = Wave::RUNNING, wave.pc = kernel.entry, wave.lanes = kernel.lanes, wave.device = kernel.object.device;
  wave.scratch.assign(kernel.descriptor.scratch_bytes * kernel.lanes, POISON);
  wave.v.resize(kernel.registers);
  memset(wave.v.data(), POISON, wave.v.size() * sizeof(VectorRegister));
  set_scalar_registers(wave, kernel, arguments, group, number);
  u32 first = number * kernel.lanes;
  wave.set_mask(EXEC, low_bits(std::min<u32>(block[0] * block[1] * block[2] - first, kernel.lanes)));
  for_each_lane(wave.exec(), [&](int lane) {
    u32 thread = first + lane;
    wave.v[0].lane[lane] = thread % block[0] | thread / block[0] % block[1] << 10 | thread / block[0] / block[1] << 20;
  });
}

void run_workgroup(const Kernel& kernel, vector<Wave>& waves) {
  for (bool waits = true; waits;) {
    waits = false;
    for (Wave& wave : waves) {
      if (wave.state != Wave::ENDED) run(kernel, wave);
      waits |= wave.state == Wave::AT_BARRIER;
    }
  }
}
}  // namespace

void launch(const Kernel& kernel, Extent grid, Extent block, void** given) {
  u32 threads = block[0] * block[1] * block[2];
  if (threads > kernel.metadata[".max_flat_workgroup_size"].number) throw Fault(kernel.name + " has too many threads");
  for (int axis = 0; axis < 3; axis++)
    if (!grid[axis] || u64(grid[axis]) * block[axis] >> 32) throw Fault(kernel.name + " has a grid that HIP refuses");
  if ((kernel.descriptor.resources1 >> 12 & 0xFF) != 0xF0)
    throw Fault(kernel.name + " flushes subnormal floats or rounds in another way, which is not emulated");

  Arguments arguments(kernel, grid, block, given);
  vector<Wave> waves((threads + kernel.lanes - 1) / kernel.lanes);
  vector<u8> shared;
  for (u32 z = 0; z < grid[2]; z++)
    for (u32 y = 0; y < grid[1]; y++)
      for (u32 x = 0; x < grid[0]; x++) {
        shared.assign(kernel.descriptor.shared_bytes, POISON);
        for (u32 number = 0; number < waves.size(); number++) {
          start(waves[number], kernel, arguments.bytes, block, {x, y, z}, number);
          waves[number].shared = shared;
        }
        run_workgroup(kernel, waves);
      }
}
