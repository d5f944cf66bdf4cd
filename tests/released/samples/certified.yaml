version: 1
name: engine
model:
  name: ./llama
device:
  threads: 1
cache:
  memory: 32MiB
scheduler:
  max_num_seqs: 4
workload:
  input_len: 64
  output_len: 200
slo:
  p50_e2e: 300ms
search:
  space:
    scheduler.max_num_seqs:
    - '1'
    - '4'
    - '16'
    scheduler.max_num_batched_tokens:
    - '64'
    - '512'
    scheduler.long_prefill_token_threshold:
    - '0'
    cache.block_size:
    - '16'
certificate:
  verdict: pass
  qps: 4.8
  requests: 213
  late_requests: 6
  confidence: 0.95
  slos:
    p50_e2e: pass
  breaks_at_qps: 8.14
  times_observed_peak: null
  date: '2026-12-30'
  fingerprints:
    settings: 2e892a78eb56e9dc
    slo: 71ed7d2f22c36bb2
    model: 951b56a94da23541
    server: tune 0.1.0
    workload: da55024a3dcc21b0
    hardware: 2 cores of a sample processor, 16 GiB
