#!/usr/bin/env bash
# Runs a LAMMPS input with a model, over TCP. --help lists the options. lmp's flags follow them.
#   launch/lammps.sh --hosts n1:2,n2:2 -in in.melt -var T 1500
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

read_options "$@"
[[ -z $ulfm ]] || refuse "LAMMPS cannot go on without a rank, so --ulfm does not apply."
arguments=(lammps ${arguments[@]+"${arguments[@]}"})
use_tcp
launch
