#!/usr/bin/env bash
# Checks Troupe on a GPU host. Run it from the unpacked GPU kit or tarball; --help lists the stages.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec python3 -B -m tools.check_gpu "$@"
