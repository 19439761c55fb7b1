// The entry points by which a package's compiled code reaches our C++. Follows kernel.h.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <initializer_list>

namespace equi_export {

using Handles = std::initializer_list<AtenTensorHandle>;
using Sizes = std::initializer_list<int64_t>;
using Results = std::initializer_list<AtenTensorHandle*>;

AOTITorchError call_kernel(const Kernel& kernel, Handles inputs, Handles indices, int64_t rows, Sizes output_rows, Results outputs);
AOTITorchError call_program(const Program& program, Handles inputs, int64_t edges, int64_t atoms, Sizes output_sizes,
                            Sizes output_rows, Results outputs);

}  // namespace equi_export
