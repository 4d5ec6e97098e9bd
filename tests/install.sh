#!/usr/bin/env bash
# Install from a wheel, and then from a git URL, into a clean environment, and use each away from the checkout.
# Then do so with the oldest release of each dependency that pyproject.toml allows.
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

cat >floors.py <<'END'
import re
import tomllib

with open("source/pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["cluster"]:
    print("{}=={}".format(*re.fullmatch(r"([^<>]+)>=([\w.]+).*", requirement).groups()))  # each must have a floor
END

# What has broken between releases of the dependencies, and a study does not reach.
cat >libraries.py <<'END'
import json
from pathlib import Path

import pandas as pd
import transformers

import interp
from interp.models.loading.tokenizer import trained_tokenizer

transformers.logging.set_verbosity_error()
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
sizes |= {"num_key_value_heads": 1, "head_dim": 4, "vocab_size": 260, "initializer_range": 1.0}
for kind in ("gemma2", "gemma3_text", "gpt_neox", "mistral", "olmo2", "qwen2", "qwen3", "llama"):
    cap = {"attn_logit_softcapping": 0.1} if kind == "gemma2" else {}
    module = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes, **cap))
    interp.load(module)  # which compares their logits
module.save_pretrained("llama")
trained_tokenizer(["a cat sat"], 260).save_pretrained("llama")  # byte-level, under the name of another kind
Path("llama/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizerFast"}))
assert "".join(interp.load("llama").to_str_tokens("a cat sat", prepend_bos=False)) == "a cat sat"

Path("prompts.csv").write_text("prompt,correct,wrong\nla^li^,la,li\n", encoding="utf-16")
table = interp.evaluate("dat-tiny", data="prompts.csv", workers=1).table
table.to_parquet("table.parquet")
assert pd.read_parquet("table.parquet").margin.tolist() == table.margin.tolist()
END

use() {
  clean/bin/interp --help >/dev/null
  clean/bin/interp study --help >/dev/null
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
clean/bin/python floors.py >floors.txt
clean/bin/pip install --quiet --no-compile --constraint "$root/constraints.txt" --requirement floors.txt dist/*.whl
clean/bin/python libraries.py
use "a git URL, with the oldest dependencies"
