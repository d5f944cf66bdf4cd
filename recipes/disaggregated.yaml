# One engine computes long prompts and another answers, so that a long prompt does not stall the streams in progress.
version: 1
name: disaggregated
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
disaggregation:
  prefill: 1    # a range such as {min: 1, max: 4} follows the load
  decode: 1
  connector: store
kv_store:
  max_size: 1GiB
workload: {input_len: 512, output_len: 64, range_ratio: 0.9}
slo: {p99_itl: 200ms}
