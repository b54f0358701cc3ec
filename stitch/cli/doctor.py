"""`stitch doctor`."""

from functools import partial

import typer

from stitch.cli import options as shared
from stitch.cli.output import console, finish, working


def doctor(
    llm: shared.Llm = None,
    base_url: shared.BaseUrl = None,
    api_key_env: shared.ApiKeyEnv = None,
    llm_config: shared.LlmConfig = None,
    as_json: shared.Json = False,
) -> None:
    """Check the compilers, the driver, the GPU, the profilers, the cache and any language model."""
    with working(as_json):
        from stitch.agents.llm.config import read_config
        from stitch.report.doctor import Look, examine
        from stitch.report.terminal import show_checks

        models: dict[str, Look] = {}
        if config := read_config(llm, base_url, llm_config, api_key_env):
            from stitch.agents.llm.health_check import try_model

            models = {role: partial(try_model, config, role) for role in config.roles}
        report = examine(models)
    if as_json:
        finish(report, as_json)
    show_checks(report, console())
    raise typer.Exit(report.exit_status)
