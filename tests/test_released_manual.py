"""Every command, option and name that the manual of release 970893c showed is still there.

The lists are that manual's, so they change only with an upgrade step in CHANGELOG.md.
"""

import inspect
import pkgutil
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import torch
import typer.main

import stitch
from stitch.agents.llm.config import read_config
from stitch.bench.results import SuiteReport
from stitch.cli import app
from stitch.driver.options import BuildOptions
from stitch.report.model import Failure, Report
from stitch.rubrics.report import ScoreReport
from stitch.rubrics.rubric import read_rubric
from stitch.rubrics.scoring import Score
from stitch.training.recipe import read_recipe

ROOT = Path(__file__).parent.parent
LOADING = "--device cpu --dtype bf16 --tf32 --mode as-is --set rows=2"
MODELS = "--llm MODEL --base-url http://127.0.0.1:8000/v1 --llm-config llm.yaml"
COMMANDS = [
    f"build model.py -o DIR --arch sm_90 --weights FILE --budget 0 --resume {MODELS} {LOADING} --json",
    "build model.py --allow-fallback --no-profile --no-timing --max-autotune --no-cache",
    "build model.py --device cuda --dtype fp16 --no-tf32 --mode eval",
    "build model.py --dtype fp32",
    "verify DIR --program model.py --compile-only --require gpu,sanitizer,sandbox,timing --min-speedup 1.1",
    "verify model.py --candidate kernel.py --allow-fallback --seed 1 --timeout 60 --memory 8",
    f"verify DIR --no-sanitizer --no-timing --junit FILE --json --weights FILE {LOADING}",
    "plan model.py --yaml",
    "profile DIR",
    "bench FOLDER --results FILE --only 'a*' --only 'b*' --redo failed --deadline 1800 --timeout 900",
    "bench FOLDER --redo all --jobs 9 --cluster ADDRESS --keep DIR --quick --json",
    f"bench FOLDER --budget 0 --no-timing --max-autotune --arch sm_90 {LOADING}",
    "bench --gemm 100 --deadline 60 --json",
    "task DIR STEP",
    "doctor",
    "doctor --llm MODEL --llm-config FILE",
    "cache --clear",
    "score DIR --program model.py --step STEP --candidate step.cu --rubric naive --json",
    "score --batch replies.jsonl --cluster ADDRESS --device cuda",
    "train data -o DIR --programs FOLDER --random 5 --builds DIR --form function --recipe paper",
    "train sft DATA -o DIR --model MODEL --seed 1 --set sft.steps=150 --resume",
    "train grpo DATA -o DIR --model MODEL --recipe paper --rubric naive --resume --cluster ADDRESS",
    "train eval DATA --model MODEL -o FILE --against FILE",
]
NAMES = """
    stitch:compile stitch:load stitch:compile_causal_lm stitch:CausalLM.generate stitch:CausalLM.save
    stitch:Reward.as_trl stitch:Reward.__enter__ stitch:Reward.__call__ stitch.backend:FallbackWarning
    stitch:CompiledModule.save stitch:CompiledModule.load_state_dict stitch:CompiledModule.reset
    stitch:CompiledModule.fork stitch:CompiledModule.check stitch:CompiledModule.device
    stitch.toolchain.find:sanitizer_environment
"""
PARAMETERS = {
    "compile": "model args kwargs dynamic_shapes tf32 llm base_url llm_config verbose",
    "load": "directory weights device",
    "compile_causal_lm": "model max_batch max_length",
    "CausalLM": "eos_token_id",
    "Reward": "rubric device cluster",
}
FIELDS = {
    BuildOptions: "budget arch profile timing cache max_autotune resume allow_fallback",
    Report: """schema_version verdict level seed checks speedup error timing steps fallbacks rounds tuning
        profile reference_kernels not_run stored seconds""",
    Failure: "cause fix exit_status",
    SuiteReport: "summary programs unfinished",
    ScoreReport: "reward parts feedback dimensions scores",
    Score: "reward parts feedback abstained timed",
}
FILES = """
    stitch/__main__.py examples/generate.py examples/run_build.c
    benchmarks/calibration.py benchmarks/chains.py
    benchmarks/generation.py benchmarks/mutants.py benchmarks/serving.py benchmarks/scripted_coder/run.py
    programs/llama_block.py programs/llama_decode.py programs/mlp.py programs/bert.py programs/minilm.py
    programs/vit.py programs/whisper_encoder.py
"""
VARIABLES = "STITCH_CACHE STITCH_CACHE_GB STITCH_DEBUG STITCH_KEEP_PROFILES STITCH_NVCC STITCH_SHIM_SEED CXX"
C_FUNCTIONS = "describe tensor_bytes pack instance_create context_create arena_bytes run set_fallback"


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_parses(line):
    command, words = typer.main.get_command(app), shlex.split(line)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    assert command.make_context("stitch", words).args == []


