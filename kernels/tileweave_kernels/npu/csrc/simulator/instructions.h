// The namespace `isa` of the builds for a CPU. An instruction that is not listed here does not
// compile there, so none escapes the checks.
//
// Whoever includes it has defined TASSIGN and TSTORE, and `issue`, which is given an instruction's
// pipe and name, a function that runs it, its result and its other operands.
#pragma once

namespace tileweave::isa {

#define TILEWEAVE_INSTRUCTION(name, pipe)                                 \
  template <class To, class... Others>                                    \
  __attribute__((noinline)) void name(To& to, Others&&... others) {       \
    issue(pipe, #name, [&] { pto::name(to, others...); }, to, others...); \
  }

TILEWEAVE_INSTRUCTION(TLOAD, PIPE_MTE2)
TILEWEAVE_INSTRUCTION(TEXTRACT, PIPE_MTE1)
TILEWEAVE_INSTRUCTION(TMATMUL, PIPE_M)
TILEWEAVE_INSTRUCTION(TMATMUL_ACC, PIPE_M)
TILEWEAVE_INSTRUCTION(TADD, PIPE_V)
TILEWEAVE_INSTRUCTION(TADDS, PIPE_V)
TILEWEAVE_INSTRUCTION(TCOLEXPANDMUL, PIPE_V)
TILEWEAVE_INSTRUCTION(TCOLSUM, PIPE_V)
TILEWEAVE_INSTRUCTION(TCVT, PIPE_V)
TILEWEAVE_INSTRUCTION(TDIV, PIPE_V)
TILEWEAVE_INSTRUCTION(TEXP, PIPE_V)
TILEWEAVE_INSTRUCTION(TEXPANDS, PIPE_V)
TILEWEAVE_INSTRUCTION(TMAX, PIPE_V)
TILEWEAVE_INSTRUCTION(TMAXS, PIPE_V)
TILEWEAVE_INSTRUCTION(TMINS, PIPE_V)
TILEWEAVE_INSTRUCTION(TMUL, PIPE_V)
TILEWEAVE_INSTRUCTION(TMULS, PIPE_V)
TILEWEAVE_INSTRUCTION(TROWEXPANDMUL, PIPE_V)
TILEWEAVE_INSTRUCTION(TROWSUM, PIPE_V)
TILEWEAVE_INSTRUCTION(TSQRT, PIPE_V)
TILEWEAVE_INSTRUCTION(TSUB, PIPE_V)
TILEWEAVE_INSTRUCTION(TTRANS, PIPE_V)

#undef TILEWEAVE_INSTRUCTION

}  // namespace tileweave::isa
