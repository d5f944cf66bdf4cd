"""The start of a worker: choosing its backend, sizing its cache, warming it up, and timing its steps."""
