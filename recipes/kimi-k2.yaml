# Kimi K2 in FP8, on eight GPUs of 180 GB.
version: 1
name: kimi-k2
model:
  name: moonshotai/Kimi-K2-Instruct
  config:  # for dummy weights, and for a plan without access
    model_type: kimi_k2
    dtype: bfloat16
    vocab_size: 163840
    hidden_size: 7168
    intermediate_size: 18432
    num_hidden_layers: 61
    num_attention_heads: 64
    num_key_value_heads: 64
    eos_token_id: 163585
    first_k_dense_replace: 1
    kv_lora_rank: 512
    max_position_embeddings: 131072
    moe_intermediate_size: 2048
    n_group: 1
    n_routed_experts: 384
    n_shared_experts: 1
    num_experts_per_tok: 8
    num_nextn_predict_layers: 0
    q_lora_rank: 1536
    qk_nope_head_dim: 128
    qk_rope_head_dim: 64
    quantization_config:
      activation_scheme: dynamic
      fmt: e4m3
      quant_method: fp8
      weight_block_size: [128, 128]
    rope_scaling:
      beta_fast: 1.0
      beta_slow: 1.0
      factor: 32.0
      mscale: 1.0
      mscale_all_dim: 1.0
      original_max_position_embeddings: 4096
      type: yarn
    rope_theta: 50000.0
    routed_scaling_factor: 2.827
    topk_group: 1
    v_head_dim: 128
device: {type: cuda}
parallel: {tensor: 8}
scheduler: {max_num_seqs: 256, max_num_batched_tokens: 2048}  # for a GPU
workload: {input_len: 512, output_len: 256, range_ratio: 0.8}  # a chat
slo: {p99_ttft: 2s, p99_itl: 150ms}  # for a GPU
