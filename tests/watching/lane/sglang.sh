#!/usr/bin/env bash
# Makes DIR/venv, with SGLang for CPU and this project installed. `.ci/lane sglang` runs it.
#
# It needs about 7 GB. SGLang is unchanged. Its compiled kernels are for GPUs and for CPUs with AMX,
# so a module that has none stands in for them, and distilgpt2 in float32 calls none.
set -euo pipefail
[ $# = 1 ] || { echo "usage: $0 DIR" >&2; exit 2; }
project=$(cd "$(dirname "$0")/../../.." && pwd)
mkdir -p "$1" && cd "$1"
python=$PWD/venv/bin/python
[ -x venv/bin/uv ] || { python3 -m venv venv && venv/bin/pip install -q uv; }
install() { venv/bin/uv pip install -q --python "$python" "$@"; }

install --no-deps sglang==1.0.1
# Of its requirements, those that a text model on CPU imports.
pinned=(torch==2.15.0 torchvision==0.29.2 transformers==5.19.0 tokenizers==0.23.2 xgrammar==0.2.9
  apache-tvm-ffi==0.1.11 compressed-tensors==0.18.0 openai==2.8.0 openai-harmony==0.0.4
  'llguidance<2' 'meteorjson<4')
serving=(aiohttp anthropic fastapi jsonschema partial_json_parser prometheus-client protobuf
  python-multipart pyzmq requests uvicorn uvloop watchfiles)
models=(einops gguf interegular pillow scipy sentencepiece soundfile tiktoken)
tools=(blake3 dill distro IPython nvidia-ml-py py-spy pybase64 python-dateutil setproctitle xxhash zstandard)
install "${pinned[@]}" "${serving[@]}" "${models[@]}" "${tools[@]}" \
  -e "${project}[pytest]" pytest-timeout pytest-xdist httpx

cat >"$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/sgl_kernel.py" <<'MODULE'
"""Has every kernel's name, and no kernel."""


def __getattr__(name):
    def refuse(*args, **kwargs):
        raise NotImplementedError(f"this installation has no kernel {name}")

    if name[:2] == "__":
        raise AttributeError(name)
    return refuse
MODULE
cd "$project" && "$python" -c 'from tests.examples import models; models.fetch(models.DISTILGPT2)'
