#!/bin/bash
#SBATCH --job-name=rangeseg
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
# Usage: sbatch docs/train.sbatch /data/semantic-kitti
# Two minutes before the time limit, SIGTERM makes all ranks save and exit with 75.

export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

srun --wait=60 rangeseg train -c res -d semantic-kitti --root "$1" \
    -n "job-$SLURM_JOB_ID" --resume auto --set train.batch_size=16
status=$?
if [ "$status" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
