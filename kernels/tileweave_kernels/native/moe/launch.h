// Runs a MoE plan: one rank's, or a push or pull plan.
#pragma once

#include "links.h"
#include "matmuls.h"
#include "routing.h"

namespace tileweave::moe {

inline bool run(const Arguments& arguments) {
  const State s{arguments};
  if (const Index unused = s.z ? arguments.find("z")->size(0) - s.first_rows.back() : 0;
      unused > 0 && !s.backward) {
    std::memset(s.z.at(s.first_rows.back()), 0, unused * s.z.row_stride * s.z.value_bytes());
  }
  return Workers(arguments).run<State>(arguments, s,
                                       {{"publish", publish},
                                        {"dispatch", dispatch},
                                        {"redispatch", redispatch},
                                        {"up_proj", up_proj},
                                        {"down_proj", down_proj},
                                        {"act_grad", act_grad},
                                        {"gate_grad", gate_grad},
                                        {"w1_grad", weight_grad<&State::up>},
                                        {"w2_grad", weight_grad<&State::down>},
                                        {"up_low", low<&State::up>},
                                        {"down_low", low<&State::down>},
                                        {"up_low_grad", low_grad<&State::up>},
                                        {"down_low_grad", low_grad<&State::down>},
                                        {"lora_a1_grad", lora_a_grad<&State::up>},
                                        {"lora_a2_grad", lora_a_grad<&State::down>},
                                        {"lora_b1_grad", lora_b_grad<&State::up>},
                                        {"lora_b2_grad", lora_b_grad<&State::down>},
                                        {"bias1_grad", bias_grad<&State::up>},
                                        {"bias2_grad", bias_grad<&State::down>},
                                        {"combine", s.counts ? send_home : combine},
                                        {"reduce", combine}});
}

// The reduce tasks alone, for rows that came by all-to-all. The tensors are named as in the graph.
inline void sum_all_routes(const std::vector<std::string>& names, at::TensorList tensors) {
  const Arguments in{{}, names, tensors, c10::Dict<std::string, double>()};
  const at::Tensor& routes = *in.find("route_row");
  sum_routes(in.matrix("returned"), routes.data_ptr<int32_t>(), in.matrix("weights"),
             routes.size(1), {0, routes.size(0)}, in.matrix("y"));
}

}  // namespace tileweave::moe
