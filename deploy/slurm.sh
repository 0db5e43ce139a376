#!/usr/bin/env bash
#SBATCH --job-name=coordinator
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Runs one coordinator command across the job's nodes, where it must be installed at one path:
#
#   sbatch --gpus-per-node=4 deploy/slurm.sh run --nproc-per-node 4 train.py --epochs 3
#   sbatch --gpus-per-node=4 deploy/slurm.sh check -n 8
#   sbatch --gpus-per-node=4 deploy/slurm.sh serve deploy/service.toml
#
# Two minutes before the time limit, a script's ranks get SIGTERM and 110 s to save. The job is
# then requeued, up to MAX_REQUEUES times, and the script should resume from what it has saved.
set -uo pipefail
command=${1:?usage: sbatch slurm.sh run|check|serve [ARGUMENT...]}
shift
trap : TERM  # Outlive a cancellation, so that srun stays until the ranks have saved.
# These options keep a site's settings from ending the other tasks when one has ended.
step=(srun --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0)

if [ "$command" != run ]; then  # The first node runs the command, and the others join it.
    head=$(scontrol show hostnames | head -n 1):${COORDINATOR_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
    export COORDINATOR_TOKEN=${COORDINATOR_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}
    # shellcheck disable=SC2016  # Each task expands these itself.
    exec "${step[@]}" bash -c '[ "$SLURM_NODEID" = 0 ] && exec coordinator "$@"
        exec coordinator join "$0" --node-rank "$SLURM_NODEID"' \
        "$head" "$command" --hosts "$head" --nnodes "$SLURM_JOB_NUM_NODES" "$@"
fi

"${step[@]}" coordinator run --grace 110 ${COORDINATOR_PORT:+--master-port "$COORDINATOR_PORT"} "$@"
status=$?
# Only the warning leaves a job running, with its step stopped and under four minutes to go.
if [ $status = 143 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "${MAX_REQUEUES:-10}" ] &&
    [[ $(squeue -h -j "$SLURM_JOB_ID" -o '%T %L') =~ ^RUNNING\ [0-3]:..$ ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
