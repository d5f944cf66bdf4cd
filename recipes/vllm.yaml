# Tunes vLLM's server, which must be on the PATH. For another model: tune search vllm model.name=OWNER/MODEL
version: 1
name: vllm
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
external:
  command: [vllm, serve, "{model}", --host, "{host}", --port, "{port}",
            --max-num-seqs, "{max_num_seqs}", --max-num-batched-tokens, "{max_num_batched_tokens}"]
  params:  # the first value of each is the starting point; vLLM wants no fewer tokens than sequences
    max_num_seqs: [256, 8, 16, 32, 64, 128]
    max_num_batched_tokens: [2048, 16, 32, 64, 128, 256, 512, 1024, 4096, 8192]
  ready_path: /health
  start_timeout: 15m
  version_command: [vllm, --version]
workload: {dataset: random, input_len: 32, output_len: 16}
