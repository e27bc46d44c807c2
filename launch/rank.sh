#!/usr/bin/env bash
# Runs a command as one rank, in this host's environment: ranks on other hosts get no login shell.
#   mpirun --host n1,n2 -x MPI_TRAIN_VENV /path/to/launch/rank.sh python -m mpi_train
#
# MPI_TRAIN_VENV    a virtual environment
# MPI_TRAIN_VENDOR  the script that loads CANN or Gaudi's software, if it is not in its usual place
# MPI_TRAIN_SETUP   a file of your own, sourced last on the hosts that have it
#
# The vendors' paths have not been run on an NPU or a Gaudi. No `set -eu`: their scripts fail it.

# A function, so that a sourced script neither sees nor changes the command's words.
# shellcheck source=/dev/null
load() { local file=$1 && shift && source "$file"; }

for script in "${MPI_TRAIN_VENDOR:-}" \
    {"$HOME",/usr/local}/Ascend/{cann,ascend-toolkit}/set_env.sh /etc/profile.d/habanalabs.sh; do
    if [[ -f $script ]]; then
        load "$script"
        break
    fi
done

# A container has the driver mounted, but not on the library path.
driver=/usr/local/Ascend/driver/lib64
if [[ -d $driver ]]; then
    export LD_LIBRARY_PATH=$driver:$driver/common:$driver/driver${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi

if [[ ${MPI_TRAIN_VENV:-} ]]; then
    if [[ ! -x $MPI_TRAIN_VENV/bin/python ]]; then
        echo "rank.sh: $HOSTNAME has no Python environment in $MPI_TRAIN_VENV." >&2
        exit 2
    fi
    export VIRTUAL_ENV=$MPI_TRAIN_VENV PATH=$MPI_TRAIN_VENV/bin:$PATH
fi

[[ ! -f ${MPI_TRAIN_SETUP:-} ]] || load "$MPI_TRAIN_SETUP"
exec "$@"
