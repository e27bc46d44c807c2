#!/usr/bin/env bash
# run.sh SCRIPT [words]: runs a script of launch/ in a batch job. On Slurm's warning signal it has the
# ranks save and stop, and puts the job back in the queue.
set -uo pipefail

warned=''
trap 'warned=yes; kill -USR1 "${pid:-}" 2>/dev/null' USR1
"$(dirname "$(readlink -f "$0")")/../launch/$1" "${@:2}" &
pid=$!

# A signal ends `wait`, but not the job.
while kill -0 "$pid" 2>/dev/null; do wait "$pid"; done
wait "$pid"
status=$?

# Not 75 alone: a signal that comes before Python has started kills the ranks.
if [[ $warned ]] && ((status != 0)); then
    if ((${SLURM_RESTART_COUNT:-0} < ${MPI_TRAIN_MAX_REQUEUES:-100})); then
        echo "Requeueing job $SLURM_JOB_ID."
        scontrol requeue "$SLURM_JOB_ID" && exit
    fi
    echo "Job $SLURM_JOB_ID is not requeued. Submit it again to continue the run." >&2
fi
exit "$status"
