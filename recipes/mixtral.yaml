# Mixtral 8x7B: 87 GiB of weights, with four of its eight experts on each of two 80 GB GPUs.
version: 1
name: mixtral
model:
  name: mistralai/Mixtral-8x7B-Instruct-v0.1
  config:  # for dummy weights, and for a plan without access
    model_type: mixtral
    dtype: bfloat16
    vocab_size: 32000
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 32768
parallel: {data: 2, expert: true}
scheduler: {max_num_seqs: 256, max_num_batched_tokens: 2048}  # for a GPU
workload: {input_len: 512, output_len: 256, range_ratio: 0.8}  # a chat
slo: {p99_ttft: 2s, p99_itl: 150ms}  # for a GPU
