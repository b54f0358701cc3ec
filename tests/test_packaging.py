import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def build(kind, project, output):
    code = f"from setuptools import build_meta; build_meta.build_{kind}({str(output)!r})"
    subprocess.run([sys.executable, "-c", code], cwd=project, check=True, capture_output=True)
    (archive,) = output.iterdir()
    return archive


@pytest.mark.parametrize("from_sdist", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_wheel_has_every_file_of_the_package(tmp_path, from_sdist):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "stitch", project / "stitch", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    files = {
        path.relative_to(project).as_posix() for path in (project / "stitch").rglob("*") if path.is_file()
    }

    if from_sdist:
        with tarfile.open(build("sdist", project, tmp_path / "sdist")) as sdist:
            sdist.extractall(tmp_path / "unpacked", filter="data")
        (project,) = (tmp_path / "unpacked").iterdir()
    with zipfile.ZipFile(build("wheel", project, tmp_path / "wheel")) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("stitch/")} == files
    assert {"stitch/cuda/runtime/stitch.h", "stitch/artifact/shipped/format_1_headers.tar.gz"} <= files
