// The entry points by which a package's compiled code reaches our C++. Follows kernel.h.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <initializer_list>

namespace equi_export {

// A `Tiling`, as tensors.
struct TiledOperand {
  int64_t operand = -1;
  AtenTensorHandle classes = nullptr, weights = nullptr, plan = nullptr;
};

AOTITorchError call_kernel(const Kernel& kernel, std::initializer_list<AtenTensorHandle> inputs,
                           std::initializer_list<AtenTensorHandle> indices, int64_t rows,
                           std::initializer_list<int64_t> output_rows, std::initializer_list<AtenTensorHandle*> outputs,
                           TiledOperand tiled = {});

}  // namespace equi_export
