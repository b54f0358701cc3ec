import pytest
import torch
from safetensors.torch import save_file

from stitch.errors import HarnessError, ProgramError, UsageError
from stitch.frontend.blame import blaming
from stitch.frontend.capture import capture
from stitch.frontend.program.load import Program, ProgramOptions, load_program
from stitch.ir.graph import Precision
from stitch.ir.precision import current_precision

SOURCE = """\
import torch
from torch import nn

rows, width = 2, 4
hidden = 2 * width

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, hidden)
        self.norm = nn.BatchNorm1d(hidden)
        self.register_buffer("table", torch.rand(3))

    def forward(self, x):
        return self.norm(self.linear(x))

def get_init_inputs():
    return [width]

def get_inputs():
    return [torch.randn(rows, width)]
"""


@pytest.fixture
def load(tmp_path):
    def load(source=SOURCE, folder=tmp_path, **options):
        path = folder / "net.py"
        path.write_bytes(source if isinstance(source, bytes) else source.encode())
        return load_program(path, ProgramOptions(**{"device": "cpu"} | options))

    return load


def test_loading_is_repeatable_and_leaves_the_generator_alone(load):
    state = torch.get_rng_state()
    first, second = load(), load()
    assert torch.get_rng_state().equal(state)
    assert first.args[0].equal(second.args[0]) and first.model.linear.weight.equal(second.model.linear.weight)
    assert not first.model.training and load(mode="as-is").model.training


def test_a_bom_crlf_and_a_main_guard_do_no_harm(load):
    source = SOURCE + "if __name__ == '__main__':\n    raise SystemExit('é')\n"
    assert load(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode()).args[0].shape == (2, 4)


def test_each_program_imports_its_own_siblings(load, tmp_path):
    for rows in (3, 5):
        folder = tmp_path / f"rows {rows}"
        folder.mkdir()
        (folder / "sizes_of_net.py").write_text(f"rows = {rows}")
        assert load(SOURCE + "from sizes_of_net import rows\n", folder).args[0].shape == (rows, 4)


def test_an_override_reaches_the_constants_derived_from_it(load):
    program = load(overrides={"width": "5"})
    assert program.args[0].shape == (2, 5) and program.model.linear.weight.shape == (10, 5)
    with pytest.raises(UsageError, match=r"no module-level constant named widht.*\n.*rows, width, hidden"):
        load(overrides={"widht": "5"})


def test_dtype_leaves_float32_buffers_and_their_batch_norm_alone(load):
    program = load(dtype="bf16")
    model = program.model
    assert model.linear.weight.dtype == model(*program.args).dtype == torch.bfloat16
    assert model.table.dtype == model.norm.running_var.dtype == model.norm.weight.dtype == torch.float32


def test_tf32_follows_the_program_unless_a_flag_says_otherwise(load):
    before, source = current_precision(), SOURCE + "torch.backends.cuda.matmul.allow_tf32 = True\n"
    assert load(source).precision.tf32_matmul
    assert load(source, tf32=False).precision == Precision(False, False)
    assert current_precision() == before


def test_weights_load_from_shards_and_must_fit(load, tmp_path):
    state = {key: value + 1 for key, value in load().model.state_dict().items()}
    save_file({"table": state.pop("table")}, tmp_path / "a.safetensors")
    save_file(state, tmp_path / "b.safetensors")
    assert load(weights=tmp_path).model.linear.bias.equal(state["linear.bias"])
    with pytest.raises(UsageError, match="Missing weights: table"):
        load(weights=tmp_path / "b.safetensors")
    with pytest.raises(UsageError, match=r"linear\.weight must be"):
        load(weights=tmp_path, overrides={"width": 5})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hidden = 2 * width", "hidden = (2 *", r"syntax error.*\n  net.py:5"),
        ("class Model", "class Net", "does not define Model"),
        ("def get_inputs", "def inputs", "does not define get_inputs"),
        ("import torch\n", "import absent_package\n", "Install the package that provides absent_package"),
        ("hidden = 2 * width", "raise SystemExit(0)", "SystemExit"),
        (
            "Linear(width, hidden)",
            "Linear(width, hiden)",
            r"constructing Model: NameError.*\n  net.py:10: self.linear",
        ),
        ("return [torch.randn(rows, width)]", "return torch.randn(2)", r"get_inputs\(\) gave a Tensor"),
        ("randn(rows, width)", "randn(rows, 9)", r"running forward\(\).*cannot be multiplied.*\n  net.py:15"),
        (
            "return self.norm(",
            "return x if x.sum() > 0 else (",
            r"depends on the values.*\n  net.py:15: .*\n.*torch.where",
        ),
        (
            "def get_inputs",
            "def get_test_inputs():\n    yield [torch.ones(7)]\ndef get_inputs",
            "Case 1 of get_test_inputs",
        ),
    ],
)
def test_a_broken_program_gets_its_cause_and_a_fix(load, old, new, message, capfd):
    with pytest.raises(ProgramError, match=message) as caught:
        capture(load(SOURCE.replace(old, new)))
    assert caught.value.fix and len(str(caught.value)) < 500
    assert capfd.readouterr() == ("", "")


