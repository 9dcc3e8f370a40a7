#!/bin/bash
# Record, optimize and train in one job. Submit it from your project's root. It has not run under Slurm.
#SBATCH --gpus=1
#SBATCH --time=24:00:00
set -euo pipefail

export CUBLAS_WORKSPACE_CONFIG=:4096:8  # train.py must also turn on deterministic algorithms

python train.py --max-steps 20                  # records; use your own script's flag for a short run
flatstep loop --llm none --max-time 30m || true  # if it fails, the training is eager, with the same weights
python train.py
