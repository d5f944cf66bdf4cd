# LFM2 1.2B, a hybrid of short convolutions and attention that is small enough for a CPU.
version: 1
name: lfm2-1.2b
model:
  name: LiquidAI/LFM2-1.2B
  config:  # for dummy weights, and for a plan without access
    model_type: lfm2
    dtype: bfloat16
    vocab_size: 65536
    hidden_size: 2048
    block_ff_dim: 12288
    num_hidden_layers: 16
    num_attention_heads: 32
    num_key_value_heads: 8
    full_attn_idxs: [2, 5, 8, 10, 12, 14]
    max_position_embeddings: 128000
