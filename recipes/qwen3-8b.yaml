# Qwen3 8B: 15 GiB of weights.
version: 1
name: qwen3-8b
model:
  name: Qwen/Qwen3-8B
  config:  # for dummy weights, and for a plan without access
    model_type: qwen3
    dtype: bfloat16
    vocab_size: 151936
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 40960
    rope_theta: 1000000
scheduler: {max_num_seqs: 256, max_num_batched_tokens: 2048}  # for a GPU
workload: {input_len: 512, output_len: 256, range_ratio: 0.8}  # a chat
slo: {p99_ttft: 1s, p99_itl: 100ms}  # for a GPU
