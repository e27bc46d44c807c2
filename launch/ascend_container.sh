#!/usr/bin/env bash
# Runs a command in an Ascend container that has this host's cards and the working directory.
#   launch/ascend_container.sh [--dry-run] [--privileged] IMAGE launch/tcp.sh --hosts localhost:2
#
# It has not been run on an Ascend host.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

dry_run='' privileged=''
while [[ ${1:-} == -* ]]; do
    case $1 in
    --dry-run) dry_run=yes ;;
    --privileged) privileged=yes ;;
    *) refuse "unknown option $1. There are --dry-run and --privileged." ;;
    esac
    shift
done
(($# >= 2)) || refuse "give an image and a command."

# The host's network and name, so that MPI sees the real interfaces. Docker's 64 MB of shared memory
# is too little. The container's user is root, which Open MPI must be told to accept.
command=(docker run --rm --init --network host --shm-size 32g --workdir "$PWD")
command+=(--env OMPI_ALLOW_RUN_AS_ROOT=1 --env OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1)
command+=(--volume "$PWD:$PWD" --volume "$launch_folder:$launch_folder:ro")
for name in $(compgen -e); do
    [[ ! $name =~ ^($tuning)$ ]] || command+=(--env "$name")
done

# So that a released model is downloaded once.
models=$HOME/.local/mattersim
if [[ $dry_run ]] || mkdir -p "$models" 2>/dev/null; then
    command+=(--volume "$models:/root/.local/mattersim")
fi

# A privileged container sees all cards, and needs the mask. Any other numbers its own from 0.
cards=(/dev/davinci[0-9]*)
if [[ $privileged ]]; then
    command+=(--privileged --env ASCEND_RT_VISIBLE_DEVICES)
elif [[ ${ASCEND_RT_VISIBLE_DEVICES:-} ]]; then
    cards=()
    for number in ${ASCEND_RT_VISIBLE_DEVICES//,/ }; do
        command+=(--device "/dev/davinci$number")
    done
fi
for device in ${cards[@]+"${cards[@]}"} /dev/{davinci_manager,devmm_svm,hisi_hdc}; do
    [[ ! -e $device ]] || command+=(--device "$device")
done
for path in /usr/local/Ascend/{driver,firmware} /etc/ascend_install.info /usr/local/{s,}bin/npu-smi; do
    [[ ! -e $path ]] || command+=(--volume "$path:$path:ro")
done
command+=("$1" "$launch_folder/rank.sh" "${@:2}")
[[ $dry_run ]] || exec "${command[@]}"
print_command "${command[@]}"
