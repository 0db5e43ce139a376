#!/usr/bin/env bash
#SBATCH --job-name=coordinator
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --signal=TERM@120
#
# Runs one coordinator command across the job's nodes:
#
#   sbatch --gpus-per-node=4 deploy/slurm.sh check -n 8
#   sbatch --gpus-per-node=4 deploy/slurm.sh run --nproc-per-node 4 train.py --epochs 3
#   sbatch --gpus-per-node=4 deploy/slurm.sh serve deploy/service.toml
#
# Submit it from an environment in which `coordinator` is installed, at one path on every node.
set -euo pipefail

if [ $# -eq 0 ]; then
    echo "usage: sbatch slurm.sh check|run|serve [ARGUMENT...]" >&2
    exit 2
fi

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address=${nodes[0]}:${COORDINATOR_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# The token is yours if you have set one, or else made for this job. It travels in the environment:
# other users can read a command line, and the nodes may not share a home.
COORDINATOR_TOKEN=${COORDINATOR_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}
export COORDINATOR_TOKEN

on_each_node() {
    local address=$1 count=$2 command=$3
    shift 3
    if [ "$command" = run ]; then
        exec coordinator run --nnodes "$count" --node-rank "$SLURM_NODEID" \
            --rdzv-endpoint "$address" --rdzv-id "$SLURM_JOB_ID" "$@"
    elif [ "$SLURM_NODEID" -eq 0 ]; then
        exec coordinator "$command" --hosts "$address" --nnodes "$count" "$@"
    fi
    exec coordinator join "$address" --node-rank "$SLURM_NODEID"
}

# Without --export, srun would repeat the one given to sbatch, and drop the job's other variables.
# Every node exits by itself after a failure, once it has printed the report and its ranks have had
# their grace. --wait ends the others if the first node's command could not even start.
exec srun --export=ALL --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    --kill-on-bad-exit=0 --wait=120 \
    bash -c "$(declare -f on_each_node); on_each_node \"\$@\"" - "$address" "${#nodes[@]}" "$@"
