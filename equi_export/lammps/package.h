// SPDX-License-Identifier: MIT
// Opens a potential's package, checks it as `equi_export.load` does, and calls it.
// Every failure is a std::runtime_error whose text is meant to follow the package's name.
#pragma once

#include "json.h"
#include "utils.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <dlfcn.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <fstream>
#include <map>
#include <set>

// Checks the CRC-32 of each member of a zip file. It is of miniz, which LibTorch holds but has no header for.
extern "C" int mz_zip_validate_file_archive(const char* path, unsigned flags, int* error);

namespace equi_export {

using LAMMPS_NS::json, LAMMPS_NS::utils::split_words;

// Nested lists of numbers or flags, in float64.
inline at::Tensor tensor_of(const json& value) {
  if (!value.is_array()) return at::scalar_tensor(value.is_boolean() ? value.get<bool>() : value.get<double>(), at::kDouble);
  std::vector<at::Tensor> rows;
  for (const json& row : value) rows.push_back(tensor_of(row));
  return at::stack(rows);
}

// Such as "sm_90". The driver is asked by name, so that the plugin needs no CUDA toolkit to build.
inline std::string gpu_architecture(int index) {
  constexpr int MAJOR = 75, MINOR = 76;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto ask = [&](const char* name, auto... arguments) {
    const auto function = reinterpret_cast<int (*)(decltype(arguments)...)>(driver ? dlsym(driver, name) : nullptr);
    if (!function) throw std::runtime_error("needs the CUDA driver, and libcuda.so.1 cannot be loaded");
    if (const int code = function(arguments...))
      throw std::runtime_error(fmt::format("cannot use GPU {}: {} gave CUDA error {}", index, name, code));
  };
  int gpu, major, minor;
  ask("cuInit", 0u);
  ask("cuDeviceGet", &gpu, index);
  ask("cuDeviceGetAttribute", &major, MAJOR, gpu);
  ask("cuDeviceGetAttribute", &minor, MINOR, gpu);
  return fmt::format("sm_{}{}", major, minor);
}

const std::string MAIN_MODEL = "model", FLUX_MODEL = "heat_flux";  // as in package/archive.py
using ExtraInputs = std::map<std::string, std::vector<double>>;  // by name, such as total_charge

class Package {
 public:
  double cutoff, shortest_edge = 0;
  int layers;
  std::set<int64_t> elements;
  bool has_exchanges, has_flux, needs_gpu;
  int64_t widest_exchange = 0;  // in bytes for an atom

  // Reads and checks one model of the package. None of its code runs before `load`.
  Package(const std::string& path, const std::string& model) : path(path), model(model) {
    read_manifest();
    check_machine();
    cutoff = field("cutoff");
    layers = field("layers");
    field("elements").get_to(elements);
    has_exchanges = !field("exchanges").is_null();
    for (const int64_t bytes : field("exchanges")) widest_exchange = std::max(widest_exchange, bytes);
    if (const json tables = field("tables"); !tables.is_null()) shortest_edge = tables.at("shortest");
    has_flux = field("heat_flux") == true;
    needs_gpu = field("device") == "cuda";
    const std::map<std::string, at::ScalarType> types{{"int64", at::kLong}, {"bool", at::kBool}, {"float32", at::kFloat}, {"float64", at::kDouble}};
    for (const json& input : field("inputs")) input_types.push_back(types.at(input.at("dtype")));
  }

  // A CUDA package takes GPU number `rank_on_node`, modulo the GPUs of this machine.
  void load(int rank_on_node) {
    if (needs_gpu) {
      const int count = at::hasCUDA() ? at::detail::getCUDAHooks().deviceCount() : 0;
      if (!count) throw std::runtime_error("needs a CUDA GPU, and torch finds none");
      const int index = rank_on_node % count;
      if (const std::string needed = field("gpu_architecture"), found = gpu_architecture(index); found != needed)
        refuse(fmt::format("was built for a GPU of architecture {}, and GPU {} is {}", needed, index, found));
      device = at::Device(at::kCUDA, index);
    }
    const c10::DeviceGuard guard(device);
    loader = std::make_unique<torch::inductor::AOTIModelPackageLoader>(path, model, false, 1, device.index());
    if (const json answer = field("known_answer"); !answer.is_null()) check_answer(answer);
  }

  // Gives the extra inputs these values, or their defaults. Every atom gets the same.
  void set(ExtraInputs given) {
    extra_rows.clear();
    for (const json& input : field("extra_inputs")) {
      const std::string name = input.at("name");
      const bool is_scalar = input.at("width").is_null();
      const size_t width = is_scalar ? 1 : input.at("width").get<size_t>();
      std::vector<double> values;
      if (!input.at("default").is_null()) values.assign(width, input.at("default").get<double>());
      if (auto entry = given.extract(name)) values = entry.mapped();
      if (values.size() != width)
        throw std::runtime_error(fmt::format("needs {} number(s) after `{}` in the pair_style command", width, name));
      for (double value : values) check_value(input, value);
      extra_rows.push_back(tensor_of(is_scalar ? json(values[0]) : json(values)));
    }
    if (!given.empty()) throw std::runtime_error("has no input " + given.begin()->first);
  }

  struct Result {
    at::Tensor energies, edge_gradients, centroid_virials;  // float64, on the CPU; the last only of FLUX_MODEL
  };

