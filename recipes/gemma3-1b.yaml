# Gemma 3 1B, small enough for a CPU. The model is gated: request access on its hub page, then `hf auth login`.
version: 1
name: gemma3-1b
model:
  name: google/gemma-3-1b-it
  config:  # for dummy weights, and for a plan without access
    model_type: gemma3_text
    dtype: bfloat16
    vocab_size: 262144
    hidden_size: 1152
    intermediate_size: 6912
    num_hidden_layers: 26
    num_attention_heads: 4
    num_key_value_heads: 1
    max_position_embeddings: 32768
    sliding_window: 512
