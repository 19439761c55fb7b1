// Tensors in and out of our C++, through torch's stable C interface alone. Follows shims.h, host.h and arena.h.
// Errors are exceptions: AOTInductor's entry point catches them and reports their text.
#include <torch/csrc/stable/c/shim.h>

#include <dlfcn.h>

#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace equi_export {
namespace {

using Shape = std::vector<int64_t>;
using Owned = std::unique_ptr<AtenTensorOpaque, decltype(&aoti_torch_delete_tensor_object)>;

void check(AOTITorchError status) {
  if (status != AOTI_TORCH_SUCCESS) throw std::runtime_error("a call into torch failed");
}

template <class Value>
Value get(AOTITorchError (*getter)(AtenTensorHandle, Value*), AtenTensorHandle tensor) {
  Value value;
  check(getter(tensor, &value));
  return value;
}

Shape shape_of(AtenTensorHandle tensor) {
  const int64_t* sizes = get(aoti_torch_get_sizes, tensor);
  return Shape(sizes, sizes + get(aoti_torch_get_dim, tensor));
}

std::string text(const Shape& shape) {
  std::string joined;
  for (int64_t size : shape) joined += (joined.empty() ? "" : ", ") + std::to_string(size);
  return "[" + joined + "]";
}

Shape strides_of(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t i = shape.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * std::max<int64_t>(shape[i - 1], 1);
  return strides;
}

Owned allocate(const Shape& shape, int32_t dtype, AtenTensorHandle beside) {
  const Shape strides = strides_of(shape);
  AtenTensorHandle tensor;
  check(aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype, get(aoti_torch_get_device_type, beside),
                                 get(aoti_torch_get_device_index, beside), &tensor));
  return Owned(tensor, aoti_torch_delete_tensor_object);
}

Arena arena;

// A kernel's output. It is in the arena only if the package copies out what it returns.
Owned allocate_result(const Shape& shape, int32_t dtype, AtenTensorHandle beside) {
  if (!EQUI_KEEPS_MEMORY) return allocate(shape, dtype, beside);
  size_t ticket;
  void* data = arena.acquire(shape[0] * shape[1] * aoti_torch_dtype_element_size(dtype), &ticket);
  const auto release = [](void* data, void* ticket) { arena.release(data, reinterpret_cast<size_t>(ticket)); };
  AtenTensorHandle tensor;
  check(torch_from_blob(data, 2, shape.data(), strides_of(shape).data(), 0, dtype, aoti_torch_device_type_cpu(), -1, &tensor,
                        aoti_torch_layout_strided(), nullptr, 0, release, reinterpret_cast<void*>(ticket)));
  return Owned(tensor, aoti_torch_delete_tensor_object);
}

Threads threads() {
  uint32_t count;
  check(torch_get_num_threads(&count));
  return {count, torch_parallel_for};
}

Owned contiguous_copy(AtenTensorHandle tensor, int32_t dtype) {
  Owned copy = allocate(shape_of(tensor), dtype, tensor);
  check(aoti_torch_copy_(copy.get(), tensor, 0));
  return copy;
}

// The tensor's data as a kernel needs it. A copy, if one is made, lives as long as `copies`.
void* data_of(AtenTensorHandle tensor, const Shape& shape, int32_t dtype, std::vector<Owned>& copies) {
  if (shape_of(tensor) != shape || get(aoti_torch_get_dtype, tensor) != dtype)
    throw std::invalid_argument("a kernel needs an operand of shape " + text(shape) + " and its own type, got " +
                                text(shape_of(tensor)));
  if (!get(aoti_torch_is_contiguous, tensor)) tensor = copies.emplace_back(contiguous_copy(tensor, dtype)).get();
  return get(aoti_torch_get_data_ptr, tensor);
}

// Where a block product's plan has these numbers.
enum { PLAN_INPUT_SIZE = 1, PLAN_CLASSES = 3 };

int32_t float_type(int64_t element_bytes) { return element_bytes == 4 ? aoti_torch_dtype_float32() : aoti_torch_dtype_float64(); }

