# Qwen3 30B with 128 experts, of which a token uses 8: 57 GiB of weights.
# On several GPUs, parallel.data=2 parallel.expert=true gives each replica half of the experts.
version: 1
name: qwen3-30b-a3b
model:
  name: Qwen/Qwen3-30B-A3B
  config:  # for dummy weights, and for a plan without access
    model_type: qwen3_moe
    dtype: bfloat16
    vocab_size: 151936
    hidden_size: 2048
    intermediate_size: 6144
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    max_position_embeddings: 40960
    head_dim: 128
    rope_theta: 1000000
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 768
    norm_topk_prob: true
scheduler: {max_num_seqs: 256, max_num_batched_tokens: 2048}  # for a GPU
workload: {input_len: 512, output_len: 256, range_ratio: 0.8}  # a chat
slo: {p99_ttft: 2s, p99_itl: 150ms}  # for a GPU
