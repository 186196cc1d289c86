#!/usr/bin/env bash
# Installs what the tests need, and runs them.
#   scripts/test.sh            unit tests, and real vLLM servers on the CPU (what CI runs)
#   scripts/test.sh unit       unit tests alone
#   scripts/test.sh extended   the slower servers: more compiled ones, Ray, older releases, PP, DP, failed starts
#   scripts/test.sh lint       ruff, mypy --strict and import-linter
# Further arguments go to pytest.
set -euo pipefail
# shellcheck source=scripts/envs.sh
source "$(dirname "$0")/envs.sh"
cd "$root"

system_packages() {
  local missing=() as_root=()
  command -v prometheus >/dev/null && command -v promtool >/dev/null || missing+=(prometheus)
  command -v chromium >/dev/null || missing+=(chromium)
  command -v kubectl >/dev/null || missing+=(kubernetes-client)
  command -v g++ >/dev/null || missing+=(g++)
  [ "$suite" != extended ] || command -v ip >/dev/null || missing+=(iproute2)
  [ ${#missing[@]} -gt 0 ] || return 0
  if ! command -v apt-get >/dev/null; then
    echo "The tests need these programs on PATH: ${missing[*]}" >&2
    exit 2
  fi
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --yes --no-install-recommends "${missing[@]}" >/dev/null
}

suite=default
case ${1:-} in unit | extended | lint) suite=$1 && shift ;; esac

dev_env
export PATH=$envs/dev/bin:$PATH
if [ "$suite" = lint ]; then
  ruff check .
  ruff format --check .
  mypy
  exec lint-imports
fi

system_packages
if [ "$suite" = unit ]; then exec pytest tests/unit tests/gpu "$@"; fi
if [ "$suite" = default ] && [ $# = 0 ]; then
  # The unit tests need no vLLM, so it is installed meanwhile, in the time that they leave.
  (
    renice -n 19 -p "$BASHPID" >/dev/null
    vllm_env 0.32
    vllm_env 0.35
  ) &
  failed=0
  pytest --numprocesses 2 --dist loadfile tests/unit || failed=$?
  wait $!
  [ $failed = 0 ] || exit $failed
  # A server's tests compare times, so they have the machine to themselves.
  exec pytest tests/gpu tests/serving
fi
vllm_env 0.32
vllm_env 0.35
if [ "$suite" = default ]; then exec pytest "$@"; fi
for name in 0.32-ray 0.19.1 0.11.2 0.10.2 0.6.3; do vllm_env "$name"; done
exec pytest -m extended "$@"
