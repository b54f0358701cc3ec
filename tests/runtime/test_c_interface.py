import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from stitch.artifact import folder
from stitch.errors import UsageError
from stitch.runtime import devices, native
from stitch.toolchain.find import find_cuda_libraries, find_nvcc
from stitch.toolchain.library import compile_library
from tests.runtime.handmade import Tally, example

EXAMPLE = Path(__file__).parents[2] / "examples/run_build.c"


def test_the_c_example_agrees_with_pytorch(tally_for, device, tmp_path):
    build = tally_for(device)
    if device == "cpu":
        compile_library(build / "src", tmp_path / folder.LIBRARY, "sm_90", "host")
        flags = ["-DON_HOST"]
    else:
        shutil.copy(build / folder.LIBRARY, tmp_path)
        cuda = find_cuda_libraries()
        flags = [f"-isystem{headers}" for headers in (*cuda.include_dirs, *find_nvcc().include_dirs)]
        flags += [cuda.cudart, f"-Wl,-rpath,{cuda.cudart.parent}"]
    strict = ["-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    command = [
        "gcc",
        *strict,
        EXAMPLE,
        f"-I{build}",
        *flags,
        "-L.",
        "-lmodel",
        "-Wl,-rpath,$ORIGIN",
        "-o",
        "run",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)

    model, inputs = Tally(seed=2), example(11)
    tensors = (
        dict(zip(("x", "index", "total"), inputs, strict=True)) | model.state_dict() | {"draw": torch.rand(4)}
    )
    for name, tensor in tensors.items():
        tensor.numpy().tofile(tmp_path / f"{name}.bin")
    done = subprocess.run([tmp_path / "run", tmp_path, "11"], capture_output=True, text=True)
    assert done.stdout == "output0 float32 11 8\noutput1 float32 1\noutput2 float32 4\n", done.stderr
    y = torch.from_file(str(tmp_path / "output0.bin"), size=88)
    torch.testing.assert_close(y.view(11, 8), model(*inputs)["y"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sizes": native.pack_integers([5001])}, "outside its range of 0 to 5000"),
        ({"sizes": None}, "No size was given for rows"),
        ({"arguments": None}, "No arguments"),
        ({"arguments": native.pack_integers([0] * 7)}, "No memory was given for x"),
        ({"arguments": native.pack_integers([8] * 7)}, "16-byte boundary"),
        ({"arena": 16}, "256-byte boundary"),
        ({"arena_bytes": 527}, "has 527 bytes, and needs 528"),
        ({"context": None}, "No context"),
    ],
)
def test_the_library_checks_a_call_itself(fast, device, change, message):
    inputs = example(3, device)
    tensors = [*inputs, torch.rand(4, device=device), *fast.extension.run(inputs)]
    (context,) = fast.extension._contexts.values()
    call = {
        "context": context.handle,
        "sizes": native.pack_integers([3]),
        "arguments": native.pack_integers([tensor.data_ptr() for tensor in tensors]),
        "arena": context.arena.data_ptr(),
        "arena_bytes": 528,
        "stream": None,
    }
    fast.extension.library.call("run", *call.values())
    with pytest.raises(UsageError, match=message):
        fast.extension.library.call("run", *(call | change).values())
    assert fast.state_dict()["calls"] == 2


def test_an_instance_names_the_weight_that_it_lacks(fast):
    with pytest.raises(UsageError, match="No memory was given for calls"):
        fast.extension.library.create("instance", *devices.table_of(fast.extension.store.resident))


def test_a_rebuilt_library_is_loaded_afresh_from_the_same_path(tally_for, tmp_path):
    src = Path(shutil.copytree(tally_for("cpu") / "src", tmp_path / "src"))
    names = []
    for name in ("pack", "repack"):
        (src / "model.cpp").write_text((src / "model.cpp").read_text().replace('"pack"', f'"{name}"'))
        library = native.NativeLibrary(compile_library(src, tmp_path / "lib.so", "sm_90", "host").path)
        names.append(library.step_names[0])
    assert names == ["pack", "repack"]
