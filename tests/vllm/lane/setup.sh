#!/usr/bin/env bash
# Makes DIR/venv, with vLLM built for CPU and this project installed. `.ci/lane vllm` runs it.
#
# It needs x86-64 with AVX2, g++, 3 GB and about five minutes; a second run skips what is done.
# vLLM's own CPU build fetches oneDNN and triton-cpu from GitHub. This one uses only its source
# package, and leaves out the kernels that distilgpt2 in float32 does not need.
set -euo pipefail
[ $# = 1 ] || [ $# = 2 ] || { echo "usage: $0 DIR [VLLM-VERSION]" >&2; exit 2; }
VLLM=${2:-0.35.0} TORCH=2.13.0
project=$(cd "$(dirname "$0")/../../.." && pwd)
mkdir -p "$1" && cd "$1"
python=$PWD/venv/bin/python
install() { venv/bin/uv pip install -q --python "$python" "$@"; }

fetch() {
  python3 -m venv venv
  venv/bin/pip install -q uv "torch==$TORCH"
  # pip has unpacked the package by the time that it fails to read its metadata.
  rm -rf download && mkdir download
  TMPDIR=$PWD/download venv/bin/pip download -q --no-deps --no-binary vllm --no-build-isolation \
    --no-clean "vllm==$VLLM" 2>download/log || true
  local unpacked=(download/pip-download-*/vllm_*)
  [ -d "${unpacked[0]}" ] || { cat download/log >&2; exit 1; }
  install -r "${unpacked[0]}/requirements/common.txt" numba==0.65.0 setuptools==78.1.1
  trim "${unpacked[0]}"
  mv "${unpacked[0]}" src
}

edit() {  # FILE SED-ARGUMENT...
  local before
  before=$(cksum <"$1")
  sed -i "${@:2}" "$1"
  [ "$(cksum <"$1")" != "$before" ] || { echo "$1 is not as in vLLM $VLLM" >&2; exit 1; }
}

trim() {  # Only kernels and their selection change; the engine and the executors are untouched.
  local kernels=$1/csrc/cpu platform=$1/vllm/platforms/cpu.py
  # Without oneDNN's operators, vLLM uses torch's linear layer.
  edit "$kernels/torch_bindings.cpp" \
    '/^  \/\/ Quantization$/{n;s/#if defined(__AVX512F__) || defined(__AVX2__) ||/#if /}'
  # Without triton-cpu, it needs the model runner that it has for other architectures.
  edit "$platform" -e 's/if cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON:/if False:/' \
    -e 's/\(return not HAS_TRITON\) and cls.get_cpu_architecture() != CpuArchEnum.X86/\1/'
  # One library for every CPU, with the shared-memory collectives, which then use plain stores.
  edit "$platform" -E '/def import_kernels/,/def /s/^( {8}(el)?if) /\1 False and /'
  edit "$kernels/torch_bindings.cpp" \
    's/^#if defined(__AVX512F__) || (defined(__aarch64__) && !defined(__APPLE__)) ||/#if 1 ||/'
  edit "$kernels/shm.cpp" -E 's/(\(|^ +)true, /\1/; s/\.nt_save\(/.save(/'
  # Attention for heads of 64 alone, which saves most of the build's time.
  edit "$kernels/generate_cpu_attn_dispatch.py" \
    -e 's/^\(HEAD_DIMS_32 =\) .*/\1 [64]/' -e 's/^\(HEAD_DIMS_16 =\) .*/\1 []/'
  "$python" "$kernels/generate_cpu_attn_dispatch.py" >/dev/null
  rm -rf "$1/vllm.egg-info"
}

build() {
  local torch=$site/torch headers flags
  headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
  flags=(-std=gnu++20 -fPIC -fopenmp -w -mavx2 -mfma -mf16c -DNDEBUG -DPy_LIMITED_API=3
    -DTORCH_EXTENSION_NAME=_C -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DVLLM_STANDALONE_CPU_MRV2
    -Isrc/csrc "-I$torch/include" "-I$torch/include/torch/csrc/api/include" "-I$headers")
  mkdir -p obj
  printf '#include <%s>\n' torch/all.h immintrin.h >obj/common.h
  g++ "${flags[@]}" -O0 -c src/csrc/cpu/torch_bindings.cpp -o obj/torch_bindings.o &
  g++ "${flags[@]}" -O2 -x c++-header obj/common.h -o obj/common.h.gch
  wait $!
  (cd src/csrc/cpu && basename -s .cpp {cpu_attn,shm,utils,cpu_isa,activation,layernorm}.cpp \
    {pos_encoding,sampling_kernels,block_table,input_batch}.cpp topk_topp_*.cpp) |
    xargs -P "$(nproc)" -I{} g++ "${flags[@]}" -O2 -include obj/common.h -c src/csrc/cpu/{}.cpp -o obj/{}.o
  local link=(g++ -shared -fopenmp obj/*.o "-L$torch/lib" "-Wl,-rpath,$torch/lib" -ltorch -ltorch_cpu -lc10)
  # A kernel that was left out traps if it is called.
  "${link[@]}" -o obj/partial.so
  ldd -r obj/partial.so | awk '/undefined symbol: _Z/ { print "void " $3 "(void) { __builtin_trap(); }" }' |
    gcc -fPIC -x c -c - -o traps.o
  "${link[@]}" traps.o -o src/vllm/_C.abi3.so
}

[ -d src ] || fetch
site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
[ -e src/vllm/_C.abi3.so ] || build
echo "$PWD/src" >"$site/vllm.pth"
mkdir -p "$site/vllm-$VLLM+cpu.dist-info"
printf 'Metadata-Version: 2.1\nName: vllm\nVersion: %s+cpu\n' "$VLLM" >"$site/vllm-$VLLM+cpu.dist-info/METADATA"
install -e "${project}[pytest]" pytest-timeout pytest-xdist httpx matplotlib
cd "$project" && "$python" -c 'from tests.examples import models; models.fetch(models.DISTILGPT2)'
