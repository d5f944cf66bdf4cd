# Llama 3.3 70B on two machines with eight 80 GB GPUs each: four replicas, each split over four GPUs.
# The model is gated: request access on its hub page, then `hf auth login` on both machines.
# With one TUNE_CLUSTER_SECRET on both:
#   head:  tune up llama70b
#   node:  tune up llama70b --headless --node-rank 1 --head HEAD:7460
version: 1
name: llama70b
model:
  name: meta-llama/Llama-3.3-70B-Instruct
  config:  # for dummy weights, for a plan without access, and to size pods
    model_type: llama
    dtype: bfloat16
    vocab_size: 128256
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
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
device: {type: cuda}
parallel: {tensor: 4, data: 4}
cluster: {nodes: 2, interface: eth0}
scheduler: {max_num_seqs: 256, max_num_batched_tokens: 4096}
server: {api_servers: 2}
workload: {input_len: 512, output_len: 256, range_ratio: 0.8}  # a chat
slo: {p99_ttft: 2s, p99_itl: 150ms}  # for a GPU
