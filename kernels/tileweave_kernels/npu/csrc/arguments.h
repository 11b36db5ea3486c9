// What the host hands to a launch. `megakernel/arguments.py` mirrors these structs, and
// `tileweave_plan/ascend/device_table.py` the first three.
#pragma once

#include <cstdint>

namespace tileweave {

using Address = uint64_t;

// Within a pass, each kind comes after those that it waits for.
enum Kind : int32_t {
  kDispatch,
  kUpProj,
  kSwiglu,
  kDownProj,
  kW2Grad,
  kActGrad,
  kSwigluGrad,
  kGateGrad,
  kCombine,
  kW1Grad,
  kPackPhi,
  kPostMix,
  kProjection,
  kMapping,
  kBlockInput,
  kPrepare,
  kPhiGrad,
  kPreviousGrad,
  kParameterSum,
  kTerminate,
};

// From `first_event` on, the list of events holds its waits, its signals and its peer signals.
struct Task {
  Kind kind;
  int32_t row, column, expert, peer;
  int32_t first_event, num_waits, num_signals, num_peer_signals, unused;
};

struct Event {
  int32_t counter, threshold;
};

// The wait that ended a launch. A negative event is -1 less the rank that had not started.
struct Failure {
  int64_t failed, table, task, kind, event, count, threshold, timeout;
};

// Each counter has a cache line to itself.
constexpr int64_t kCounterBytes = 64;

struct Queue {
  int64_t first_task, num_tasks, num_workers;
};

struct Launch {
  Address tasks, events;
  Queue cube, vector;
  int64_t table;    // The host's number for the table.
  int64_t skipped;  // A bit for each kind whose tasks only wait and signal.
  Address one;      // 32 bytes: an int32 of 1, then zeros.
  Address zeros;    // As many as a step of a matmul reads.
  Address failure;
  int64_t timeout;  // In ticks of the system counter.
  int64_t rank, num_ranks;
  Address counters;      // At zero.
  Address arrivals;      // For each rank, a counter of the launches that it has started.
  int64_t turn;          // How many that is with this one.
  Address peer_offsets;  // int64: the bytes from this rank's window to each rank's.
  Address block;         // The MoeArguments or MhcArguments.
};

enum class Type : int64_t { kBf16, kFp16, kFp32 };

// Row-major, with `stride` values from one row to the next. An absent one has address 0.
struct Matrix {
  Address address;
  int64_t stride;
  Type type;
};

// [experts, outputs, inputs]. The first matmul's has two halves, the gate and the up projection.
struct Stack {
  Address first, second;
  int64_t expert_stride, stride;
  int64_t transposed;  // Whether the outputs are the contiguous axis.
};

// The rows that one local expert exchanges with one peer.
struct Run {
  int64_t source_row, target_row, num_rows;
};

// A backward sends dY and gets dX back, where a forward sends x and gets y back.
struct MoeArguments {
  int64_t hidden_size, intermediate_size, split;
  int64_t accumulate;   // Whether the stacks' gradients are FP32 and added to.
  float limit, unused;  // 0 for no clamp.
  Address sent, received, results, returned, x_rows, z, a, da, dz;
  Stack w1, w2, dw1, dw2;
  Address expert_starts;  // int64: each local expert's first row, and the end of the last.
  Address dispatch_runs, combine_runs;  // Runs, by expert and peer.
  Address tilings;                      // For each kind of task, the address of its tiling file.
};

// T tokens, n streams, K = n * n + 2n logits. A group is up to 64 of a task's tokens.
struct MhcArguments {
  int64_t num_tokens, hidden_size, num_streams, token_tile, parameter_columns, num_iters;
  int64_t shifted, opens, closes, eps_inside_sqrt;
  float hc_eps, norm_eps, projection_eps, over_hidden_size, over_streams_size, unused;
  Matrix previous_output, residual, previous_post_mix, previous_residual_mix;
  Matrix phi, alpha, bias, norm_weight, streams, pre;
  Matrix pre_mix, post_mix, residual_mix, block_input, statistics;
  Matrix grad_new_residual, grad_pre_mix, grad_post_mix, grad_residual_mix, grad_block_input;
  Matrix grad_previous_output, grad_residual, grad_previous_pre_mix, grad_previous_post_mix;
  Matrix grad_previous_residual_mix, grad_phi, grad_alpha, grad_bias, grad_norm_weight;
  Matrix packed_phi;        // [2K, nH] in BF16: phi rounded, then what that leaves.
  Matrix projected;         // [T, 2K]: the streams times those two.
  Matrix grad_projected;    // [T, 2K] in BF16: what rounding leaves, then the rounded value.
  Matrix gains;             // [T, 2]: the stream gain and the overlap.
  Matrix grad_streams;      // [T, nH]
  Matrix phi_sums;          // [tasks * K, nH]
  Matrix logit_sums;        // [groups, K + 3]: of the bias's gradient, then of alpha's.
  Matrix norm_weight_sums;  // [groups, H]
  Matrix divisors;          // [vector cores * Sinkhorn steps * n, 64]
};

}  // namespace tileweave
