model: {name: ./llama}
device: {threads: 1}
cache: {memory: 32MiB}
scheduler: {max_num_seqs: 1}
workload: {input_len: 64, output_len: 200}
slo: {p50_e2e: 300ms}
search:
  space:
    scheduler.max_num_seqs: [1, 4, 16]
    scheduler.max_num_batched_tokens: [64, 512]
    scheduler.long_prefill_token_threshold: [0]
    cache.block_size: [16]
