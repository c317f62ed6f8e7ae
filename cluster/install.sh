#!/usr/bin/env bash
# Runs on each AWS or GCP node. Installs the uploaded checkout, and the packages given, in ~/venv.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)

# Ubuntu 22.04's Python is too old, and uv fetches another. It is named down to the patch, since
# Ray refuses a node whose version differs from the head's.
uv=~/uv/bin/uv
[[ -x $uv ]] || python3 -m pip install --quiet --target ~/uv uv
[[ -d ~/venv ]] || "$uv" venv --seed --python 3.11.13 ~/venv
"$uv" pip install --python ~/venv/bin/python --constraint "$checkout/constraints.txt" \
  "${checkout}[digits]" "$@"

# Ray reads ~/.bashrc before each command. The machine image's CUDA libraries would otherwise
# shadow those that come with PyTorch.
line='source ~/venv/bin/activate; unset LD_LIBRARY_PATH'
grep -qxF "$line" ~/.bashrc || echo "$line" >>~/.bashrc
