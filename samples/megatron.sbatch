#!/usr/bin/env bash
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8
# Profiles a torchrun job on several nodes, and leaves its report and its timeline in the current folder:
#
#   sbatch samples/megatron.sbatch pretrain_gpt.py ARGUMENTS...
#
# Each node records to its own disk, under SCRATCH, and hands its part in at the end. So the nodes need share no folder.
set -euo pipefail
export PART=${SCRATCH:-/tmp}/cclscope-$SLURM_JOB_ID
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
status=0
srun bash -c 'exec cclscope run -o "$PART-$SLURM_NODEID" --megatron --compute-steps 3-4 -- torchrun --node-rank "$SLURM_NODEID" "$@"' - \
  --nnodes "$SLURM_NNODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" --master-addr "$first" --master-port "${PORT:-29500}" "$@" || status=$?

capture=capture-$SLURM_JOB_ID
mkdir -p "$capture"
for node in $(seq 0 $((SLURM_NNODES - 1))); do
  srun --nodes=1 --ntasks=1 --relative="$node" tar -cC "$PART-$node" . | tar -xC "$capture"
done
cclscope report "$capture" -o "$capture.html"
cclscope trace "$capture" -o "$capture.pftrace"
exit "$status"
