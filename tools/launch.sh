#!/usr/bin/env bash
# Shared by dist_train.sh and dist_test.sh: launch.sh train|test N ARGUMENTS...
set -eu
if [ "${NNODES:-1}" = 1 ] && [ -z "${PORT:-}" ]; then
    # Any free port, so that jobs on one machine do not meet.
    where=(--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1)
else
    where=(--nnodes="${NNODES:-1}" --node-rank="${NODE_RANK:-0}"
           --master-addr="${MASTER_ADDR:-127.0.0.1}" --master-port="${PORT:-29500}")
fi
exec torchrun "${where[@]}" --nproc-per-node="$2" "$(dirname "$0")/$1.py" "${@:3}" --launcher pytorch
