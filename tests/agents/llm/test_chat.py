"""The client, against a scripted server."""

import asyncio
import os
import socket
import threading
import time

import pytest

from stitch.agents.llm.chat import ROOMY_TOKENS, Chat, taking_keys
from stitch.agents.llm.config import LlmConfig, read_config
from stitch.agents.llm.prompting import Prompt
from stitch.agents.llm.retrieval import RetrievalIndex, remember_winner
from stitch.agents.llm.verifier import Advice
from stitch.agents.state import BuildState
from stitch.errors import HarnessError, UsageError
from stitch.llm.replies import BadReply, code_in, json_in
from stitch.progress import Progress

KEY = "sk-made-up-for-this-test"
PROMPTS = [Prompt("task", "step", "You write", text) for text in ("long " * 300, "short")]


@pytest.fixture
def chat(server, tmp_path):
    def make(*replies, budget=None, keys=None, **settings):
        server.script["coder"] = list(replies)
        endpoint = {
            "model": "scripted",
            "base_url": server.url,
            "api_key_env": "OPENAI_API_KEY",
            "input_price": 2,
            "output_price": 10,
        } | settings
        config = LlmConfig.model_validate({"roles": {"coder": endpoint}, "budget": budget or {}})
        keys = {"OPENAI_API_KEY": KEY} if keys is None else keys
        return Chat(config, keys, tmp_path / "exchanges.jsonl", Progress())

    return make


def ask(chat, state=None):
    return chat.ask("coder", PROMPTS, state or BuildState())


def test_a_429_and_a_5xx_are_tried_again(chat, server):
    assert ask(chat((429, "slow down"), (503, "busy"), "fine")) == "fine"
    assert server.keys == {f"Bearer {KEY}"}


@pytest.mark.parametrize(
    "reply", ["<think>a\nb</think>\nfine", "a thought</think>fine", "fine<think>unclosed"]
)
def test_reasoning_is_dropped(chat, reply):
    assert ask(chat(reply)) == "fine"


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ("", "empty"),
        ({"content": None, "finish_reason": "stop"}, "empty"),
        ("<think>only this</think>", "empty"),
        ({"content": "```cuda\nint", "finish_reason": "length"}, "cut off"),
        ((500, "broken"), "broken"),
        ((200, "no choices"), "no answer"),
    ],
)
def test_a_useless_reply_says_why(chat, reply, words):
    with pytest.raises(BadReply, match=words):
        ask(chat(reply, retries=0))


def test_a_time_out_is_a_lost_turn_and_two_end_the_asking(chat):
    released, state = threading.Event(), BuildState()
    client = chat(*[lambda prompt: str(released.wait(60))] * 2, timeout=0.05, retries=0)
    for _ in range(2):
        assert not client.why_not("coder", state)
        with pytest.raises(BadReply, match="timed out"):
            ask(client, state)
    released.set()
    assert "did not answer" in client.why_not("coder", state)


@pytest.mark.parametrize("is_silent", [False, True], ids=["asks to wait", "never answers"])
def test_retries_end_with_the_budget(chat, server, is_silent):
    ask(chat("imports the client"), state := BuildState())
    released, server.retry_after_ms = threading.Event(), 30_000
    reply = (lambda prompt: str(released.wait(60))) if is_silent else (429, "slow down")
    client, began = (
        chat(*[reply] * 9, retries=8, budget={"seconds": state.model_seconds + 1}),
        time.monotonic(),
    )
    with pytest.raises(BadReply, match="seconds ran out"):
        ask(client, state)
    released.set()
    assert time.monotonic() - began < 10 and len(server.requests) <= 2
    assert "seconds is spent" in client.why_not("coder", state)


def test_a_reply_has_no_limit_of_ours_until_the_servers_own_cuts_one_off(chat, server):
    cut = {"content": "<think>", "finish_reason": "length"}
    client, state = chat(cut, "roomy", (400, "out of range"), "fits"), BuildState()
    with pytest.raises(BadReply, match="cut off"):
        ask(client, state)
    assert [ask(client, state), ask(client, state), ask(chat("set", max_tokens=7), state)] == [
        "roomy",
        "fits",
        "set",
    ]
    assert server.limits == [None, ROOMY_TOKENS, ROOMY_TOKENS, None, 7] and "short" not in server.prompts(
        "coder"
    )


def test_a_streamed_reply_may_take_longer_than_the_server_may_be_silent(chat, server):
    server.streams, server.pause = True, 0.05
    client = chat("word " * 30, timeout=1, retries=0)
    assert ask(client) == ("word " * 30).strip()
    assert client.exchanges[0].seconds > 1 and client.exchanges[0].output_tokens == 100


def test_a_stream_that_breaks_off_is_asked_for_again_and_never_taken_as_whole(chat, server):
    server.streams, server.drops = True, 3
    client = chat(*["one two three four five six"] * 4, retries=1)
    with pytest.raises(BadReply, match="no answer"):
        ask(client)
    assert ask(client, BuildState()) == "one two three four five six" and len(server.requests) == 4


def test_a_server_that_refuses_to_stream_is_asked_for_the_whole_reply(chat, server):
    server.streams = True
    assert ask(chat((400, "Unknown parameter: stream_options"), "fine")) == "fine"


def test_several_requests_are_under_way_at_once(chat):
    together, state = threading.Barrier(3), BuildState()
    client = chat(*[lambda prompt: str(together.wait(30))] * 3, retries=0)
    assert sorted(client.ask_together("coder", [PROMPTS] * 3, state)) == ["0", "1", "2"]
    assert sorted(state.exchanges) == [1, 2, 3]
    assert state.model_seconds == max(exchange.seconds for exchange in client.exchanges)


