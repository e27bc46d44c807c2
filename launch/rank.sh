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

# The NPUs that Slurm has given this job on this node, as in 0,2,3. Fails if it has given none.
allocated_npus() {
    local line range cards=''
    while read -r line; do
        [[ $line =~ ^Nodes=([^ ]+)\ .*GRES=(.*,)?npu[^,\(]*(\(IDX:([0-9,-]+)\))? ]] || continue
        range=${BASH_REMATCH[4]}
        scontrol show hostnames "${BASH_REMATCH[1]}" |
            grep -qxF "${SLURMD_NODENAME:-${HOSTNAME%%.*}}" || continue
        for range in ${range//,/ }; do cards+=${cards:+,}$(seq -s, "${range%-*}" "${range#*-}"); done
        echo "$cards" && return
    done < <(scontrol --details show job "$SLURM_JOB_ID" 2>/dev/null)
    return 1
}

# Where the site confines a job's devices, the others cannot be read, and its own count from 0.
are_npus_confined() {
    local device
    for device in /dev/davinci[0-9]*; do [[ ! -e $device || -r $device ]] || return 0; done
    return 1
}

# Slurm sets no mask for NPUs, so every job on a node would take the first cards.
if [[ ${SLURM_JOB_ID:-} && ${ASCEND_HOME_PATH:-}${ASCEND_TOOLKIT_HOME:-} ]] &&
    [[ -z ${ASCEND_RT_VISIBLE_DEVICES:-} ]] && ! are_npus_confined && npus=$(allocated_npus); then
    if [[ $npus ]]; then
        export ASCEND_RT_VISIBLE_DEVICES=$npus
    else
        echo "rank.sh: Slurm does not say which NPUs of $HOSTNAME are this job's, so it takes the" \
            "first. If other jobs share the node, submit with --exclusive." >&2
    fi
fi

[[ ! -f ${MPI_TRAIN_SETUP:-} ]] || load "$MPI_TRAIN_SETUP"

# Open MPI cannot start on a UCX without --enable-mt if threads are asked for. The wheel of Open MPI
# has a UCX of its own, which the system's ucx_info does not describe.
if [[ ${OMPI_MCA_pml:-} == ucx && -z ${MPI4PY_RC_THREAD_LEVEL:-} ]] &&
    [[ ! -x ${MPI_TRAIN_VENV:-/none}/bin/mpirun || -x $MPI_TRAIN_VENV/bin/ucx_info ]] &&
    ucx_info -b 2>/dev/null | grep -qE '^#define ENABLE_MT +0'; then
    export MPI4PY_RC_THREAD_LEVEL=serialized
fi
exec "$@"
