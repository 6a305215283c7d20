import os
import subprocess
import sys
from pathlib import Path

import sim2real_calib

LOOP = """
from sim2real_calib.compiling import compiled, is_cached
from toy.constants import GAIN
from toy.law import law

@compiled()
def loop(x):
    return GAIN * law(x)
"""
LAW = "from numba import njit\n\n@njit\ndef law(x):\n    return x + {}\n"


def run_python(code, folder, **environment):
    done = subprocess.run(
        [sys.executable, "-B", "-c", code],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_an_edit_to_another_file_is_compiled_and_an_unchanged_function_is_not(tmp_path):
    (toy := tmp_path / "toy").mkdir()
    (toy / "loop.py").write_text(LOOP)

    def run(gain, term):
        (toy / "constants.py").write_text(f"GAIN = {gain}")
        (toy / "law.py").write_text(LAW.format(term))
        return run_python("from toy.loop import *; print(is_cached(loop), loop(1))", tmp_path)

    assert run(gain=1, term=1) == ["False", "2"]
    assert run(gain=1, term=1) == ["True", "2"]
    assert run(gain=1, term=2) == ["False", "3"]
    assert run(gain=5, term=2) == ["False", "15"]


def test_nothing_else_uses_numbas_own_cache():
    sources = Path(sim2real_calib.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if b"cache=True" in path.read_bytes()] == []


def test_it_compiles_where_no_folder_can_be_written(tmp_path):
    # numba tries each folder with a temporary file. Permissions would not stop root.
    code = """
import tempfile
def refuse(*args, **kwargs):
    raise PermissionError
tempfile.TemporaryFile = refuse
import numpy as np
from sim2real_calib.arm.virtual import firmware, mechanics
from sim2real_calib.model.surrogate import needs_compiling
state = np.zeros(1, firmware.STATE)[0]
state["position"] = 7
firmware.hold_here(state)
print(needs_compiling(), state["goal"])
"""
    assert run_python(code, tmp_path) == ["True", "7"]
