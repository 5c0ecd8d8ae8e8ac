#!/usr/bin/env bash
# Installs what is missing, then lints, type-checks, builds the site and tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh" dev
scripts/install_emulators.sh
ruff check .
ruff format --check .
mypy
lint-imports --no-logo
mkdocs build --strict
parallel=(--numprocesses=auto --maxprocesses=4 --dist=loadgroup)
if [ $# != 0 ]; then exec pytest "${parallel[@]}" "$@"; fi

# Kernels do not check their indices, so a wrong one can pass a test. These tests reach nearly every kernel.
shopt -s extglob
checked=(
  tests/core/test_!(compiling).py tests/{order,packing,transforms}
  tests/formats/{bert_hdf5,megatron,test_lmdb.py} tests/loader/test_dropping.py
  tests/corpus/{test_paging.py,selecting/test_oracle.py}
)
NUMBA_BOUNDSCHECK=1 pytest "${parallel[@]}" "${checked[@]}"
pytest "${parallel[@]}" "${checked[@]/#/--ignore=}"
