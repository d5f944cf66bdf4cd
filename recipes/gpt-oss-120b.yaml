# gpt-oss 120B, whose experts are in MXFP4: 61 GiB of weights.
version: 1
name: gpt-oss-120b
model:
  name: openai/gpt-oss-120b
  config:  # for dummy weights, and for a plan without access
    model_type: gpt_oss
    dtype: bfloat16
    vocab_size: 201088
    hidden_size: 2880
    intermediate_size: 2880
    num_hidden_layers: 36
    num_attention_heads: 64
    num_key_value_heads: 8
    eos_token_id: 200002
    head_dim: 64
    max_position_embeddings: 131072
    num_experts_per_tok: 4
    num_local_experts: 128
    quantization_config:
      modules_to_not_convert: [model.layers.*.self_attn, model.layers.*.mlp.router, model.embed_tokens, lm_head]
      quant_method: mxfp4
    sliding_window: 128
scheduler: {max_num_seqs: 256, max_num_batched_tokens: 2048}  # for a GPU
workload: {input_len: 512, output_len: 256, range_ratio: 0.8}  # a chat
slo: {p99_ttft: 2s, p99_itl: 150ms}  # for a GPU
