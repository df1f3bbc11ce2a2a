import os
import subprocess
import sys

import pytest

from hipfire_cli.kernel_files import FOLDER


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loader")
def test_an_nvidia_library_without_its_entry_points_is_no_device(tmp_path):
    pytest.importorskip("cuda.bindings")
    (tmp_path / "libcuda.so.1").symlink_to(FOLDER / "cpu" / "host.so")

    def run(device):
        command = [sys.executable, "-m", "hipfire_cli", "run", "-m", "flash-next:tiny", "-n", "2"]
        env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "HIPFIRE_HOME": str(tmp_path)}
        return subprocess.run(
            [*command, "--no-stdin", "--device", device, "Hi"], env=env, capture_output=True, text=True
        )

    assert run("auto").returncode == 0
    named = run("cuda")
    assert named.returncode and "the NVIDIA driver is too old or incomplete" in named.stderr
