# Phi-3 mini: 7 GiB of weights.
version: 1
name: phi3-mini
model:
  name: microsoft/Phi-3-mini-4k-instruct
  config:  # for dummy weights, and for a plan without access
    model_type: phi3
    dtype: bfloat16
    vocab_size: 32064
    hidden_size: 3072
    intermediate_size: 8192
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 32
    max_position_embeddings: 4096
    sliding_window: 2047
workload: {input_len: 512, output_len: 256, range_ratio: 0.8}  # a chat
slo: {p99_ttft: 1s, p99_itl: 100ms}  # for a GPU
