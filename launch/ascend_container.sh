#!/usr/bin/env bash
# Runs a command in an Ascend container that has this host's cards and the working directory.
#   launch/ascend_container.sh [--dry-run] IMAGE launch/tcp.sh --hosts localhost:2 --device npu
#
# It has not been run on an Ascend host.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

dry_run=''
[[ ${1:-} != --dry-run ]] || { dry_run=yes && shift; }
(($# >= 2)) || refuse "give an image and a command."

# The host's network and name, so that MPI sees the real interfaces. Docker's 64 MB of shared memory
# is too little. The container's user is root, which Open MPI must be told to accept.
command=(docker run --rm --init --privileged --network host --shm-size 32g --workdir "$PWD")
command+=(--env OMPI_ALLOW_RUN_AS_ROOT=1 --env OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1)
command+=(--volume "$PWD:$PWD" --volume "$launch_folder:$launch_folder:ro")
for device in /dev/davinci[0-9]* /dev/{davinci_manager,devmm_svm,hisi_hdc}; do
    [[ ! -e $device ]] || command+=(--device "$device")
done
for path in /usr/local/Ascend/{driver,firmware} /etc/ascend_install.info /usr/local/{s,}bin/npu-smi; do
    [[ ! -e $path ]] || command+=(--volume "$path:$path:ro")
done
run_or_print "${command[@]}" "$1" "$launch_folder/rank.sh" "${@:2}"
