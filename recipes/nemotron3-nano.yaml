# Nemotron 3 Nano, a hybrid of Mamba-2, attention and 128 experts: 59 GiB of weights.
version: 1
name: nemotron3-nano
model:
  name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
  config:  # for dummy weights, and for a plan without access
    model_type: nemotron_h
    dtype: bfloat16
    vocab_size: 131072
    hidden_size: 2688
    intermediate_size: 1856
    num_hidden_layers: 52
    num_attention_heads: 32
    num_key_value_heads: 2
    eos_token_id: 2
    head_dim: 128
    hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME
    mamba_head_dim: 64
    mamba_num_heads: 64
    max_position_embeddings: 262144
    moe_intermediate_size: 1856
    moe_shared_expert_intermediate_size: 3712
    n_routed_experts: 128
    n_shared_experts: 1
    num_experts_per_tok: 6
    routed_scaling_factor: 2.5
    ssm_state_size: 128
scheduler: {max_num_seqs: 256, max_num_batched_tokens: 2048}  # for a GPU
workload: {input_len: 512, output_len: 256, range_ratio: 0.8}  # a chat
slo: {p99_ttft: 2s, p99_itl: 150ms}  # for a GPU
