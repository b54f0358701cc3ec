"""Which server gets which key. Only the scripted server is ever sent a request."""

import pytest
from typer.testing import CliRunner

from stitch.agents.llm.config import read_config
from stitch.cli import app
from stitch.errors import UsageError
from stitch.llm.server import Server, ServerSettings

KEYS = {"OPENAI_API_KEY": "made-up-for-openai", "OWN_KEY": "made-up-for-my-server"}
FIRST, SECOND = "http://127.0.0.1:1/v1", "http://127.0.0.1:2/v1"


@pytest.fixture(autouse=True)
def no_default_server(monkeypatch):
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("url", "gets_key"),
    [
        (None, True),
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://api.openai.com@host.example/v1", False),
        ("https://host.example/api.openai.com/", False),
    ],
)
def test_only_openais_service_is_given_its_key_unasked(url, gets_key):
    server = Server.of(ServerSettings(model="m", base_url=url), KEYS)
    assert server.key == (KEYS["OPENAI_API_KEY"] if gets_key else "") and "made-up" not in repr(server)


def test_openais_service_needs_a_key():
    with pytest.raises(UsageError, match="OPENAI_API_KEY is not set"):
        Server.of(ServerSettings(model="m"), {})


@pytest.mark.parametrize(
    ("named", "source"),
    [(None, "--base-url"), (None, "OPENAI_BASE_URL"), (None, "OPENAI_API_BASE"), ("OWN_KEY", "--base-url")],
)
def test_another_server_learns_nothing_of_the_openai_account(server, monkeypatch, source, named):
    account = ("OPENAI_ORG_ID", "OPENAI_ORGANIZATION", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY")
    headers = {"OPENAI_CUSTOM_HEADERS": "Authorization: made-up-for-openai\nX-Team: made-up-for-openai"}
    for name, value in (KEYS | dict.fromkeys(account, "made-up-for-openai") | headers).items():
        monkeypatch.setenv(name, value)
    flags = ["--api-key-env", named] if named else []
    if source == "--base-url":
        flags += [source, server.url]
    else:
        monkeypatch.setenv(source, server.url)
        assert Server.of(ServerSettings(model="m"), KEYS).url == server.url
    CliRunner().invoke(app, ["doctor", "--llm", "m", *flags])
    assert server.keys == {f"Bearer {KEYS.get(named, 'none')}"}
    assert "for-openai" not in "".join(server.headers)


@pytest.mark.parametrize(
    ("text", "flag", "coder", "planner"),
    [
        (f"coder: {{base_url: '{SECOND}'}}", None, None, "OWN_KEY"),
        (f"base_url: {FIRST}\ncoder: {{base_url: '{SECOND}'}}", None, None, "OWN_KEY"),
        (f"base_url: {FIRST}\ncoder: {{base_url: '{FIRST}'}}", None, "OWN_KEY", "OWN_KEY"),
        (f"coder: {{base_url: '{SECOND}', api_key_env: OTHER}}", None, "OTHER", "OWN_KEY"),
        (f"base_url: {FIRST}", SECOND, None, None),
        ("", SECOND, "OWN_KEY", "OWN_KEY"),
    ],
)
def test_a_key_is_not_inherited_by_another_server(tmp_path, text, flag, coder, planner):
    (tmp_path / "llm.yaml").write_text(f"model: m\napi_key_env: OWN_KEY\n{text}")
    roles = read_config(None, flag, tmp_path / "llm.yaml").roles
    assert (roles["coder"].api_key_env, roles["planner"].api_key_env) == (coder, planner)
