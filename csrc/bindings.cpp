// The only file that knows Python or DLPack. Nothing here links against torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/dispatch.h"
#include "ops/call.h"

namespace py = pybind11;

namespace uapml {
namespace {

// The layouts of DLTensor, DLManagedTensorVersioned and DLPackExchangeAPI, in DLPack 1.x.
struct DlTensor {
  void* data;
  std::int32_t device_type, device_id, dimensions;
  std::uint8_t type_code, bits;
  std::uint16_t lanes;
  const Index *shape, *strides;
  std::uint64_t byte_offset;
};
struct DlManaged {
  std::uint32_t major, minor;
  void* manager;
  void (*deleter)(DlManaged*);
  std::uint64_t flags;
  DlTensor tensor;
};
struct DlExchange {
  std::uint32_t major, minor;
  const DlExchange* older;
  int (*allocate)(DlTensor* like, DlManaged** out, void* error,
                  void (*set_error)(void* error, const char* kind, const char* message));
  void *managed_from_python, *managed_to_python;
  int (*view)(void* object, DlTensor* out);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** out);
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

bool is_contiguous(const DlTensor& t) {
  Index size = 1;
  for (int axis = t.dimensions - 1; t.strides && axis >= 0; size *= t.shape[axis--]) {
    if (t.shape[axis] != 1 && t.strides[axis] != size) return false;
  }
  return true;
}

const DlExchange* open_table(py::handle capsule) {
  auto* table =
      static_cast<const DlExchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!table) throw py::error_already_set();
  while (table && table->major != 1) table = table->older;
  if (!table || !table->view) {
    throw std::runtime_error("uapml_ext: this torch does not offer DLPack 1; update uapml_ext");
  }
  return table;
}

// One call from Python, on the device of its first tensor. Torch's exchange table describes a
// tensor in a tenth of the time that a capsule takes. It also supplies the stream and the working
// memory, so torch's caching allocator and CUDA graphs know of both.
class PythonCall final : public Context {
 public:
  explicit PythonCall(py::handle table) : torch_(open_table(table)) { arguments.reserve(64); }
  ~PythonCall() {
    for (DlManaged* memory : memory_) memory->deleter(memory);
  }

  std::vector<Argument> arguments;

  // Nested lists and tuples are flattened.
  void read(PyObject* value) {
    if (value == Py_None) {
      arguments.emplace_back();
    } else if (PyTuple_Check(value) || PyList_Check(value)) {
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
        read(PySequence_Fast_GET_ITEM(value, i));
      }
    } else if (PyUnicode_Check(value)) {
      arguments.push_back({Argument::Kind::text, 0, py::cast<std::string_view>(value)});
    } else if (PyFloat_Check(value) || PyLong_Check(value)) {
      arguments.push_back({Argument::Kind::number, py::cast<double>(value)});
    } else {
      arguments.push_back(read_tensor(value));
    }
  }

  void* allocate(Index bytes) override {
    if (bytes == 0) return nullptr;
    DlTensor like{nullptr, device < 0 ? kDlCpu : kDlCuda, most(device, 0), 1, kDlUnsigned, 8, 1,
                  &bytes};
    DlManaged* memory = nullptr;
    std::string error;
    const auto set_error = [](void* to, const char*, const char* message) {
      *static_cast<std::string*>(to) = message;
    };
    if (torch_->allocate(&like, &memory, &error, set_error)) throw std::runtime_error(error);
    memory_.push_back(memory);
    return static_cast<char*>(memory->tensor.data) + memory->tensor.byte_offset;
  }

 private:
  // The view is valid for as long as the tensor is.
  DlTensor view(py::handle tensor) const {
    DlTensor t;
    if (torch_->view(tensor.ptr(), &t)) throw py::error_already_set();
    return t;
  }

