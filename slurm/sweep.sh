#!/bin/bash
# Submit a recipe as three chained jobs: the stages that its trials share, an array with one task
# for each method, seed and swept setting, and whatever is left. Each job gets the sbatch options.
#
#   slurm/sweep.sh RECIPE --out DIR 'seeds=[0,1,2]' -- --partition=gpu --gpus-per-node=1
set -euo pipefail
shopt -s inherit_errexit

if (($# < 3)) || [[ $2 != --out ]]; then
    echo "Usage: $0 RECIPE --out DIR [KEY=VALUE]... [-- SBATCH_OPTION...]" >&2
    exit 2
fi
recipe=$1 out=$3 overrides=()
shift 3
while (($#)) && [[ $1 != -- ]]; do
    overrides+=("$1")
    shift
done
options=("${@:2}")
run=("$(dirname "$(realpath "$0")")/launch.sbatch" run "$recipe" --out "$out" "${overrides[@]}")

# Prints the job's id. A job whose dependency fails is cancelled, not left pending.
submit() {
    sbatch --parsable --kill-on-invalid-dep=yes "${options[@]}" "$@" | cut -d';' -f1
}

count=$(llm-unlearn trials "$recipe" "${overrides[@]}" | wc -l)  # also checks the recipe

shared=$(submit "${run[@]}" --stages finetune,retrain,rank)
echo "shared $shared"
trials=$(submit --dependency="afterok:$shared" --array="0-$((count - 1))" \
    "${run[@]}" --stages unlearn,measure)
echo "trials $trials"
rest=$(submit --dependency="afterok:$trials" "${run[@]}")
echo "rest $rest"
