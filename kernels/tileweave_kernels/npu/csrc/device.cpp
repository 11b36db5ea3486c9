// The kernel for Atlas A2 and A3, and its launcher. CANN's bisheng compiles this file three times:
// for the cube cores, for the vector cores and for the host.

#include <cstdint>
#include <pto/pto-inst.hpp>

#if defined(__DAV_CUBE__) || defined(__DAV_C220_CUBE__)
#define TILEWEAVE_CUBE
#elif defined(__DAV_VEC__) || defined(__DAV_C220_VEC__)
#define TILEWEAVE_VECTOR
#elif defined(__CCE_AICORE__)
#error "the Ascend kernels need separate cube and vector cores, as Atlas A2 and A3 have"
#endif

#if defined(TILEWEAVE_CUBE) || defined(TILEWEAVE_VECTOR)
namespace tileweave {
namespace isa = pto;
namespace platform {

// The system counter, which runs at 50 MHz.
AICORE inline int64_t ticks() { return get_sys_cnt(); }

// A core's scalar cache is not coherent with any other's, nor with DMA.
AICORE inline void write_back_and_invalidate(uint64_t address) {
  __asm__ __volatile__("" ::: "memory");
  dcci(reinterpret_cast<__gm__ void*>(address), SINGLE_CACHE_LINE);
  __asm__ __volatile__("" ::: "memory");
}

// A microsecond between polls, so that waiting cores leave the memory system to the others.
AICORE inline void pause() {
  for (const int64_t start = ticks(); ticks() - start < 50;) {
  }
}

AICORE inline void before_task(int32_t) {}

}  // namespace platform
}  // namespace tileweave

#include "workers.h"
#endif

#if defined(TILEWEAVE_CUBE)
#include "cube_core.h"
#elif defined(TILEWEAVE_VECTOR)
#include "vector_core.h"
#endif

extern "C" __global__ AICORE void tileweave_kernel(__gm__ uint8_t* launch) {
#if defined(TILEWEAVE_CUBE) || defined(TILEWEAVE_VECTOR)
  using namespace tileweave;
  // The arguments may lie where an earlier launch's did, and that launch may have left a mode on.
  dcci(reinterpret_cast<__gm__ void*>(launch), ENTIRE_DATA_CACHE);
  set_atomic_none();
  const auto address = reinterpret_cast<Address>(launch);
#if defined(TILEWEAVE_CUBE)
  set_padding(0);
  Worker<CubeCore>(address, get_block_idx()).run();
#else
  set_mask_norm();
  set_vector_mask(-1, -1);
  Worker<VectorCore>(address, 2 * get_block_idx() + get_subblockid()).run();
#endif
#endif
}

// A block is one cube core with its two vector cores. Returns an error's text, or null.
extern "C" const char* tileweave_launch(uint32_t num_blocks, void* stream, uint8_t* launch) {
  tileweave_kernel<<<num_blocks, nullptr, stream>>>(launch);
  return nullptr;
}
