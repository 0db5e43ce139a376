#!/usr/bin/env bash
#SBATCH --job-name=coordinator
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --signal=B:TERM@120
#
# Brings up Ray on the job's nodes, and runs one coordinator command on it:
#
#   sbatch --gpus-per-node=4 deploy/slurm.sh check -n 8
#   sbatch --gpus-per-node=4 deploy/slurm.sh run -n 8 train.py --epochs 3
#   sbatch --gpus-per-node=4 deploy/slurm.sh serve deploy/service.toml
#
# Submit it from an environment in which `coordinator` is installed, at one path on every node.
set -euo pipefail

if [ $# -eq 0 ]; then
    echo "usage: sbatch slurm.sh check|run|serve [ARGUMENT...]" >&2
    exit 2
fi

# Slurm runs this script on the first node, which becomes Ray's head.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=${RAY_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
address=${nodes[0]}:$port
export RAY_USAGE_STATS_ENABLED=0

# Ray's token is yours if you have one, or else made for this job. It travels in the environment:
# other users can read a command line, and the other nodes may not have your file.
export RAY_AUTH_MODE=${RAY_AUTH_MODE:-token}
if [ "$RAY_AUTH_MODE" = token ] && [ -z "${RAY_AUTH_TOKEN:-}" ]; then
    if [ -n "${RAY_AUTH_TOKEN_PATH:-}" ] || [ -s ~/.ray/auth_token ]; then
        RAY_AUTH_TOKEN=$(cat "${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token}")
    else
        RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
    fi
    export RAY_AUTH_TOKEN
fi

steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true; wait' EXIT

# Ranks inherit the environment of their node's Ray. Without --export, srun would repeat the one
# given to sbatch, and drop the rest of the job's variables.
start_ray() {
    srun --export=ALL --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" "${@:2}" &
    steps+=($!)
}

wait_for() {
    local deadline=$((SECONDS + 300))
    until "${@:2}" 2>/dev/null; do
        if [ "$SECONDS" -ge "$deadline" ] || [ "$(jobs -pr | wc -l)" -lt "${#steps[@]}" ]; then
            echo "slurm.sh: $1 did not come up" >&2
            exit 1
        fi
        sleep 0.5
    done
}

head_listens() { (exec 3<>"/dev/tcp/${nodes[0]}/$port"); }

all_joined() {
    timeout 60 python -c '
import ray, sys
ray.init(sys.argv[1])
sys.exit(sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]))' "$address" "${#nodes[@]}"
}

start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false
wait_for "Ray's head at $address" head_listens
for node in "${nodes[@]:1}"; do
    start_ray "$node" --address="$address"
done
wait_for "Ray on all ${#nodes[@]} nodes" all_joined

# In the background, because bash runs a trap only between commands or inside `wait`.
coordinator "$1" --ray "$address" "${@:2}" &
main=$!
trap 'signalled=1; kill -TERM "$main" 2>/dev/null || true' TERM INT
while :; do
    signalled=0 status=0
    wait "$main" || status=$?
    [ "$signalled" -eq 1 ] || exit "$status"
done
