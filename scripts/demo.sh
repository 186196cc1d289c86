#!/usr/bin/env bash
# Installs a real vLLM with the probe, slows its tokens with long prompts, and asks the probe why,
# and what a change would do.
# Arguments go to `vllm serve`, so you can try the advice: scripts/demo.sh --max-num-batched-tokens 64
set -euo pipefail
# shellcheck source=scripts/envs.sh
source "$(dirname "$0")/envs.sh"
cd "$root"

model=HuggingFaceTB/SmolLM2-135M-Instruct
# Eager, so that every layer can be seen.
flags=(--enforce-eager --max-model-len 1024 --max-num-seqs 8)
if nvidia-smi -L >/dev/null 2>&1; then
  build=gpu
  flags+=(--gpu-memory-utilization 0.3)
else
  build=0.32
  flags+=(--dtype float32)
  # With every core in the model, its threads would wait for the server's other processes.
  export TORCH_COMPILE_DISABLE=1 OMP_NUM_THREADS=$((($(nproc) + 1) / 2))
fi
vllm_env "$build"
export PATH=$envs/vllm-$build/bin:$PATH
mapfile -t variables <"$envs/vllm-$build/variables"

port=$(python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
log=$envs/demo.log
echo "Starting $model; the server's log is $log"
env "${variables[@]}" BI100_PROFILE=1 BI100_PROFILE_DIR="$root/vllm-probe" \
  vllm serve "$model" --host 127.0.0.1 --port "$port" "${flags[@]}" "$@" >"$log" 2>&1 &
server=$!
trap 'kill "$server" 2>/dev/null && wait "$server" || true' EXIT

if ! worst=$(python scripts/demo_traffic.py "http://127.0.0.1:$port" "$model" "$server"); then
  tail -n 30 "$log" >&2
  exit 1
fi
printf '\n$ vllm-probe summary vllm-probe\n'
vllm-probe summary vllm-probe
printf '\n$ vllm-probe why vllm-probe --request %s\n' "$worst"
vllm-probe why vllm-probe --request "$worst"
printf '\n$ vllm-probe plan vllm-probe\n'
vllm-probe plan vllm-probe
printf '\nThe records are in %s. Stopping the server.\n' "$root/vllm-probe"