  Argument read_tensor(py::handle tensor) {
    DlTensor t = view(tensor);
    if (!is_contiguous(t)) t = view(copies_.emplace_back(tensor.attr("contiguous")()));
    const bool on_host = t.device_type == kDlCpu || t.device_type == kDlPinned;
    if (arguments.empty() && t.device_type == kDlCuda) use_gpu(t.device_id);
    if (device < 0 ? !on_host : t.device_type != kDlCuda || t.device_id != device) {
      throw py::value_error("uapml_ext: a kernel's tensors must be on one device");
    }
    Index size = 1;
    for (int axis = 0; axis < t.dimensions; ++axis) size *= t.shape[axis];
    if (size && !(t.data && is_contiguous(t))) {
      throw py::value_error("uapml_ext: a kernel's tensors must hold data");
    }
    void* data = size ? static_cast<char*>(t.data) + t.byte_offset : nullptr;
    return {kind_of(t), 0, {}, data, t.shape, t.dimensions, size};
  }

  void use_gpu(int number) {
    device = number;
    if (torch_->current_stream(kDlCuda, device, &stream)) throw py::error_already_set();
  }

  const DlExchange* torch_;
  std::vector<py::object> copies_;
  std::vector<DlManaged*> memory_;
};

void launch_from_python(std::string_view op, bool backward, const py::tuple& arguments, int threads,
                        py::handle exchange_table) {
  PythonCall call(exchange_table);
  call.threads = most(threads, 1);
  call.read(arguments.ptr());
  const py::gil_scoped_release unlock;
  launch(op, backward, call.arguments, call);
}

// Adds a value's type and what ops/native.py's `describe` promises. False if it cannot.
bool append_description(std::string& key, PyObject* value, const py::tuple& tensor_types,
                        const DlExchange* torch) {
  const auto append = [&](auto... fields) {
    (key.append(reinterpret_cast<const char*>(&fields), sizeof fields), ...);
    return true;
  };
  append(Py_TYPE(value));
  if (value == Py_None) return true;
  if (PyFloat_CheckExact(value)) return append(PyFloat_AS_DOUBLE(value));
  if (PyLong_CheckExact(value) || PyBool_Check(value)) {
    int overflow = 0;
    return append(PyLong_AsLongLongAndOverflow(value, &overflow)) && !overflow;
  }
  if (PyUnicode_CheckExact(value)) {
    const auto text = py::cast<std::string_view>(value);
    append(text.size());
    key += text;
    return true;
  }
  if (PyTuple_CheckExact(value)) {
    bool described = append(PyTuple_GET_SIZE(value));
    for (Py_ssize_t i = 0; described && i < PyTuple_GET_SIZE(value); ++i) {
      described = append_description(key, PyTuple_GET_ITEM(value, i), tensor_types, torch);
    }
    return described;
  }
  bool plain = false;
  for (const py::handle type : tensor_types) plain |= type.is(py::type::handle_of(value));
  DlTensor t;
  if (!plain || torch->view(value, &t)) {
    PyErr_Clear();
    return false;
  }
  for (int axis = 0; axis < t.dimensions; ++axis) append(t.shape[axis]);
  return append(Index(-1), t.device_type, t.device_id, t.type_code, t.bits, t.lanes);
}

py::object describe(const py::tuple& values, const py::tuple& tensor_types, py::handle table) {
  std::string key;
  key.reserve(1000);
  if (!append_description(key, values.ptr(), tensor_types, open_table(table))) return py::none();
  return py::bytes(key);
}

}  // namespace
}  // namespace uapml

PYBIND11_MODULE(_C, module) {
  module.def("launch", &uapml::launch_from_python);
  module.def("describe", &uapml::describe);
  module.def("instruction_sets", &uapml::cpu::instruction_sets);
  module.def("instruction_set", &uapml::cpu::instruction_set);
  module.def("set_instruction_set", &uapml::cpu::set_instruction_set);
  module.attr("has_threads") = uapml::cpu::has_threads();
  module.attr("cuda_architectures") = UAPML_CUDA_ARCHITECTURES;
}
