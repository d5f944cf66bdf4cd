// The table of kernels that every instruction-set level fills in. operands/ has what each of them takes.
// Activations are float32 rows. The number of rows is an argument of the call and never an operand,
// so that one recorded op serves every batch size. kernels/interface.py has each op's contract.
#pragma once

#include "operands/attention.h"
#include "operands/experts.h"
#include "operands/matrices.h"
#include "operands/recurrence.h"
#include "operands/rows.h"
#include "operands/sampling.h"
#include "pool.h"

namespace tune {

template <class Op>
using Kernel = void (*)(const Op&, int rows, Pool&);

// The kernels that were compiled for one instruction set.
struct Level {
  const char* name;
  bool prefers_compact;  // whether bfloat16 weights are faster as Dtype::compact
  int int8_version;      // of the rounding of activations for Dtype::int8; 1 unless that has changed
  size_t (*matrix_bytes)(const Matrix&);
  Kernel<Pack> pack;
  Kernel<Compact> compact;
  Kernel<PackQuantized> pack_quantized;
  Kernel<ScaleSearch> scale_search;
  Kernel<Linear> linear;
  Kernel<Embed> embed;
  Kernel<RmsNorm> rms_norm;
  Kernel<TakeRows> take_rows;
  Kernel<RopeAndCache> rope_and_cache;
  Kernel<Attention> attention;
  Kernel<EditLogits> edit_logits;
  Kernel<Penalise> penalise;
  Kernel<Sample> sample;
  Kernel<Probabilities> probabilities;
  Kernel<Score> score;
  Kernel<LayerNorm> layer_norm;
  Kernel<Activate> activate;
  Kernel<SoftCap> soft_cap;
  Kernel<ScaleAndAdd> scale_and_add;
  Kernel<Route> route;
  Kernel<Experts> experts;
  Kernel<Blend> blend;
  Kernel<Adapt> adapt;
  Kernel<LinearByHead> linear_by_head;
  Kernel<Normalise> normalise;
  Kernel<Rotate> rotate;
  Kernel<Gate> gate;
  Kernel<CopyRows> copy_rows;
  Kernel<CacheLatents> cache_latents;
  Kernel<LatentAttention> latent_attention;
  Kernel<Convolve> convolve;
  Kernel<Scan> scan;
};

}  // namespace tune
