// The only file that knows Python or DLPack. Nothing here links against torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/dispatch.h"
#include "ops/call.h"

namespace py = pybind11;

namespace uapml {
namespace {

// The layout of DLPack's DLTensor, with which a "dltensor" capsule's contents begin.
struct DlTensor {
  void* data;
  std::int32_t device_type, device_id, dimensions;
  std::uint8_t type_code, bits;
  std::uint16_t lanes;
  const Index *shape, *strides;
  std::uint64_t byte_offset;
};
constexpr int kDlCpu = 1, kDlCuda = 2, kDlPinned = 3;
constexpr int kDlInt = 0, kDlUnsigned = 1, kDlFloat = 2;

Argument::Kind kind_of(const DlTensor& t) {
  if (t.type_code == kDlFloat && t.bits == 32) return Argument::Kind::float32;
  if (t.type_code == kDlFloat && t.bits == 64) return Argument::Kind::float64;
  if (t.type_code == kDlInt && t.bits == 64) return Argument::Kind::int64;
  if (t.type_code == kDlUnsigned && t.bits == 8) return Argument::Kind::uint8;
  throw py::type_error("uapml_ext: no kernel takes a tensor of this dtype");
}

// The capsule is borrowed, not consumed: it keeps its tensor alive and later frees it.
Argument read_tensor(py::handle capsule, int device) {
  const auto* t = static_cast<const DlTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (!t) throw py::error_already_set();
  const bool on_host = t->device_type == kDlCpu || t->device_type == kDlPinned;
  if (device < 0 ? !on_host : t->device_type != kDlCuda || t->device_id != device) {
    throw py::value_error("uapml_ext: a kernel's tensors must be on one device");
  }
  Index size = 1;
  bool contiguous = true;
  for (int axis = t->dimensions - 1; axis >= 0; --axis) {
    contiguous &= !t->strides || t->shape[axis] == 1 || t->strides[axis] == size;
    size *= t->shape[axis];
  }
  if (size && !(contiguous && t->data)) {
    throw py::value_error("uapml_ext: a kernel's tensors must be contiguous and hold data");
  }
  void* data = size ? static_cast<char*>(t->data) + t->byte_offset : nullptr;
  return {kind_of(*t), 0, {}, data, t->shape, t->dimensions, size};
}

// Nested lists and tuples are flattened.
void read_arguments(py::handle values, int device, std::vector<Argument>& arguments) {
  for (const py::handle value : values) {
    if (value.is_none()) {
      arguments.emplace_back();
    } else if (PyCapsule_CheckExact(value.ptr())) {
      arguments.push_back(read_tensor(value, device));
    } else if (PyUnicode_Check(value.ptr())) {
      arguments.push_back({Argument::Kind::text, 0, value.cast<std::string_view>()});
    } else if (PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) {
      read_arguments(value, device, arguments);
    } else {
      arguments.push_back({Argument::Kind::number, value.cast<double>()});
    }
  }
}

// Working memory comes from torch, so that its caching allocator and CUDA graphs know of it.
class TorchContext final : public Context {
 public:
  explicit TorchContext(py::handle allocator) : allocator_(allocator) {}

  void* allocate(Index bytes) override {
    if (bytes == 0) return nullptr;
    const py::gil_scoped_acquire lock;
    capsules_.push_back(allocator_(bytes, device));
    const Argument memory = read_tensor(capsules_.back(), device);
    if (memory.size < bytes) throw py::value_error("uapml_ext: the workspace is too small");
    return memory.data;
  }

 private:
  py::handle allocator_;
  std::vector<py::object> capsules_;
};

void launch_from_python(std::string_view op, bool backward, const py::tuple& values, int device,
                        std::uintptr_t stream, int threads, py::handle allocator) {
  TorchContext context(allocator);
  context.device = device;
  context.stream = stream;
  context.threads = most(threads, 1);
  std::vector<Argument> arguments;
  arguments.reserve(48);
  read_arguments(values, device, arguments);
  const py::gil_scoped_release unlock;
  launch(op, backward, arguments, context);
}

}  // namespace
}  // namespace uapml

PYBIND11_MODULE(_C, module) {
  module.def("launch", &uapml::launch_from_python);
  module.def("instruction_sets", &uapml::cpu::instruction_sets);
  module.def("instruction_set", &uapml::cpu::instruction_set);
  module.def("set_instruction_set", &uapml::cpu::set_instruction_set);
  module.attr("has_threads") = uapml::cpu::has_threads();
  module.attr("cuda_architectures") = UAPML_CUDA_ARCHITECTURES;
}
