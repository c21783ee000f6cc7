#!/usr/bin/env bash
# A Ray cluster for one study. From the repository's root, with tabjepa's environment active:
#   sbatch [--nodes=N ...] cluster/slurm.sbatch jobs/paper.yaml --out /shared/studies/paper
#SBATCH --job-name=tabjepa
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail

# Slurm runs a copy of this file, so its path does not locate the repository.
repository=${TABJEPA_REPOSITORY:-$PWD}
start_ray=$repository/docker/scripts/start-ray.sh
if (($# == 0)) || [[ ! -x $start_ray ]]; then
    echo "usage, from the repository's root or with TABJEPA_REPOSITORY set:" >&2
    echo "  sbatch cluster/slurm.sbatch STUDY.yaml --out DIR [--set KEY=VALUE]..." >&2
    exit 2
fi

names=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
mapfile -t nodes <<< "$names"
# This script runs on the head's node, so the dashboard need not leave loopback.
export RAY_HEAD_HOST=${SLURMD_NODENAME:-${nodes[0]}} LISTEN_HOST=127.0.0.1
# Only ever in the environment of this job's processes: not in a file, a command line or Slurm's record of the job.
RAY_AUTH_TOKEN=$(od -An -v -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
unset RAY_ADDRESS RAY_API_SERVER_ADDRESS

steps=()
submitter=
stop_processes() {
    trap '' USR1 TERM INT
    # Stop the study first, while its cluster is still running.
    if [[ -n $submitter ]] && kill "$submitter" 2> /dev/null; then
        wait "$submitter" || true
    fi
    kill "${steps[@]}" 2> /dev/null || true
    wait
}
requeue_job() {
    echo "the time limit is near; requeueing, and the study will resume"
    stop_processes
    scontrol requeue "$SLURM_JOB_ID"
    exit
}
trap stop_processes EXIT
trap requeue_job USR1
trap 'exit 143' TERM INT

for node in "${nodes[@]}"; do
    role=worker
    [[ $node != "$RAY_HEAD_HOST" ]] || role="head"
    srun --nodes=1 --ntasks=1 --nodelist="$node" --whole --export=ALL \
        "$start_ray" "$role" --temp-dir="${RAY_TMPDIR:-/tmp}/ray-$SLURM_JOB_ID" &
    steps+=($!)
done

python "$repository/cluster/submit_when_ready.py" \
    --address "http://127.0.0.1:${RAY_DASHBOARD_PORT:-8265}" --nodes "${#nodes[@]}" --wait "${RAY_WAIT_SECONDS:-300}" \
    -- tabjepa run "$@" &
submitter=$!

# Ray would wait for a lost node until the time limit.
while kill -0 "$submitter" 2> /dev/null; do
    for index in "${!steps[@]}"; do
        if ! kill -0 "${steps[index]}" 2> /dev/null; then
            echo "Ray ended on ${nodes[index]}; submit again to resume" >&2
            exit 1
        fi
    done
    sleep 1
done
wait "$submitter"
