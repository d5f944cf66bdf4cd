# The text side of Qwen3-VL 2B, which is a Qwen3, and small enough for a CPU.
version: 1
name: qwen3-vl-2b
model:
  name: Qwen/Qwen3-VL-2B-Instruct
  config:  # for dummy weights, and for a plan without access
    model_type: qwen3
    dtype: bfloat16
    vocab_size: 151936
    hidden_size: 2048
    intermediate_size: 6144
    num_hidden_layers: 28
    num_attention_heads: 16
    num_key_value_heads: 8
    eos_token_id: 151645
    head_dim: 128
    max_position_embeddings: 262144
    rope_theta: 5000000
    tie_word_embeddings: true
