#!/usr/bin/env bash
# probe.sh WORKING_DIRECTORY RUN_FOLDER: what this host knows of a run, for relaunch.sh.
# Prints three words: whether its rank 0 runs here, a mark that changes whenever summary.json is
# written, and the summary's status, where `lost` is a failure of a host, a rank or a link.

cd "$1" 2>/dev/null || cd || exit # as mpirun does
folder=${2/#\~/$HOME}
rank_0=absent mark=none status=none

# The lock is read and not tried: a job that found it taken would refuse to start.
if [[ $(cat "$folder/.lock" 2>/dev/null) =~ ^process\ ([0-9]+)\ on\ "$(uname -n)"$ ]]; then
    grep -qsaE 'mpi.train' "/proc/${BASH_REMATCH[1]}/cmdline" && rank_0=running
fi
if summary=$(stat -c '%i %y' "$folder/summary.json" 2>/dev/null && cat "$folder/summary.json"); then
    read -r mark _ < <(cksum <<<"$summary")
    [[ $summary =~ \"status\":\ *\"([a-z]+)\" ]] && status=${BASH_REMATCH[1]}
    [[ $status == failed && $summary =~ --stall_timeout|MPI_ERR_ ]] && status=lost
fi
echo "$rank_0 $mark $status"
