# The text side of Gemma 4 26B, with 128 experts, of which a token uses 8: 47 GiB of weights.
version: 1
name: gemma4-26b-a4b
model:
  name: google/gemma-4-26B-A4B-it
  config:  # for dummy weights, and for a plan without access
    model_type: gemma4_text
    dtype: bfloat16
    vocab_size: 262144
    hidden_size: 2816
    intermediate_size: 2112
    num_hidden_layers: 30
    num_attention_heads: 16
    num_key_value_heads: 8
    attention_k_eq_v: true
    enable_moe_block: true
    eos_token_id: 1
    final_logit_softcapping: 30.0
    global_head_dim: 512
    head_dim: 256
    hidden_size_per_layer_input: 0
    max_position_embeddings: 262144
    moe_intermediate_size: 704
    num_experts: 128
    num_global_key_value_heads: 2
    sliding_window: 1024
    top_k_experts: 8
    vocab_size_per_layer_input: 262144
scheduler: {max_num_seqs: 256, max_num_batched_tokens: 2048}  # for a GPU
workload: {input_len: 512, output_len: 256, range_ratio: 0.8}  # a chat
slo: {p99_ttft: 2s, p99_itl: 150ms}  # for a GPU
