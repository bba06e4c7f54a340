#!/usr/bin/env bash
# recipe.sh mp | running-cluster | recorded-cluster: a recipe of docs/vllm.md, with engine.py for `vllm serve`.
set -euo pipefail
engine=(python "$(dirname "$0")/engine.py")
ray=(python -m ray.scripts.scripts)

if [ "$(tail -n +3 /proc/net/dev | wc -l)" != 1 ]; then
  echo "recipe.sh: Ray listens on every address, so this needs a network that has only loopback" >&2
  exit 1
fi
export HOME=$PWD HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 VLLM_SKIP_P2P_CHECK=1
# The second keeps Ray from looking for an address other than loopback.
export RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_TMPDIR=$PWD RAY_ADDRESS=127.0.0.1:6379
# Without this file Ray asks the clouds' metadata servers where it runs, even with its usage statistics off.
echo "max_workers: 0" >ray_bootstrap_config.yaml

# Arguments go in front of Ray.
start_cluster() {
  "${ray[@]}" get-auth-token --generate >/dev/null
  "$@" "${ray[@]}" start --head --block --node-ip-address=127.0.0.1 --include-dashboard=false --disable-usage-stats \
    --num-cpus=0 --num-gpus=2 --object-store-memory=200000000 >cluster.log 2>&1 &
  cluster=$!
  trap 'kill "$cluster"; wait "$cluster" || true' EXIT
  until grep -q -- --block cluster.log; do
    kill -0 "$cluster"
    sleep 0.2
  done
}

case $1 in
  mp) cclscope run -o capture --hooks -- "${engine[@]}" mp ;;
  running-cluster)
    start_cluster
    cclscope run -o capture --hooks --ray -- "${engine[@]}" ray
    ;;
  recorded-cluster)
    start_cluster cclscope run -o capture --hooks --
    "${engine[@]}" ray
    ;;
esac
