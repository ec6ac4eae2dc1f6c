#!/usr/bin/env bash
# Usage: dist_train.sh CONFIG N [flags], for N processes on this node.
# For several nodes, also set NNODES, NODE_RANK, MASTER_ADDR and PORT.
set -eu
[ $# -ge 2 ] || { echo "Usage: $0 CONFIG N [flags]" >&2; exit 2; }
exec bash "$(dirname "$0")/launch.sh" train "$2" "$1" "${@:3}"
