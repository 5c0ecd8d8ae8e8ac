#!/usr/bin/env bash
# Runs tests on the oldest version of each dependency that pyproject.toml allows, beside transformers 4.
# Arguments go to pytest. torch has the version of the other tests, since most builds take several gigabytes.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE
venv=${VENV:-.venv-oldest}
export PATH="$(realpath "$venv")/bin:$PATH"
if ! cmp -s pyproject.toml "$venv/installed"; then
  "${PYTHON:-python3.11}" -m venv "$venv"
  pip install --quiet uv torch==2.13.0
  uv=(uv --quiet --system-certs pip)
  "${uv[@]}" compile pyproject.toml --resolution=lowest-direct \
    --extra={image,lmdb,ray,remote,sentencepiece,train} >"$venv/oldest.txt"
  "${uv[@]}" install --python="$venv" --requirements="$venv/oldest.txt" --editable . "transformers<5" \
    azure-storage-blob flask flask-cors hypothesis mfusepy "moto[s3]" pytest pytest-xdist tifffile
  cp pyproject.toml "$venv/installed"
fi
# An old Pillow refuses grey TIFFs that are multiplied by their alpha.
pytest --numprocesses=auto --maxprocesses=4 --dist=loadgroup "${@:-tests}" \
  --deselect="tests/test_docs.py::test_examples_run[docs/guides/trainers.md]" \
  --deselect=tests/transforms/image/test_headers.py::test_grey_that_is_multiplied_by_its_alpha \
  --ignore=tests/{packing/test_foreign.py,test_golden.py,test_reference.py}
