# Qwen2.5 7B: 14 GiB of weights.
version: 1
name: qwen2.5-7b
model:
  name: Qwen/Qwen2.5-7B-Instruct
  config:  # for dummy weights, and for a plan without access
    model_type: qwen2
    dtype: bfloat16
    vocab_size: 152064
    hidden_size: 3584
    intermediate_size: 18944
    num_hidden_layers: 28
    num_attention_heads: 28
    num_key_value_heads: 4
    max_position_embeddings: 32768
    rope_theta: 1000000
scheduler: {max_num_seqs: 256, max_num_batched_tokens: 2048}  # for a GPU
workload: {input_len: 512, output_len: 256, range_ratio: 0.8}  # a chat
slo: {p99_ttft: 1s, p99_itl: 100ms}  # for a GPU
