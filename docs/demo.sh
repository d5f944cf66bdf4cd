#!/usr/bin/env bash
# What `make demo` runs: tune the default recipe, serve the result, measure it, stop.
set -euo pipefail
mkdir -p build/demo
cd build/demo
export TUNE_HOME=$PWD/state
step() { printf '\n$ %s\n' "$*" >&2; "$@"; }

# Exit code 4 means that time ran out before a rate was confirmed; the best recipe is still written.
rm -f smollm2.tuned.yaml
step tune search smollm2 --slo p90_e2e=1s --budget 3m --json > search.json || test -f smollm2.tuned.yaml
qps=$(python -c 'import json; print(json.load(open("search.json"))["commands"][1].split()[-1])')

printf '\n$ tune up smollm2.tuned.yaml server.port=0\n' >&2
: > up.log
tune up smollm2.tuned.yaml server.port=0 >> up.log &
server=$!
trap 'kill $server 2>/dev/null; wait $server' EXIT
until grep -q Context up.log; do kill -0 $server; sleep 0.2; done
cat up.log

step tune bench serve smollm2.tuned.yaml --qps "$qps"
