# GLM-4.5 Air, with 128 experts, of which a token uses 8: 199 GiB of weights, on four GPUs of 80 GB.
# speculative.method=mtp drafts with its own extra layer.
version: 1
name: glm4.5-air
model:
  name: zai-org/GLM-4.5-Air
  config:  # for dummy weights, and for a plan without access
    model_type: glm4_moe
    dtype: bfloat16
    vocab_size: 151552
    hidden_size: 4096
    intermediate_size: 10944
    num_hidden_layers: 46
    num_attention_heads: 96
    num_key_value_heads: 8
    attention_bias: true
    head_dim: 128
    max_position_embeddings: 131072
    moe_intermediate_size: 1408
    n_routed_experts: 128
    num_experts_per_tok: 8
    num_nextn_predict_layers: 1
    rope_theta: 1000000
device: {type: cuda}
parallel: {tensor: 4}
scheduler: {max_num_seqs: 256, max_num_batched_tokens: 2048}  # for a GPU
workload: {input_len: 512, output_len: 256, range_ratio: 0.8}  # a chat
slo: {p99_ttft: 2s, p99_itl: 150ms}  # for a GPU
