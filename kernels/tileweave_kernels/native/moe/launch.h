// Runs a MoE plan: one rank's, or a push or pull plan.
#pragma once

#include "links.h"
#include "matmuls.h"
#include "routing.h"

namespace tileweave::moe {

inline bool run(const Arguments& arguments) {
  const Buffers b{arguments};
  if (const Index unused = b.z ? arguments.call.num_rows - b.first_rows.back() : 0;
      unused > 0 && !b.backward) {
    std::memset(b.z.at(b.first_rows.back()), 0, unused * b.z.row_stride * b.z.value_bytes());
  }
  return Workers(arguments).run<Buffers>(arguments, b,
                                         {{"publish", publish},
                                          {"dispatch", dispatch},
                                          {"redispatch", redispatch},
                                          {"up_proj", up_proj},
                                          {"down_proj", down_proj},
                                          {"act_grad", act_grad},
                                          {"gate_grad", gate_grad},
                                          {"w1_grad", weight_grad<&Buffers::up>},
                                          {"w2_grad", weight_grad<&Buffers::down>},
                                          {"up_low", low<&Buffers::up>},
                                          {"down_low", low<&Buffers::down>},
                                          {"up_low_grad", low_grad<&Buffers::up>},
                                          {"down_low_grad", low_grad<&Buffers::down>},
                                          {"lora_a1_grad", lora_a_grad<&Buffers::up>},
                                          {"lora_a2_grad", lora_a_grad<&Buffers::down>},
                                          {"lora_b1_grad", lora_b_grad<&Buffers::up>},
                                          {"lora_b2_grad", lora_b_grad<&Buffers::down>},
                                          {"bias1_grad", bias_grad<&Buffers::up>},
                                          {"bias2_grad", bias_grad<&Buffers::down>},
                                          {"combine", b.counts ? send_home : combine},
                                          {"reduce", combine}},
                                         [&](const Task& task) { return b.is_spare(task); });
}

// The reduce tasks alone, for rows that came by all-to-all. The tensors are named as in the graph.
inline bool sum_all_routes(const Arguments& in) {
  sum_routes(in.matrix("returned"), in.pointer<int32_t>("route_row"), in.matrix("weights"),
             in.find("route_row")->width, {0, in.call.num_tokens}, in.matrix("y"));
  return true;
}

}  // namespace tileweave::moe
