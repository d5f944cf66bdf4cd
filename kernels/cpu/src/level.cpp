// All kernels for one instruction set. The build compiles this file once for each TUNE_LEVEL.
#include "attention.h"
#include "linear.h"
#include "sample.h"

#define TUNE_QUOTE_(name) #name
#define TUNE_QUOTE(name) TUNE_QUOTE_(name)

namespace tune::levels {

extern const Level TUNE_LEVEL = {
    TUNE_QUOTE(TUNE_LEVEL), matrix_bytes, pack, linear, embed, rms_norm, take_rows, rope_and_cache, attention,
    steer, sample, probabilities, score,
};

}  // namespace tune::levels
