#!/usr/bin/env bash
# Usage: dist_test.sh CONFIG CHECKPOINT N [flags], for N processes on this node.
# For several nodes, also set NNODES, NODE_RANK, MASTER_ADDR and PORT.
set -eu
[ $# -ge 3 ] || { echo "Usage: $0 CONFIG CHECKPOINT N [flags]" >&2; exit 2; }
exec bash "$(dirname "$0")/launch.sh" test "$3" "$1" "$2" "${@:4}"
