#!/usr/bin/env bash
# Install from a wheel, and then from a git URL, into a clean environment, and use each away from the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

mkdir source
cp -r "$root"/{interp,pyproject.toml,README.md,LICENSE,.gitignore} source
git -C source init --quiet
git -C source add --all
git -C source -c user.name=test -c user.email=test@example.org commit --quiet --message source
"${PYTHON:-python3}" -m venv clean
clean/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source

cat >use.py <<'END'
import sys
from importlib.metadata import files
from pathlib import Path

import interp

installed = [file.as_posix() for file in files("interp") if "__pycache__" not in file.parts]
assert {name for name in installed if name.startswith("interp/")} == {*sys.stdin.read().split()}
assert any(name.endswith("LICENSE") for name in installed)
assert Path(interp.__file__).resolve().is_relative_to(Path(sys.prefix).resolve())
assert all(getattr(interp, name) for name in interp.__all__)
assert "relation" in interp.explore("dat-tiny", "la^li^").html
assert interp.train("dat-tiny", steps=2, out="trained").n_parameters == interp.load("dat-tiny").n_parameters
END

use() {
  clean/bin/interp study --model dat-tiny --prompts 8 --pairs 12 --controls 2 --out study >/dev/null
  test -s study/report.html
  git -C source ls-files interp | clean/bin/python use.py
  rm -r study trained
  echo "Works when installed from $1."
}

clean/bin/pip install --quiet --no-compile --constraint "$root/constraints.txt" dist/*.whl
use "a wheel"
clean/bin/pip install --quiet --no-deps --force-reinstall "git+file://$scratch/source"
use "a git URL"
