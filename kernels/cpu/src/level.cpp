// All kernels for one instruction set. The build compiles this file once for each TUNE_LEVEL.
#include "adapt.h"
#include "attention.h"
#include "convolve.h"
#include "experts.h"
#include "latent_attention.h"
#include "matmul/linear.h"
#include "route.h"
#include "sample.h"
#include "scale_search.h"
#include "scan.h"

#define TUNE_QUOTE_(name) #name
#define TUNE_QUOTE(name) TUNE_QUOTE_(name)

namespace tune::levels {

extern const Level TUNE_LEVEL = {
    TUNE_QUOTE(TUNE_LEVEL), kPrefersCompact, kHasPairProducts ? 2 : 1, matrix_bytes, pack, compact, pack_quantized,
    scale_search, linear, embed, rms_norm, take_rows, rope_and_cache, attention, edit_logits, penalise, sample,
    probabilities, score, layer_norm, activate, soft_cap, scale_and_add, route, experts, blend, adapt, linear_by_head,
    normalise, rotate, gate, copy_rows, cache_latents, latent_attention, convolve, scan,
};

}  // namespace tune::levels