def test_a_missing_file_or_a_folder_is_bad_usage(tmp_path):
    for path in (tmp_path / "absent.py", tmp_path):
        with pytest.raises(UsageError, match="Cannot read the program"):
            load_program(path, ProgramOptions(device="cpu"))


def test_a_full_gpu_names_what_was_asked_for_and_leaves_out_the_allocators_statistics():
    facts = (
        "CUDA out of memory. Tried to allocate 149.01 GiB. GPU 0 has 79.18 GiB of which 76.10 GiB is free."
    )
    with pytest.raises(HarnessError) as caught, blaming("running forward()"):
        raise torch.OutOfMemoryError(facts + " Process 7 has 1.16 GiB memory in use." * 20)
    assert caught.value.cause == f"Ran out of memory while running forward(): OutOfMemoryError: {facts}"


def test_no_memory_and_no_gpu_are_faults_of_the_environment(load, monkeypatch):
    with pytest.raises(HarnessError, match=r"out of memory while running get_inputs.*\n.*--set"):
        load(overrides={"rows": 2**55})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(HarnessError, match="--device cpu"):
        load(device="cuda")


def test_options_change_a_copy_of_a_module_from_python():
    model = torch.nn.Linear(2, 2)
    program = Program.from_module(model, torch.ones(2), options=ProgramOptions(dtype="fp16"))
    assert program.model.training and program.model.weight.dtype == program.args[0].dtype == torch.float16
    assert model.weight.dtype == torch.float32


def overridden(load, constant, text):
    source = SOURCE + f"if rows:\n    setting = {constant}\n    Model.derived = [setting]\n"
    return load(source, overrides={"setting": text}).model.derived[0]


@pytest.mark.parametrize(
    ("constant", "text", "value"),
    [
        ("True", "false", False),
        ("True", "No", False),
        ("False", "1", True),
        ("None", "false", False),
        ("None", "'gelu'", "gelu"),
        ("8", "1e3", 1000),
        ("8", "0.5", 0.5),
        ("8", "None", None),
        ("0.1", "1", 1.0),
        ("0.1", "-inf", -torch.inf),
        ("'relu'", "123", "123"),
        ("'relu'", "'gelu'", "gelu"),
        ("(1, 2)", "[3, 4]", (3, 4)),
        ("[1]", "3,4", [3, 4]),
        ("torch.float32", "bfloat16", torch.bfloat16),
        ("torch.float32", "torch.float16", torch.float16),
    ],
)
def test_an_override_is_read_by_the_type_of_its_constant(load, constant, text, value):
    assert repr(overridden(load, constant, text)) == repr(value)


@pytest.mark.parametrize(
    ("constant", "text"),
    [
        ("True", "flase"),
        ("True", ""),
        ("0", "false"),
        ("8", "2*4"),
        ("None", "off"),
        ("(True,)", "(false,)"),
        ("(1, 2)", "3"),
        ("torch.float32", "torch.nn"),
    ],
)
def test_an_override_that_cannot_be_read_is_an_error(load, constant, text):
    with pytest.raises(UsageError, match=r"--set setting=.* cannot be read.*\nGive "):
        overridden(load, constant, text)
