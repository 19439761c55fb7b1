// SPDX-License-Identifier: MIT
// A potential's package for a C++ host: its manifest, the checks that come before its code is loaded, and a call.
// Every failure is a std::runtime_error whose text follows the package's name.
#pragma once

#include <ATen/ops/from_blob.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>
#include <sys/utsname.h>

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <fstream>
#include <iterator>
#include <map>
#include <set>
#include <sstream>

namespace equi_export {

using Words = std::vector<std::string>;

// The manifest's values are JSON, and those that are read here hold only numbers and plain words.
inline Words words_of(std::string text) {
  std::replace_if(text.begin(), text.end(), [](char c) { return std::string("[]{}\",:").find(c) != std::string::npos; }, ' ');
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

enum class Seal { ABSENT, BROKEN, WHOLE };

// A package ends with the CRC-32 of all its other bytes. LibTorch checks none of what it unpacks.
inline Seal seal_of(const std::string& path) {
  const std::string label = "equi_export crc32 ";
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  if (!file) throw std::runtime_error("cannot be opened");
  std::string seal(label.size() + 8, ' ');
  int64_t left = int64_t(file.tellg()) - seal.size();
  if (left < 0 || !file.seekg(left).read(seal.data(), seal.size()) || seal.rfind(label, 0)) return Seal::ABSENT;
  std::array<uint32_t, 256> table;
  for (uint32_t byte = 0; byte < 256; ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xEDB88320 : 0);
  }
  uint32_t crc = ~0u;
  std::vector<char> block(1 << 20);
  for (file.seekg(0); left > 0 && file.read(block.data(), std::min<int64_t>(left, block.size())); left -= file.gcount())
    for (int64_t i = 0, count = file.gcount(); i < count; ++i) crc = table[(crc ^ block[i]) & 255] ^ crc >> 8;
  return ~crc == std::strtoul(seal.c_str() + label.size(), nullptr, 16) ? Seal::WHOLE : Seal::BROKEN;
}

// An input besides the graph, such as the total charge. Every atom gets the same values.
struct ExtraInput {
  std::string name;
  bool has_columns, is_whole;
  size_t width;
  double least = -DBL_MAX, most = DBL_MAX;
  std::vector<double> values;

  // `words` starts at an entry of the manifest's `extra_inputs`.
  explicit ExtraInput(Words::const_iterator words) : name(words[1]), has_columns(words[3] != "null") {
    width = has_columns ? std::stoul(words[3]) : 1;
    if (words[7] != "null") values.assign(width, std::stod(words[7]));
    const bool is_limited = words[9] != "null";
    if (is_limited) least = std::stod(words[9]), most = std::stod(words[10]);
    is_whole = words[11 + is_limited] == "true";
  }

  void check() const {
    if (values.size() != width)
      throw std::runtime_error("needs " + std::to_string(width) + " number(s) after `" + name + "` in the pair_style command");
    for (double value : values) {
      if (value >= least && value <= most && !(is_whole && value != std::round(value))) continue;
      std::ostringstream message;
      message << "takes " << (is_whole ? "a whole" : "a finite") << " number as " << name;
      if (most < DBL_MAX) message << ", from " << least << " to " << most;
      message << ", and got " << value;
      throw std::runtime_error(message.str());
    }
  }
};

// Such as "sm_90". The driver is asked by name, so that the plugin needs no CUDA toolkit to build.
inline std::string gpu_architecture(int index) {
  constexpr int MAJOR = 75, MINOR = 76;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto ask = [&](const char* name, auto... arguments) {
    const auto function = reinterpret_cast<int (*)(decltype(arguments)...)>(driver ? dlsym(driver, name) : nullptr);
    if (!function) throw std::runtime_error("needs the CUDA driver, and libcuda.so.1 cannot be loaded");
    if (const int code = function(arguments...))
      throw std::runtime_error("cannot use GPU " + std::to_string(index) + ": " + name + " gave CUDA error " + std::to_string(code));
  };
  int gpu, major, minor;
  ask("cuInit", 0u);
  ask("cuDeviceGet", &gpu, index);
  ask("cuDeviceGetAttribute", &major, MAJOR, gpu);
  ask("cuDeviceGetAttribute", &minor, MINOR, gpu);
  return "sm_" + std::to_string(major) + std::to_string(minor);
}

using Settings = std::map<std::string, std::vector<double>>;

class Package {
 public:
  double cutoff, shortest_edge = 0;
  std::set<int64_t> elements;
  int64_t widest_exchange = 0;  // in bytes for an atom
  bool is_float64, needs_gpu;

  // Reads and checks the package. None of its code runs before `load`.
  explicit Package(const std::string& path) : path(path) {
    read_manifest();
    check_machine();
    cutoff = std::stod(word("cutoff"));
    is_float64 = word("dtype") == "float64";
    for (const auto& number : field("elements")) elements.insert(std::stoll(number));
    for (const auto& bytes : field("exchanges")) widest_exchange = std::max<int64_t>(widest_exchange, std::stoll(bytes));
    const Words tables = field("tables");
    if (auto key = std::find(tables.begin(), tables.end(), "shortest"); key != tables.end()) shortest_edge = std::stod(key[1]);
    needs_gpu = word("device") == "cuda";
  }

