#!/bin/bash
# Submit it from your project's root, with the environment that has flatstep active. It has not run under Slurm.
# --mem=0 asks for all of each node's memory, which --exclusive alone does not.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=10:00:00
set -euo pipefail

FLATSTEP_SECRET=$(openssl rand -hex 32)
export FLATSTEP_SECRET
endpoint="$SLURMD_NODENAME:29400"  # this script runs on the job's first node
others=$((SLURM_NNODES - 1))

srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" flatstep worker --rdzv-endpoint "$endpoint" &
flatstep loop --target h100-sm90_tp2_fsdp8 --budget 50 --max-time 9h --nnodes "$SLURM_NNODES" --rdzv-endpoint "$endpoint"
wait
