# Llama 3.1 8B: 15 GiB of weights. The model is gated: request access on its hub page, then `hf auth login`.
# A 4-bit GGUF of it needs no access: model.name=bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q4_K_M
# With model.load_format=dummy it serves token-id prompts at true size with no download, and answers noise.
version: 1
name: llama8b
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  config:  # for dummy weights, and for a plan without access
    model_type: llama
    dtype: bfloat16
    vocab_size: 128256
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 131072
    rms_norm_eps: 1.0e-5
    tie_word_embeddings: false
    bos_token_id: 128000
    eos_token_id: [128001, 128008, 128009]
    rope_parameters:
      rope_type: llama3
      rope_theta: 500000.0
      factor: 8.0
      low_freq_factor: 1.0
      high_freq_factor: 4.0
      original_max_position_embeddings: 8192
scheduler: {max_num_seqs: 256, max_num_batched_tokens: 2048}  # for a GPU
workload: {input_len: 512, output_len: 256, range_ratio: 0.8}  # a chat
slo: {p99_ttft: 1s, p99_itl: 100ms}  # for a GPU
