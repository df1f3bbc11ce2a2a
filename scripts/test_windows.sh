#!/usr/bin/env bash
# Runs the tests under wine, against the Windows wheel in FOLDER: test_windows.sh FOLDER [PYTEST_FLAGS...]
# Needs Debian or an installed wine, and micromamba.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
folder=$(cd "$1" && pwd)
shift

if ! command -v wine >/dev/null; then
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update --quiet
  $as_root apt-get install --yes --quiet --no-install-recommends wine wine64
fi
# NumPy needs functions that only Microsoft's own C runtime has.
export WINEPREFIX=$folder/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,winedbg.exe=" LC_ALL=C.UTF-8
unset PYTHONDONTWRITEBYTECODE PYTHONPATH CI
unset HF_HUB_ETAG_TIMEOUT  # Linux takes longer timeouts than Windows does.
python=$folder/python
export WINEPATH="Z:$python;Z:$python/Library/bin;Z:$python/Scripts"
trap 'wineserver --kill || true' EXIT  # It fails if the server has already gone.

# Python under wine needs standard streams that are pipes.
windows() { true | wine "$@" 2>&1 | cat; }

if [ ! -e "$folder/ready" ]; then
  micromamba create --yes --quiet --platform win-64 --prefix "$python" --channel conda-forge python=3.11
  windows winecfg /v win10
  # Packages that are written in Rust take their random numbers from a library that wine 8 lacks.
  if [ ! -e "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll" ]; then
    echo 'char SystemFunction036(void*, unsigned);
      __declspec(dllexport) int ProcessPrng(void* to, unsigned long long n) { return SystemFunction036(to, n); }' >"$folder/random.c"
    "$root/.venv/bin/python" -m ziglang cc -target x86_64-windows-gnu -shared -s "$folder/random.c" -ladvapi32 \
      -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll"
  fi
  # Wine 8 claims to make links, and makes none. Windows refuses, unless it is in Developer Mode.
  echo 'import os
def refuse(*_, **__): raise OSError(0, "A required privilege is not held by the client", None, 1314)
os.symlink = refuse' >"$python/Lib/sitecustomize.py"
  windows "$python/python.exe" -m ensurepip
fi
wheel=$(echo "$folder"/*win_amd64.whl)
[ -e "$folder/ready" ] || windows "$python/python.exe" -m pip install --quiet --no-compile "Z:$wheel[test]"
windows "$python/python.exe" -m pip install --quiet --force-reinstall --no-deps "Z:$wheel"
touch "$folder/ready"

# Without the package's source, so that the wheel is what runs, and at a path that is hard to get right.
copy="$WINEPREFIX/drive_c/my tésts 测试"
rm -rf "$copy"
mkdir "$copy"
cp -r "$root"/{tests,scripts,docs,kernels,models,pyproject.toml,README.md,LICENSE} "$copy"
cd "$copy"
greedy_ids() {
  HIPFIRE_HOME=$1 "${@:2}" -t 0 -n 64 --ignore-eos --device cpu --no-stdin -q --json "Write close: Close the file." |
    grep -o '"token_ids": [^]]*\|^error.*'
}
for model in flash-next:tiny smollm2:135m; do
  linux=$(greedy_ids "$folder/home" "$root/.venv/bin/hipfire" run -m "$model")
  diff <(echo "$linux") <(greedy_ids "C:/my höme" windows hipfire.exe run -m "$model")
  echo "$model gives Linux's greedy ids."
done
windows "$python/python.exe" -m pytest --basetemp "témp" --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
