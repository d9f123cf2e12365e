// Registering C++ functions as ops under torch.ops.torch_ext.
#pragma once

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <string>
#include <vector>

namespace torch_ext {

// One function serves every device and meta. Autograd is defined in Python, so differentiating one
// of these ops directly raises an error.
inline void define(torch::Library& library, const std::string& schema, torch::CppFunction kernel,
                   const std::vector<at::Tag>& tags = {at::Tag::pt2_compliant_tag}) {
  const std::string name = schema.substr(0, schema.find('('));
  library.def(schema.c_str(), tags);
  library.impl(name.c_str(),
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, std::move(kernel)));
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Autograd,
                                             torch::autograd::autogradNotImplementedFallback()));
}

// The same, for a function whose parameters are the op's.
template <auto kFunction>
void define(torch::Library& library, const std::string& schema,
            const std::vector<at::Tag>& tags = {at::Tag::pt2_compliant_tag}) {
  using Function =
      c10::CompileTimeFunctionPointer<std::remove_pointer_t<decltype(kFunction)>, kFunction>;
  define(library, schema, torch::CppFunction(Function()), tags);
}

// For an op that reads sequence lengths or group ends on the host in some calls. Those calls use
// the overload `reads_host`, whose tag keeps torch.compile from capturing them in a CUDA graph.
template <auto kFunction>
void define_with_host_overload(torch::Library& library, std::string schema) {
  define<kFunction>(library, schema);
  define<kFunction>(library, schema.insert(schema.find('('), ".reads_host"),
                    {at::Tag::pt2_compliant_tag, at::Tag::cudagraph_unsafe});
}

}  // namespace torch_ext