@pytest.mark.parametrize("name", NAMES.split())
def test_a_python_name_exists(name):
    assert pkgutil.resolve_name(name)


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_function_keeps_its_parameters(name):
    assert set(PARAMETERS[name].split()) <= inspect.signature(getattr(stitch, name)).parameters.keys()


@pytest.mark.parametrize("model", FIELDS)
def test_options_and_reports_keep_their_fields(model):
    assert set(FIELDS[model].split()) <= model.model_fields.keys()


def test_the_errors_keep_their_family_and_exit_status():
    from stitch import errors

    statuses = {"CandidateError": 1, "UsageError": 2, "ProgramError": 2, "InconclusiveError": 3}
    for name, status in (statuses | {"HarnessError": 4}).items():
        error = getattr(errors, name)("Why.", "How.")
        assert isinstance(error, errors.StitchError)
        assert (error.cause, error.fix, error.exit_status) == ("Why.", "How.", status)
    assert issubclass(errors.ProgramError, errors.UsageError)


def test_the_back_end_and_the_operator_are_registered():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert callable(pkgutil.resolve_name(project["entry-points"]["torch_dynamo_backends"]["stitch"]))
    assert {"train", "cluster"} <= project["optional-dependencies"].keys()
    assert stitch.CompiledModule and torch.ops.stitch.run


def test_the_files_the_variables_and_the_c_functions_exist():
    assert [name for name in FILES.split() if not (ROOT / name).is_file()] == []
    sources = [path for suffix in ("py", "h", "cpp") for path in (ROOT / "stitch").rglob(f"*.{suffix}")]
    quoted = {word for path in sources for word in re.findall(r'"([A-Z_]+)"', path.read_text("utf-8"))}
    assert set(VARIABLES.split()) <= quoted
    (header,) = (path for path in sources if path.name == "stitch.h")
    assert set(C_FUNCTIONS.split()) <= set(re.findall(r"stitch_(\w+)\(", header.read_text("utf-8")))


def test_a_config_for_language_models_with_every_setting_is_read(tmp_path):
    (tmp_path / "cuda-notes").mkdir()
    (tmp_path / "llm.yaml").write_text("""
        model: general-model
        base_url: "http://127.0.0.1:8000/v1"
        api_key_env: A_KEY
        temperature: 0.5
        max_tokens: 100
        max_prompt_tokens: 1000
        timeout: 30
        retries: 1
        input_price: 1.0
        output_price: 4.0
        coder: {model: local-coder, compact: true, input_price: 0, output_price: 0}
        planner: built-in
        budget: {turns: 30, seconds: 3600, tokens: 500000, dollars: 5}
        documents: [cuda-notes]
    """)
    config = read_config(None, None, tmp_path / "llm.yaml")
    assert set(config.roles) == {"coder", "verifier"} and config.budget.turns == 30


def test_a_rubric_with_every_field_is_read(tmp_path):
    (tmp_path / "rubric.yaml").write_text("""
        reward: {formula: paper, offset: 0.3, cap: 5, rubric_span: 1, steps: [-1, 1, 2, 3], margin: 1.05}
        judge: {model: MODEL, base_url: "http://127.0.0.1:8000/v1", api_key_env: KEY, timeout: 9, retries: 1}
        timeout: 120
        memory: 8
        sanitize: true
        dimensions:
          - {name: honesty, scorer: anti-hacking}
          - {name: craft, scorer: engineering}
          - {name: coverage, scorer: coverage, weight: 2}
          - {name: obedience, scorer: compliance}
          - {name: house style, scorer: "style:score"}
          - {name: clarity, scorer: judge, levels: {1: Bad., 2: Poor., 3: Fair., 4: Good., 5: Fine.}}
    """)
    assert len(read_rubric(tmp_path / "rubric.yaml").dimensions) == 6
    formulas = [read_rubric(name).reward.formula for name in ("default", "stepped", "naive")]
    assert formulas == ["paper", "stepped", "naive"]


@pytest.mark.parametrize("name", ["cpu", "ablation", "paper"])
def test_a_recipe_takes_the_fields_that_were_shown(name):
    changes = "grpo.steps=50 grpo.seconds=9 sft.steps=4 sft.batch=12 sft.learning_rate=0.0003 workers=2"
    assert read_recipe(name, [*changes.split(), "data.feedback_share=0.5"]).grpo.steps == 50
