# MiniMax M2.5 in FP8, on four GPUs of 80 GB.
version: 1
name: minimax-m2.5
model:
  name: MiniMaxAI/MiniMax-M2.5
  config:  # for dummy weights, and for a plan without access
    model_type: minimax_m2
    dtype: bfloat16
    vocab_size: 200064
    hidden_size: 3072
    intermediate_size: 1536
    num_hidden_layers: 62
    num_attention_heads: 48
    num_key_value_heads: 8
    head_dim: 128
    max_position_embeddings: 196608
    num_experts_per_tok: 8
    num_local_experts: 256
    quantization_config:
      quant_method: fp8
      fmt: float8_e4m3fn
      activation_scheme: dynamic
      weight_block_size: [128, 128]
      modules_to_not_convert: [gate, e_score_correction_bias, lm_head]
    rotary_dim: 64
device: {type: cuda}
parallel: {tensor: 4}
scheduler: {max_num_seqs: 256, max_num_batched_tokens: 2048}  # for a GPU
workload: {input_len: 512, output_len: 256, range_ratio: 0.8}  # a chat
slo: {p99_ttft: 2s, p99_itl: 150ms}  # for a GPU