AOTITorchError give(std::vector<Owned>& results, Results outputs) {
  for (size_t i = 0; i < results.size(); ++i) *outputs.begin()[i] = results[i].release();
  return AOTI_TORCH_SUCCESS;
}

const Host* host() {
  // Looked up once: a host is loaded before the packages that it runs, and a search that fails is slow.
  static const auto function = EQUI_BORROWS ? reinterpret_cast<HostFunction>(dlsym(RTLD_DEFAULT, HOST_SYMBOL)) : nullptr;
  return function ? function() : nullptr;
}

// Compiled code expects these very strides, and data that starts on a boundary of 16 bytes.
bool is_plain(AtenTensorHandle tensor) {
  const Shape expected = strides_of(shape_of(tensor));
  return std::equal(expected.begin(), expected.end(), get(aoti_torch_get_strides, tensor)) &&
         reinterpret_cast<uintptr_t>(get(aoti_torch_get_data_ptr, tensor)) % 16 == 0;
}

AOTITorchError accept(AtenTensorHandle input, const Shape& shape, const int64_t* lower, const int64_t* upper, int32_t dtype,
                      int32_t device, const std::string& name, const std::string& dtype_name, AtenTensorHandle* output) {
  const int32_t given = get(aoti_torch_get_dtype, input);
  if (given != dtype && !(dtype == aoti_torch_dtype_int64() && given == aoti_torch_dtype_int32()))
    throw std::invalid_argument(name + " must be " + dtype_name);
  if (get(aoti_torch_get_device_type, input) != device) throw std::invalid_argument(name + " is on the wrong device");
  if (shape_of(input) != shape)
    throw std::invalid_argument(name + " must have shape " + text(shape) + ", got " + text(shape_of(input)));
  for (size_t i = 0; i < shape.size(); ++i)
    if (shape[i] < lower[i] || (upper[i] >= 0 && shape[i] > upper[i]))
      throw std::invalid_argument("axis " + std::to_string(i) + " of " + name + " has size " + std::to_string(shape[i]) +
                                  ", outside the exported range from " + std::to_string(lower[i]) +
                                  (upper[i] >= 0 ? " to " + std::to_string(upper[i]) : " up"));
  if (EQUI_BORROWS && given == dtype && is_plain(input)) return aoti_torch_new_tensor_handle(input, output);
  // The compiled code of a user's own module may write over this result.
  *output = contiguous_copy(input, dtype).release();
  return AOTI_TORCH_SUCCESS;
}

Owned first_rows(AtenTensorHandle matrix, int64_t rows) {
  const Shape shape{rows, shape_of(matrix).at(1)};
  AtenTensorHandle view;
  check(aoti_torch__reinterpret_tensor(matrix, 2, shape.data(), strides_of(shape).data(), 0, &view));
  return Owned(view, aoti_torch_delete_tensor_object);
}

// Returns `x` with the rows of the ghosts added or, in reverse, summed into those of their owners.
AOTITorchError exchange_rows(AtenTensorHandle x, int64_t rows, bool reverse, AtenTensorHandle* output) {
  const Shape given = shape_of(x), all{std::max(given.at(0), rows), given.at(1)};
  const int32_t dtype = get(aoti_torch_get_dtype, x);
  const bool on_gpu = get(aoti_torch_get_device_type, x) != aoti_torch_device_type_cpu();
  const Host* const lender = host();
  if (!lender && given[0] != rows) throw std::logic_error("an exchange has no host");
  if (!lender && is_plain(x)) return aoti_torch_new_tensor_handle(x, output);

  AtenTensorHandle on_cpu = nullptr;
  if (on_gpu) check(aoti_torch_empty_strided(2, all.data(), strides_of(all).data(), dtype, aoti_torch_device_type_cpu(), -1, &on_cpu));
  const Owned matrix = on_gpu ? Owned(on_cpu, aoti_torch_delete_tensor_object) : allocate_result(all, dtype, x);
  check(aoti_torch_copy_(first_rows(matrix.get(), given[0]).get(), x, 0));
  if (lender)
    lender->exchange(lender->context, get(aoti_torch_get_data_ptr, matrix.get()), all[1], aoti_torch_dtype_element_size(dtype), reverse);
  Owned result = first_rows(matrix.get(), rows);
  if (!on_gpu) return *output = result.release(), AOTI_TORCH_SUCCESS;
  Owned back = allocate({rows, all[1]}, dtype, x);
  check(aoti_torch_copy_(back.get(), result.get(), 0));
  return *output = back.release(), AOTI_TORCH_SUCCESS;
}

}  // namespace

