#!/usr/bin/env bash
# Trains over TCP, on any network. --help lists the options.
#   launch/tcp.sh --hosts n1:2,n2:2 --train_data_path train.xyz
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

read_options "$@"
use_tcp
launch
