#!/bin/bash
# Run an llm-unlearn command on any number of nodes; checkpoint and requeue before the time limit.
#
#   sbatch --nodes=2 --gpus-per-node=4 --time=4:00:00 slurm/launch.sbatch run RECIPE --out DIR
#
# In a job array, task N runs `--trial N`. This file needs no other: sbatch runs a copy of it.
#
#SBATCH --job-name=llm-unlearn
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# What each node runs: one process a GPU, or one process if it has no GPU. No launcher starts them,
# since after TERM it would kill them within seconds, before a large checkpoint is written.
# shellcheck disable=SC2317,SC2329  # srun calls it
on_node() {
    local processes=$((${SLURM_GPUS_ON_NODE:-0} > 0 ? SLURM_GPUS_ON_NODE : 1))
    local threads=$((SLURM_CPUS_ON_NODE / processes))
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((threads > 0 ? threads : 1))}
    export WORLD_SIZE=$((SLURM_JOB_NUM_NODES * processes)) LOCAL_WORLD_SIZE=$processes
    local running=()
    for ((n = 0; n < processes; n++)); do
        RANK=$((SLURM_NODEID * processes + n)) LOCAL_RANK=$n llm-unlearn "$@" &
        running+=($!)
    done
    trap '' TERM  # SLURM sends it to the processes too
    trap 'jobs -p | xargs -r kill -KILL 2> /dev/null' EXIT  # the first failure ends the others
    while ((${#running[@]})); do  # `wait -n` would miss processes that end together
        sleep 0.2
        for n in "${!running[@]}"; do
            if ! kill -0 "${running[n]}" 2> /dev/null; then
                wait "${running[n]}" || exit
                unset 'running[n]'
            fi
        done
    done
}

job=$SLURM_JOB_ID
if [[ -v SLURM_ARRAY_TASK_ID ]]; then
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID  # one task's plain id names the whole array
    set -- "$@" --trial "$SLURM_ARRAY_TASK_ID"
fi

# USR1 warns of the time limit. Only scancel can pass on a TERM: srun would turn it into KILL.
warned=false
trap 'warned=true; scancel --signal=TERM "$job" || true' USR1
trap : TERM  # after scancel or pre-emption, stay until the workers have their checkpoint

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_ADDR=$(scontrol show node "$first_node" | grep -oP 'NodeAddr=\K\S+')
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((15000 + SLURM_JOB_ID % 10000))}
export -f on_node

srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --kill-on-bad-exit=1 --export=ALL \
    ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    bash -c 'on_node "$@"' on_node "$@" &
while kill -0 $! 2> /dev/null; do wait $! || true; done  # a trapped signal ends `wait` early
wait $! && exit || status=$?

# A job that was cancelled, or that SLURM is requeueing by itself, is no longer RUNNING.
state=$(scontrol show job "$job")
if [[ $state == *JobState=RUNNING* ]] && { $warned || [[ $state == *PreemptTime=[0-9]* ]]; }; then
    if ((${SLURM_RESTART_COUNT:-0} < ${MAX_REQUEUES:-20})); then
        echo "Requeueing job $job." >&2
        scontrol requeue "$job"
    else
        echo "Job $job has used up MAX_REQUEUES. Submit it again, with a longer --time." >&2
    fi
fi
exit "$status"
