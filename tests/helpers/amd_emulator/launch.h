// Run a kernel's grid.
#pragma once

#include <array>

#include "code_object.h"

using Extent = std::array<u32, 3>;

// `arguments` points to each explicit one, as for hipModuleLaunchKernel.
void launch(const Kernel& kernel, Extent grid, Extent block, void** arguments);
