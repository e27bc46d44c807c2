#!/usr/bin/env bash
# Trains over UCX, for InfiniBand or RoCE. It has been run only on UCX's TCP transport.
#   launch/ucx.sh --hosts n1:2,n2:2 --interface mlx5_0:1 --train_data_path train.xyz
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

read_options "$@"
use_ucx
launch
