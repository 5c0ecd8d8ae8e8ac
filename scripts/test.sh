#!/usr/bin/env bash
# Installs what is missing, then lints, type-checks and tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh" dev
scripts/install_emulators.sh
ruff check .
ruff format --check .
mypy
lint-imports --no-logo
parallel=(--numprocesses=auto --maxprocesses=4 --dist=loadgroup)
if [ $# = 0 ]; then
  # Kernels do not check their indices, so a wrong one can pass a test. These tests reach nearly every kernel.
  NUMBA_BOUNDSCHECK=1 pytest "${parallel[@]}" --ignore=tests/kernels/test_machine_code.py \
    tests/{kernels,rows,transforms} tests/sources/{bert_hdf5,megatron,test_lmdb.py} \
    tests/loader/test_{dropping,mixture,order}.py tests/objectives/test_images.py \
    tests/scale/test_paging.py tests/selecting/test_oracle.py
fi
pytest "${parallel[@]}" "$@"