AOTITorchError call_kernel(const Kernel& kernel, Handles inputs, Handles indices, int64_t rows, Sizes output_rows, Results outputs) {
  const int32_t dtype = float_type(kernel.element_bytes);
  std::vector<Owned> copies, results;
  std::vector<void*> operands;
  std::vector<const int64_t*> index_data;
  Shape operand_rows;
  const Operand* operand = kernel.operands;
  for (AtenTensorHandle input : inputs) {
    const auto [size, addressing] = *operand++;
    operand_rows.push_back(addressing == PER_ROW ? rows : addressing == SHARED ? 1 : shape_of(input).at(0));
    operands.push_back(data_of(input, {operand_rows.back(), size}, dtype, copies));
  }
  for (int64_t count : output_rows) {
    operand_rows.push_back(count);
    results.push_back(allocate_result({count, operand++->size}, dtype, *inputs.begin()));
    operands.push_back(get(aoti_torch_get_data_ptr, results.back().get()));
  }
  for (AtenTensorHandle index : indices)
    index_data.push_back(static_cast<const int64_t*>(data_of(index, {rows}, aoti_torch_dtype_int64(), copies)));
  launch(kernel, {rows, operands.data(), operand_rows.data(), index_data.data(), threads()});
  return give(results, outputs);
}

AOTITorchError call_program(const Program& program, Handles inputs, int64_t edges, int64_t atoms, Sizes output_sizes,
                            Sizes output_rows, Results outputs) {
  std::vector<Owned> copies, results;
  std::vector<void*> data;
  Shape bytes;
  const auto add = [&](AtenTensorHandle tensor) {
    const int32_t dtype = get(aoti_torch_get_dtype, tensor);
    data.push_back(data_of(tensor, shape_of(tensor), dtype, copies));
    bytes.push_back(get(aoti_torch_get_numel, tensor) * aoti_torch_dtype_element_size(dtype));
  };
  for (AtenTensorHandle input : inputs) add(input);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Shape shape{output_rows.begin()[i], output_sizes.begin()[i]};
    add(results.emplace_back(allocate_result(shape, float_type(program.element_bytes), *inputs.begin())).get());
  }
  launch(program, {edges, atoms, data.data(), bytes.data(), threads()});
  return give(results, outputs);
}

}  // namespace equi_export

#define EQUI_ACCEPT(DEVICE)                                                                                          \
  extern "C" AOTITorchError aoti_torch_##DEVICE##_equi_accept(                                                       \
      AtenTensorHandle input, const int64_t* sizes, int64_t rank, const int64_t* unhosted_sizes, int64_t,            \
      const int64_t* lower, int64_t, const int64_t* upper, int64_t,                                                  \
      int32_t dtype, const char* name, const char* dtype_name, int64_t margin, const char* assumptions,     \
      AtenTensorHandle* output) {                                                                                    \
    if (margin < 0) throw std::invalid_argument(std::string("this package takes only sizes with ") + assumptions);   \
    if (!equi_export::host()) sizes = unhosted_sizes;                                                                \
    return equi_export::accept(input, {sizes, sizes + rank}, lower, upper, dtype, aoti_torch_device_type_##DEVICE(), \
                               name, dtype_name, output);                                                            \
  }
EQUI_ACCEPT(cpu)
EQUI_ACCEPT(cuda)

