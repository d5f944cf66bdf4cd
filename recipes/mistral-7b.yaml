# Mistral 7B: 14 GiB of weights.
version: 1
name: mistral-7b
model:
  name: mistralai/Mistral-7B-Instruct-v0.3
  config:  # for dummy weights, and for a plan without access
    model_type: mistral
    dtype: bfloat16
    vocab_size: 32768
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 32768
    rope_theta: 1000000
    rms_norm_eps: 1.0e-5
    sliding_window: null
scheduler: {max_num_seqs: 256, max_num_batched_tokens: 2048}  # for a GPU
workload: {input_len: 512, output_len: 256, range_ratio: 0.8}  # a chat
slo: {p99_ttft: 1s, p99_itl: 100ms}  # for a GPU
