// Prints the most operations a second that THREADS threads reach in a loop that touches no memory.
//
//     limit THREADS DTYPE
//
// Build it with -march=native. For bfloat16 it also tries the processor's BF16 instructions.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <string_view>
#include <thread>
#include <vector>

#if defined(__AVX512BF16__)
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace {

// There are more independent sums than the multiply-add units' number times their latency.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kSums = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kSums = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kSums = 24;
#else
constexpr int kLanes = 4, kSums = 12;
#endif
constexpr int kSteps = 20000;
constexpr std::chrono::milliseconds kDuration{30};

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

// Each loop returns how many operations it did.
template <typename MultiplyAdd>
double vector_loop(int operations_a_lane, MultiplyAdd multiply_add) {
  volatile float hidden = 0.7F;  // Keeps the compiler from working the sums out.
  Vector sums[kSums];
  for (Vector& sum : sums) sum = Vector{} + hidden;
  const Vector factor = Vector{} + hidden;
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) sums[i] = multiply_add(sums[i], factor);
  }
  for (const Vector& sum : sums) {
    for (int lane = 0; lane < kLanes; ++lane) hidden = sum[lane];
  }
  return double{kSteps} * kSums * kLanes * operations_a_lane;
}

double fp32_loop() {
  return vector_loop(2, [](Vector sum, Vector factor) { return sum * factor + factor; });
}

#if defined(__AVX512BF16__)
double bf16_loop() {
  return vector_loop(4, [](Vector sum, Vector factor) {
    return Vector(_mm512_dpbf16_ps(sum, __m512bh(factor), __m512bh(factor)));
  });
}
#endif

#if defined(__AMX_BF16__)
bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

double amx_loop() {
  // Palette 1, with every tile 16 rows of 64 bytes.
  alignas(64) unsigned char config[64] = {1};
  for (int tile = 0; tile < 8; ++tile) config[16 + 2 * tile] = 64, config[48 + tile] = 16;
  const std::vector<unsigned short> values(16 * 32, 0x3F33);
  asm volatile("" : : "r"(config), "r"(values.data()) : "memory");
  _tile_loadconfig(config);
  _tile_loadd(6, values.data(), 64);
  _tile_loadd(7, values.data(), 64);
  for (int step = 0; step < kSteps; ++step) {
    _tile_dpbf16ps(0, 6, 7);
    _tile_dpbf16ps(1, 6, 7);
    _tile_dpbf16ps(2, 6, 7);
    _tile_dpbf16ps(3, 6, 7);
  }
  _tile_release();
  return double{kSteps} * 4 * 2 * 16 * 16 * 32;
}
#endif

double rate(double (*loop)(), int num_threads) {
  using Clock = std::chrono::steady_clock;
  std::vector<double> operations(num_threads);
  std::vector<std::thread> threads;
  const auto start = Clock::now();
  for (double& done : operations) {
    threads.emplace_back([&] {
      while (Clock::now() - start < kDuration) done += loop();
    });
  }
  for (std::thread& thread : threads) thread.join();
  const std::chrono::duration<double> elapsed = Clock::now() - start;
  return std::accumulate(operations.begin(), operations.end(), 0.0) / elapsed.count();
}

}  // namespace

int main(int, char** arguments) {
  const int num_threads = std::atoi(arguments[1]);
  [[maybe_unused]] const bool bf16 = std::string_view(arguments[2]) == "bfloat16";
  double best = rate(fp32_loop, num_threads);
#if defined(__AVX512BF16__)
  if (bf16) best = std::max(best, rate(bf16_loop, num_threads));
#endif
#if defined(__AMX_BF16__)
  if (bf16 && may_use_amx()) best = std::max(best, rate(amx_loop, num_threads));
#endif
  std::printf("%.0f\n", best);
}
