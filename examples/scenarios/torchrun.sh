#!/bin/sh
# A job script: `leakwatch run sh torchrun.sh data_parallel.py torchrun`
set -e
python -c 'import sys; print(sys.version)'
torchrun --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 "$@"
