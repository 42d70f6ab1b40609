#!/bin/bash
# From the checkout: sbatch recipes/accelerate/slurm.sh --model converted --data text/ --tokens 10B --out uptrained
# If the time runs out, the run saves and stops. Submit the same line again to resume.
#SBATCH --job-name=uptrain
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
set -eu

gpus=$SLURM_GPUS_ON_NODE
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# After SIGTERM, the launcher would otherwise give its processes only 30 seconds to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540

# The inner shell runs on each node, which is the only place where its number is known.
# One node that fails ends the job, where the others would wait for it.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file recipes/accelerate/hybrid.yaml \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * gpus))" \
    --parallelism_config_dp_replicate_size "$SLURM_NNODES" --parallelism_config_dp_shard_size "$gpus" \
    --main_process_ip "$first_node" --main_process_port 29500 \
    -m uptrain.train "$@"
