# The text side of Qwen3.5 35B, a hybrid with 256 experts, of which a token uses 8: 65 GiB of weights.
# With model.quantization=int4 it suits a CPU, since a token reads only 3B of them.
version: 1
name: qwen3.5-35b-a3b
model:
  name: Qwen/Qwen3.5-35B-A3B
  config:  # for dummy weights, and for a plan without access
    model_type: qwen3_5_moe_text
    dtype: bfloat16
    vocab_size: 248320
    hidden_size: 2048
    num_hidden_layers: 40
    num_attention_heads: 16
    num_key_value_heads: 2
    eos_token_id: 248044
    head_dim: 256
    linear_conv_kernel_dim: 4
    linear_key_head_dim: 128
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    linear_value_head_dim: 128
    max_position_embeddings: 262144
    moe_intermediate_size: 512
    mtp_num_hidden_layers: 1
    num_experts: 256
    num_experts_per_tok: 8
    rope_parameters:
      mrope_interleaved: true
      mrope_section: [11, 11, 10]
      rope_type: default
      rope_theta: 10000000
      partial_rotary_factor: 0.25
    shared_expert_intermediate_size: 512
scheduler: {max_num_seqs: 256, max_num_batched_tokens: 2048}  # for a GPU
workload: {input_len: 512, output_len: 256, range_ratio: 0.8}  # a chat
slo: {p99_ttft: 2s, p99_itl: 150ms}  # for a GPU