#define EQUI_EXCHANGE(DEVICE)                                                                                        \
  extern "C" AOTITorchError aoti_torch_##DEVICE##_exchange_rows(AtenTensorHandle x, int64_t rows, int32_t reverse,   \
                                                                AtenTensorHandle* output) {                          \
    return equi_export::exchange_rows(x, rows, reverse, output);                                                     \
  }
EQUI_EXCHANGE(cpu)
EQUI_EXCHANGE(cuda)

extern "C" AOTITorchError aoti_torch_cpu_equi_require(AtenTensorHandle value, AtenTensorHandle held, const char* message,
                                                      AtenTensorHandle* output) {
  if (!*static_cast<const bool*>(equi_export::get(aoti_torch_get_data_ptr, held))) throw std::invalid_argument(message);
  return aoti_torch_new_tensor_handle(value, output);
}

using namespace equi_export;

extern "C" AOTITorchError aoti_torch_cuda_equi_hand_over(AtenTensorHandle result, AtenTensorHandle* output) {
  *output = contiguous_copy(result, get(aoti_torch_get_dtype, result)).release();
  return AOTI_TORCH_SUCCESS;
}

extern "C" AOTITorchError aoti_torch_cpu_equi_hand_over(AtenTensorHandle result, AtenTensorHandle* output) {
  arena.end_call();
  return aoti_torch_cuda_equi_hand_over(result, output);
}

extern "C" AOTITorchError aoti_torch_cpu_multiply_blocks(AtenTensorHandle x, AtenTensorHandle classes, AtenTensorHandle weights,
                                                         AtenTensorHandle plan, int64_t output_size, AtenTensorHandle* output) {
  const int32_t dtype = get(aoti_torch_get_dtype, weights);
  const int64_t* steps = static_cast<const int64_t*>(get(aoti_torch_get_data_ptr, plan));
  const int64_t rows = shape_of(x).at(0), input_size = steps[PLAN_INPUT_SIZE];
  std::vector<Owned> copies;
  const void* of_rows = steps[PLAN_CLASSES] > 1 ? data_of(classes, {rows}, aoti_torch_dtype_int64(), copies) : nullptr;
  Owned result = allocate_result({rows, output_size}, dtype, x);
  multiply_blocks({int64_t(aoti_torch_dtype_element_size(dtype)), rows, data_of(x, {rows, input_size}, dtype, copies),
                   static_cast<const int64_t*>(of_rows), get(aoti_torch_get_data_ptr, weights), steps,
                   get(aoti_torch_get_data_ptr, result.get()), threads()});
  *output = result.release();
  return AOTI_TORCH_SUCCESS;
}

extern "C" AOTITorchError aoti_torch_cpu_find_distinct(AtenTensorHandle lengths, AtenTensorHandle pairs,
                                                       AtenTensorHandle* kept_lengths, AtenTensorHandle* kept_pairs,
                                                       AtenTensorHandle* which) {
  const int32_t dtype = get(aoti_torch_get_dtype, lengths), int64 = aoti_torch_dtype_int64();
  const int64_t rows = shape_of(lengths).at(0), room = std::max(rows, FEWEST_DISTINCT), stride = 1;
  std::vector<Owned> copies;
  Owned results[] = {allocate({room}, dtype, pairs), allocate({room}, int64, pairs), allocate({rows}, int64, pairs)};
  const auto data = [&](int i) { return static_cast<int64_t*>(get(aoti_torch_get_data_ptr, results[i].get())); };
  const int64_t count =
      find_distinct({int64_t(aoti_torch_dtype_element_size(dtype)), rows, data_of(lengths, {rows}, dtype, copies),
                     static_cast<const int64_t*>(data_of(pairs, {rows}, int64, copies)), data(0), data(1), data(2)});
  check(aoti_torch__reinterpret_tensor(results[0].get(), 1, &count, &stride, 0, kept_lengths));
  check(aoti_torch__reinterpret_tensor(results[1].get(), 1, &count, &stride, 0, kept_pairs));
  *which = results[2].release();
  return AOTI_TORCH_SUCCESS;
}