def test_a_model_can_be_asked_from_a_notebooks_event_loop(chat):
    async def cell():
        return ask(chat("fine"))

    assert asyncio.run(cell()) == "fine"


def test_a_context_overflow_brings_the_short_prompt(chat, server):
    assert ask(chat((400, "This model's maximum context length is 100 tokens"), "fine")) == "fine"
    assert server.prompts("coder")[-1] == "short"


def test_a_prompt_over_the_stated_limit_is_not_sent(chat, server):
    ask(chat("fine", max_prompt_tokens=100))
    assert server.prompts("coder") == ["short"]


@pytest.mark.parametrize(
    ("status", "words"), [(401, "OPENAI_API_KEY"), (404, "model's name"), (400, "model's name")]
)
def test_a_wrong_key_or_name_fails_at_once_and_shows_no_key(chat, server, status, words):
    with pytest.raises(UsageError, match=words) as caught:
        ask(chat((status, f"bad: {KEY}")))
    assert len(server.requests) == 1 and KEY not in str(caught.value)


def test_a_server_that_is_not_there_fails_at_once(chat):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(HarnessError, match="Cannot reach"):
            ask(chat(base_url=f"http://127.0.0.1:{unheard.getsockname()[1]}/v1", retries=0))


@pytest.mark.parametrize(
    ("budget", "unit"),
    [({"turns": 2}, "turns"), ({"tokens": 2000}, "tokens"), ({"dollars": 0.005}, "dollars")],
)
def test_each_budget_ends_the_asking(chat, budget, unit):
    client, state = chat("one", "two", budget=budget), BuildState()
    for _ in range(2):
        assert not client.why_not("coder", state)
        ask(client, state)
    assert unit in client.why_not("coder", state)
    assert "seconds" in client.why_not("coder", BuildState(model_seconds=1800))


def test_a_saved_reply_is_used_once_even_after_a_torn_write(chat, server, tmp_path):
    ask(chat(f"paid for, {KEY}"))
    with (tmp_path / "exchanges.jsonl").open("a") as file:
        file.write('{"number": 2, "ro')
    resumed, state = chat("new"), BuildState()
    assert [ask(resumed, state), ask(resumed, state)] == ["paid for, [key]", "new"]
    assert len(server.requests) == len(chat().exchanges) == 2
    assert KEY not in (tmp_path / "exchanges.jsonl").read_text()


def test_no_child_can_inherit_the_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with taking_keys(read_config("scripted", server.url, None)) as keys:
        assert keys == {"OPENAI_API_KEY": KEY} and KEY not in os.environ.values()
    assert os.environ["OPENAI_API_KEY"] == KEY


def test_json_and_code_are_found_among_prose():
    answer = 'Sure {x}! ```json\n{"cause": "a {b}", "fix": "c"}\n``` Hope that helps {"not": 1}'
    assert json_in(answer, Advice).cause == "a {b}"
    with pytest.raises(BadReply, match="wrong at fix"):
        json_in('{"cause": "a"}', Advice)
    text = "// Strategy: wide loads.\nSTITCH_STEP(a, B)\n"
    assert code_in(f"First:\n```cpp\n{text}```\nThen:\n```sh\nmake\n```") == (text, "wide loads")


def test_each_role_inherits_the_top_of_the_config(tmp_path):
    (tmp_path / "notes").mkdir()
    path = tmp_path / "llm.yaml"
    path.write_text(
        "model: small\nmax_tokens: 5\nplanner: built-in\ncoder: {model: large}\ndocuments: [notes]\n"
    )
    config = read_config(None, None, path)
    assert {role: (e.model, e.max_tokens) for role, e in config.roles.items()} == {
        "coder": ("large", 5),
        "verifier": ("small", 5),
    }
    assert config.documents == (tmp_path / "notes",)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"model: m\napi_key: {KEY}", "api_key"),
        (f"model: m\napi_key_env: {KEY}", "api_key_env"),
        (f"model: [{KEY}", "not valid YAML"),
        ("model: m\nbudget: {turns: 1}\nbudget: {}", "not valid YAML at line 3"),
        ("model: m\nbudget: {dollars: 1}", "no prices"),
        ("model: m\ndocuments: [missing]", "does not exist"),
        ("model: m\nbudget:\n  dollars:", "dollars has no value, at line 3"),
        ("model: m\nbase_url:", "base_url has no value"),
        ("budget: {turns: 1}", "No role has a model"),
    ],
)
def test_a_bad_config_is_explained_without_its_values(tmp_path, text, words):
    (tmp_path / "llm.yaml").write_text(text)
    with pytest.raises(UsageError, match=words) as caught:
        read_config(None, None, tmp_path / "llm.yaml")
    assert KEY not in str(caught.value)


def test_retrieval_finds_a_note_a_winner_and_a_document(tmp_path, monkeypatch):
    monkeypatch.setenv("STITCH_CACHE", str(tmp_path / "cache"))
    (tmp_path / "guide").mkdir()
    (tmp_path / "guide/a.md").write_text(
        "About gardens.\n\n" * 200 + "Our attention kernels use tiles of 96."
    )
    (tmp_path / "guide/.private.md").write_text("attention secret")
    remember_winner("attention in one kernel", "// the winner")
    assert not any(
        "the winner" in passage.text for passage in RetrievalIndex().search("attention in one kernel")
    )
    assert not read_config("m", None, None).earlier_winners
    passages = RetrievalIndex([tmp_path / "guide"], winners=True).search('causal attention "keys" AND (')
    assert passages[0].title == "attention.txt"
    text = " ".join(passage.text for passage in passages)
    assert "// the winner" in text and "tiles of 96" in text and "secret" not in text
