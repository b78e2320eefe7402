// The instruction sets that the CPU kernels can run on, and the one in use.
#pragma once

#include <string>
#include <vector>

namespace uapml::cpu {

// Those that are both compiled and supported by this processor, fastest last.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void set_instruction_set(const std::string& name);

bool has_threads();

}  // namespace uapml::cpu