  // `ends` holds all centres, then all neighbours. `owned` has an entry for each of the first atoms.
  Result operator()(std::vector<int64_t>& numbers, std::vector<int64_t>& ends, std::vector<double>& vectors,
                    std::vector<uint8_t>& owned) {
    const int64_t atoms = numbers.size(), edges = ends.size() / 2;
    std::vector<at::Tensor> inputs{
        at::from_blob(numbers.data(), {atoms}, at::kLong),
        at::from_blob(ends.data(), {2, edges}, at::kLong),
        at::from_blob(vectors.data(), {edges, 3}, at::kDouble),
        at::from_blob(owned.data(), {int64_t(owned.size())}, at::kBool),
    };
    for (const at::Tensor& row : extra_rows) inputs.push_back(row.dim() ? row.repeat({atoms, 1}) : row.repeat({atoms}));
    const std::vector<at::Tensor> outputs = run(inputs);
    const auto fetched = [](const at::Tensor& output) { return output.cpu().to(at::kDouble).contiguous(); };
    return {fetched(outputs[0]), fetched(outputs[3]), model == FLUX_MODEL ? fetched(outputs.back()) : at::Tensor()};
  }

 private:
  std::string path, model;
  std::unordered_map<std::string, std::string> metadata;
  std::unique_ptr<torch::inductor::AOTIModelPackageLoader> loader;
  at::Device device = at::kCPU;
  std::vector<at::ScalarType> input_types;
  std::vector<at::Tensor> extra_rows;

  // A field of the manifest. Null if the package is too old to have it, which a loop takes as an empty list.
  json field(const std::string& name) const {
    const auto found = metadata.find("equi_export." + name);
    return found == metadata.end() ? json() : json::parse(found->second);
  }

  std::vector<at::Tensor> run(std::vector<at::Tensor> inputs) {
    const c10::DeviceGuard guard(device);
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = inputs[i].to(input_types.at(i)).to(device);
    return loader->run(inputs);
  }

  void read_manifest() {
    const std::runtime_error damaged("is truncated, damaged or not a package of equi_export. Copy or export it again");
    if (!std::ifstream(path)) throw std::runtime_error("cannot be opened");
    if (!mz_zip_validate_file_archive(path.c_str(), 0, nullptr)) throw damaged;  // the loader checks nothing that it unpacks
    try {
      metadata = torch::inductor::AOTIModelPackageLoader::load_metadata_from_package(path, model);
    } catch (const std::exception&) {
      throw damaged;
    }
    if (field("format").is_null()) throw damaged;
    if (field("format") != 1) throw std::runtime_error("has a newer format. Upgrade equi_export, and build the plugin again");
    if (field("kind") != "potential") throw std::runtime_error("is not a potential");
    if (field("has_energy") == false) throw std::runtime_error("has no energy: its model predicts other properties alone");
    if (field("local") == false) throw std::runtime_error("is not local: its atoms all affect each other, and a rank sees only some");
  }

  static void refuse(const std::string& cause) { throw std::runtime_error(cause + ". Export it again on this machine"); }

  void check_machine() const {
    const std::string torch = field("torch"), platform = field("platform");
    const std::pair<int, int> theirs(std::stoi(torch), std::stoi(torch.substr(torch.find('.') + 1)));
    const std::pair<int, int> ours(aoti_torch_abi_version() >> 56, aoti_torch_abi_version() >> 48 & 255);
    // A newer torch keeps the C interface that a package calls, and the known answer shows whether that is enough.
    if (theirs > ours || (theirs < ours && field("known_answer").is_null()))
      refuse(fmt::format("was built with torch {}, and the plugin has torch {}.{}", torch, ours.first, ours.second));
    utsname system;
    uname(&system);
    if (platform != std::string(system.sysname) + "-" + system.machine) refuse("was built for " + platform);
    std::ifstream cpuinfo("/proc/cpuinfo");
    std::string line;
    while (std::getline(cpuinfo, line) && !line.starts_with("flags") && !line.starts_with("Features")) {}
    const std::vector<std::string> here = split_words(line);
    for (const std::string feature : field("cpu_features"))
      if (!std::ranges::count(here, feature)) refuse("needs the CPU feature " + feature + ", which this machine lacks");
  }

  // The manifest holds a small structure and its results at export. The bounds are those of package/known_answer.py.
  void check_answer(const json& answer) {
    std::vector<at::Tensor> inputs;
    for (const json& input : field("inputs")) inputs.push_back(tensor_of(answer.at("inputs").at(input.at("name").get<std::string>())));
    const std::vector<at::Tensor> outputs = run(inputs);
    const double tolerance = answer.at("precision") == "float64" ? 1e-9 : 5e-5;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const std::string name = field("outputs").at(i).at("name");
      const at::Tensor expected = tensor_of(answer.at("outputs").at(name)), actual = outputs[i].cpu().to(at::kDouble);
      if (actual.sizes() != expected.sizes() || !actual.allclose(expected, 0, tolerance * expected.abs().max().item<double>()))
        refuse("gives other " + name + " than it did at export");
    }
  }

  // `input` is an entry of the manifest's `extra_inputs`.
  static void check_value(const json& input, double value) {
    const bool is_whole = input.at("integer"), is_limited = !input.at("limits").is_null();
    const auto [least, most] = is_limited ? input.at("limits").get<std::pair<double, double>>() : std::pair(-DBL_MAX, DBL_MAX);
    if (value >= least && value <= most && (!is_whole || value == std::round(value))) return;
    throw std::runtime_error(fmt::format("takes a {} number as {}{}, and got {}", is_whole ? "whole" : "finite",
                                         input.at("name").get<std::string>(), is_limited ? fmt::format(", from {} to {}", least, most) : "", value));
  }
};

}  // namespace equi_export
