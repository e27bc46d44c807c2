#!/usr/bin/env bash
# Trains over UCX with MPI reading GPU memory. Open MPI and UCX must be built with CUDA, which the
# PyPI wheel is not. These settings have not been run on a GPU.
#   launch/ucx_cuda.sh --hosts n1:2,n2:2 --interface mlx5_0:1 --train_data_path train.xyz
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

read_options "$@"
use_ucx
setting OMPI_MCA_opal_cuda_support true
default MPI_TRAIN_DEVICE_BUFFERS 1 # which --mpi_buffers auto follows
default UCX_MEMTYPE_CACHE n # the cache can take GPU memory for host memory
default UCX_TLS rc,sm,self,cuda_copy,cuda_ipc,gdr_copy
launch