  // A CUDA package takes GPU number `rank_on_node`, modulo the GPUs of this machine.
  void load(int rank_on_node) {
    if (needs_gpu) {
      const int count = at::hasCUDA() ? at::detail::getCUDAHooks().deviceCount() : 0;
      if (!count) throw std::runtime_error("needs a CUDA GPU, and torch finds none");
      const int index = rank_on_node % count;
      if (const std::string found = gpu_architecture(index); found != word("gpu_architecture"))
        refuse("was built for a GPU of architecture " + word("gpu_architecture") + ", and GPU " + std::to_string(index) + " is " + found);
      device = at::Device(at::kCUDA, index);
    }
    const c10::DeviceGuard guard(device);
    loader = std::make_unique<torch::inductor::AOTIModelPackageLoader>(path, "model", false, 1, device.index());
  }

  // Gives the extra inputs these values, or their defaults.
  void set(Settings settings) {
    extras.clear();
    const Words words = has("extra_inputs") ? field("extra_inputs") : Words();
    for (auto word = words.begin(); words.end() - word > 11; ++word) {
      if (word[0] != "name" || word[2] != "width" || word[4] != "per_atom") continue;
      ExtraInput& extra = extras.emplace_back(word);
      if (auto given = settings.extract(extra.name)) extra.values = given.mapped();
      extra.check();
    }
    if (!settings.empty()) throw std::runtime_error("has no input " + settings.begin()->first);
  }

  struct Result {
    at::Tensor energies, edge_gradients;  // float64, on the CPU
  };

  // `ends` holds all centres, then all neighbours. `owned` has an entry for each of the first atoms.
  Result operator()(std::vector<int64_t>& numbers, std::vector<int64_t>& ends, std::vector<double>& vectors,
                    std::vector<uint8_t>& owned) {
    const int64_t edges = ends.size() / 2;
    const c10::DeviceGuard guard(device);
    const at::ScalarType type = is_float64 ? at::kDouble : at::kFloat;
    std::vector<at::Tensor> inputs{
        at::from_blob(numbers.data(), {int64_t(numbers.size())}, at::kLong).to(device),
        at::from_blob(ends.data(), {2, edges}, at::kLong).to(device),
        at::from_blob(vectors.data(), {edges, 3}, at::kDouble).to(type).to(device),
        at::from_blob(owned.data(), {int64_t(owned.size())}, at::kBool).to(device),
    };
    for (ExtraInput& extra : extras) {
      const at::Tensor row = at::from_blob(extra.values.data(), {1, int64_t(extra.width)}, at::kDouble).to(type).to(device);
      const at::Tensor rows = row.repeat({int64_t(numbers.size()), 1});
      inputs.push_back(extra.has_columns ? rows : rows.squeeze(1));
    }
    const std::vector<at::Tensor> outputs = loader->run(inputs);
    return {outputs[0].cpu().contiguous(), outputs[3].cpu().to(at::kDouble).contiguous()};
  }

 private:
  std::string path;
  std::unordered_map<std::string, std::string> metadata;
  std::unique_ptr<torch::inductor::AOTIModelPackageLoader> loader;
  at::Device device = at::kCPU;
  std::vector<ExtraInput> extras;

  bool has(const std::string& name) const { return metadata.count("equi_export." + name); }
  Words field(const std::string& name) const { return words_of(metadata.at("equi_export." + name)); }
  std::string word(const std::string& name) const { return field(name).at(0); }

  void read_manifest() {
    const std::runtime_error damaged("is truncated, damaged or not a package of equi_export. Copy or export it again");
    const Seal seal = seal_of(path);
    if (seal == Seal::BROKEN) throw damaged;
    try {
      metadata = torch::inductor::AOTIModelPackageLoader::load_metadata_from_package(path, "model");
    } catch (const std::exception&) {
      throw damaged;
    }
    if (!has("format")) throw damaged;
    if (word("format") != "1") throw std::runtime_error("has a newer format. Upgrade equi_export, and build the plugin again");
    if (word("kind") != "potential") throw std::runtime_error("is not a potential");
    if (!has("exchanges")) throw std::runtime_error("is from before ranks could exchange features. Export it again");
    if (seal != Seal::WHOLE) throw damaged;
    if (word("local") != "true") throw std::runtime_error("is not local: its atoms all affect each other, and a rank sees only some");
    if (field("exchanges") == Words{"null"})
      throw std::runtime_error("has an op across which ranks cannot exchange features. Use equi_export.lammps.attach");
  }

  static void refuse(const std::string& cause) { throw std::runtime_error(cause + ". Export it again on this machine"); }

  void check_machine() const {
    const uint64_t abi = aoti_torch_abi_version();
    const std::string release = std::to_string(abi >> 56) + "." + std::to_string(abi >> 48 & 255) + ".";
    if (word("torch").rfind(release, 0)) refuse("was built with torch " + word("torch") + ", and the plugin has torch " + release + "x");
    utsname system;
    uname(&system);
    if (word("platform") != std::string(system.sysname) + "-" + system.machine) refuse("was built for " + word("platform"));
    std::ifstream cpuinfo("/proc/cpuinfo");
    std::string line;
    while (std::getline(cpuinfo, line) && line.rfind("flags", 0) && line.rfind("Features", 0)) {}
    const Words here = words_of(line);
    for (const auto& feature : field("cpu_features"))
      if (std::find(here.begin(), here.end(), feature) == here.end()) refuse("needs the CPU feature " + feature + ", which this machine lacks");
  }
};

}  // namespace equi_export
