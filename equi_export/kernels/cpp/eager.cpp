// The runtime's entry points for Python. Follows kernel.h.
// Each returns a count, or -1 for a bad index, or -2 for any other failure, with a message.
#include <cstdio>
#include <stdexcept>

#define EQUI_ENTRY(NAME, RESULT, ...)                                                  \
  extern "C" int64_t equi_export_##NAME(char* message, size_t capacity, __VA_ARGS__) { \
    try {                                                                              \
      return RESULT;                                                                   \
    } catch (const std::exception& error) {                                            \
      std::snprintf(message, capacity, "%s", error.what());                            \
      return dynamic_cast<const std::out_of_range*>(&error) ? -1 : -2;                 \
    }                                                                                  \
  }

using namespace equi_export;
EQUI_ENTRY(launch, (launch(*kernel, *arguments), 0), const Kernel* kernel, const Arguments* arguments)
EQUI_ENTRY(launch_program, (launch(*program, *tensors), 0), const Program* program, const Tensors* tensors)
EQUI_ENTRY(multiply_blocks, (multiply_blocks(*call), 0), const BlockProduct* call)
EQUI_ENTRY(find_distinct, find_distinct(*call), const Distinct* call)
