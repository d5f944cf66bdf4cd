# The text side of Qwen3.5 27B, a hybrid: 50 GiB of weights, and a recurrent state of about 150 MiB for each request.
# speculative.method=mtp drafts with its own extra layer.
version: 1
name: qwen3.5-27b
model:
  name: Qwen/Qwen3.5-27B
  config:  # for dummy weights, and for a plan without access
    model_type: qwen3_5_text
    dtype: bfloat16
    vocab_size: 248320
    hidden_size: 5120
    intermediate_size: 17408
    num_hidden_layers: 64
    num_attention_heads: 24
    num_key_value_heads: 4
    eos_token_id: 248044
    head_dim: 256
    linear_conv_kernel_dim: 4
    linear_key_head_dim: 128
    linear_num_key_heads: 16
    linear_num_value_heads: 48
    linear_value_head_dim: 128
    max_position_embeddings: 262144
    mtp_num_hidden_layers: 1
    rope_parameters:
      mrope_interleaved: true
      mrope_section: [11, 11, 10]
      rope_type: default
      rope_theta: 10000000
      partial_rotary_factor: 0.25
scheduler: {max_num_seqs: 256, max_num_batched_tokens: 2048}  # for a GPU
workload: {input_len: 512, output_len: 256, range_ratio: 0.8}  # a chat
slo: {p99_ttft: 2s, p99_itl: 150ms}  # for a GPU
