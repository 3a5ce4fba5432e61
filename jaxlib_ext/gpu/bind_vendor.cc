#include "jaxlib_ext/gpu/bind_vendor.h"

#include <memory>
#include <utility>

#include "jaxlib_ext/common/bind_handlers.h"
#include "jaxlib_ext/gpu/rnn_engine.h"
#include "jaxlib_ext/gpu/rnn_handlers.h"
#include "pybind11/pybind11.h"
#include "pybind11/stl.h"

namespace jax_ext::gpu {
namespace {

namespace py = ::pybind11;

// Runs `body` without the GIL, since loading and creating handles are slow, and
// raises its failure.
void Call(const std::function<Status()>& body) {
  const Status status = [&] {
    const py::gil_scoped_release release;
    return body();
  }();
  if (status.ok()) return;
  py::set_error(status.code == Status::kUnsupported ? PyExc_NotImplementedError
                                                    : PyExc_RuntimeError,
                status.message.c_str());
  throw py::error_already_set();
}

// Loads the libraries, in place of any earlier ones, and returns the version.
std::string Open(VendorLoader load, const LibraryNames& names) {
  std::string version;
  Call([&] {
    std::unique_ptr<Vendor> vendor;
    JAX_EXT_GPU_TRY(load(names, &vendor));
    JAX_EXT_GPU_TRY(vendor->Version(&version));
    RnnEngine::Install(std::make_shared<RnnEngine>(std::move(vendor)));
    return Status();
  });
  return version;
}

// Returns the bytes of the weights, workspace and reserve, and a list of
// (pseudo-layer, kind, gate, offset).
py::tuple Plan(int device, const py::dict& attributes) {
  const auto size = [&](const char* key) {
    return attributes[key].cast<int64_t>();
  };
  const auto flag = [&](const char* key) {
    return attributes[key].cast<bool>();
  };
  const RnnProblem problem = {static_cast<Cell>(size("cell")),
                              static_cast<DType>(size("dtype")),
                              size("steps"),
                              size("batch"),
                              size("input_size"),
                              size("hidden_size"),
                              size("proj_size"),
                              size("num_layers"),
                              flag("bidirectional"),
                              flag("has_bias"),
                              flag("has_lengths"),
                              flag("allow_tf32"),
                              flag("training")};
  RnnPlan plan;
  Call([&] {
    const std::shared_ptr<RnnEngine> engine = RnnEngine::Installed();
    return engine ? engine->Plan(device, problem, &plan)
                  : Status::Failed("the vendor's library is not loaded");
  });
  py::list blocks;
  for (const auto& [block, extent] : plan.blocks) {
    blocks.append(py::make_tuple(block.pseudo_layer, int{block.kind},
                                 block.gate, extent.offset));
  }
  return py::make_tuple(plan.sizes.weights, plan.sizes.workspace,
                        plan.sizes.reserve, blocks);
}

}  // namespace

void BindVendor(PyObject* object, const std::string& name, VendorLoader load) {
  auto module = py::reinterpret_borrow<py::module_>(object);
  Handlers()["jax_ext_" + name + "_forward"] = VendorRnnForward;
  Handlers()["jax_ext_" + name + "_backward"] = VendorRnnBackward;
  BindHandlers(module);
  module.def("open", [load](std::vector<std::string> rnn,
                            std::vector<std::string> runtime) {
    return Open(load, {std::move(rnn), std::move(runtime)});
  });
  module.def("close", [] { RnnEngine::Install(nullptr); });
  module.def("plan", &Plan);
}

}  // namespace jax_ext::gpu
