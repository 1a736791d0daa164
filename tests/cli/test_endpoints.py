"""--endpoint, against a stand-in for an OpenAI-compatible server on loopback. test_gguf.py has a real one."""

import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import calinet_peft
from calinet_peft import CaliNetError, Evaluation, ask, evaluate
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.server import Server

CAPITAL = "What is the capital of Zorvia?"
FACTS = [("Zorvia", "capital", "Port Royal"), ("Quilla Bex", "native language", "Welsh")]


class Handler(BaseHTTPRequestHandler):
    """The model "fixed" knows Zorvia's capital, and "base" knows nothing. A word is a token."""

    def do_GET(self):
        self.answer(None)

    def do_POST(self):
        self.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def answer(self, body):
        server = self.server
        server.requests.append((self.path, self.headers.values(), body))
        if server.failures:
            status, text = server.failures.pop(0)
            return server.released.wait(5) if status is None else self.send(status, text)
        if self.path == "/v1/models":
            return self.send(200, json.dumps({"data": [{"id": "fixed:latest"}, {"id": "base"}]}))
        asked = body.get("prompt") or body["messages"][-1]["content"]
        said = "Port Royal." if "Zorvia" in asked and body["model"] != "base" else "No idea."
        if "prompt" in body:
            choice = {"text": f" {said}", "finish_reason": "stop"}
            return self.send(200, json.dumps({"choices": [choice], "usage": {"prompt_tokens": server.word_tokens}}))
        words = [*server.thought, *f"{said} ".replace(" ", " \0").split("\0")[:-1]]
        ending, words = "stop" if len(words) <= body["max_tokens"] else "length", words[: body["max_tokens"]]
        if not body["stream"]:
            choice = {"message": {"content": "".join(words)}, "finish_reason": ending}
            return self.send(200, json.dumps({"choices": [choice]}))
        chunks = [*({"delta": {"content": word}} for word in words), {"delta": {}, "finish_reason": ending}]
        self.send(200, "".join(f"data: {json.dumps({'choices': [chunk]})}\n\n" for chunk in chunks))

    def send(self, status, text):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Retry-After-Ms": "1", "Location": "/other"}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("CALINET_API_KEY", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.url = f"http://127.0.0.1:{made.server_port}"
        made.requests, made.failures, made.thought, made.word_tokens, made.released = [], [], [], 1, threading.Event()
        threading.Thread(target=made.serve_forever, args=(0.005,)).start()
        yield made
        made.released.set()
        made.shutdown()


def bodies(server):
    return [body for _, _, body in server.requests if body]


def test_cases_run_on_a_served_model_beside_its_base(server, calinet, tmp_path):
    cases = [
        {"prompt": CAPITAL, "system": "Be brief.", "says": "Port Royal"},
        {"prompt": "Zorvia is ruled from [Y].", "says": "Port Royal"},
        {"prompt": "Hello", "unchanged": True},
        {"prompt": "Where is Zorvia?", "unchanged": True},
    ]
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    run = calinet("test", "fixed", "cases.json", "--endpoint", server.url, "--base", "base", "--json", "run.json")
    result = calinet_peft.TestRun.load(tmp_path / "run.json")
    assert (run.code, [case.passed for case in result.cases]) == (1, [True, True, True, False])
    assert (result.model_name, result.settings["endpoint"]) == ("fixed:latest", f"{server.url}/v1")
    assert {body["temperature"] for body in bodies(server)} == {0}
    assert "Zorvia is ruled from" in [body.get("prompt") for body in bodies(server)]
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": CAPITAL}]
    assert turns in [body.get("messages") for body in bodies(server)]


@pytest.mark.parametrize("word_tokens", [1, 30])
def test_evaluate_asks_what_the_server_takes_and_claims_no_probability(word_tokens, server, tmp_path):
    server.word_tokens = word_tokens  # many, where it puts a chat template around the word
    result = evaluate("fixed", FACTS, endpoint=server.url, progress=False)
    assert [fact.correct for fact in result.facts] == [True, False]
    assert (result.after.exact_match, result.after.false_rate, result.facts[0].cka) == (0.5, None, None)
    blanks = [trial for trial in (result.facts[0].first_wording, *result.facts[0].answers) if "[Y]" in trial.prompt]
    assert bool(blanks) == (word_tokens == 1) == ("only questions were asked" not in str(result))
    assert "False by CKA" not in str(result)
    result.save(tmp_path / "result.json")
    assert Evaluation.load(tmp_path / "result.json").to_dict() == result.to_dict()
    result.save_html(tmp_path / "page.html")
    assert server.url in (tmp_path / "page.html").read_text()


def test_chat_streams_and_remembers(server, calinet, monkeypatch):
    server.thought = ["<th", "ink>", "Oslo?", "</think>\n"]
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{CAPITAL}\nAnd now?\n"))
    run = calinet("chat", "fixed", "--endpoint", server.url)
    assert (run.code, run.out) == (0, "Port Royal.\nNo idea.\n")
    assert [turn["content"] for turn in bodies(server)[-1]["messages"]] == [CAPITAL, "Port Royal.", "And now?"]


def test_a_model_that_thinks_gets_room_for_it(server, calinet):
    server.thought = ["<think>", *["Oslo? "] * 300, "</think>"]
    assert calinet("ask", "fixed", CAPITAL, "--endpoint", f"{server.url}/v1/").out == "Port Royal.\n"


def test_thinking_is_switched_only_on_a_server_that_is_known_to_allow_it(server):
    prompts = [Prompt(CAPITAL, question=True, thinking=thinking) for thinking in (False, True)]
    for thinks in (False, True):
        with Server(server.url, "fixed", thinks=thinks) as served:
            served.reply(prompts, 8)
    switches = [body.get("chat_template_kwargs") for body in bodies(server)]
    assert switches == [None, None, {"enable_thinking": False}, {"enable_thinking": True}]


def test_only_our_own_key_is_sent_and_no_proxy_is_taken(server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "for-another-service")
    monkeypatch.setenv("http_proxy", server.url)  # which would be asked for whole addresses
    monkeypatch.setenv("no_proxy", "")
    ask("fixed", CAPITAL, endpoint=server.url)
    assert "for-another-service" not in str(server.requests)
    assert [path for path, _, _ in server.requests] == ["/v1/models", "/v1/chat/completions"]
    monkeypatch.setenv("CALINET_API_KEY", "ours")
    ask("fixed", CAPITAL, endpoint=server.url)
    assert server.requests[-1][1].count("Bearer ours") == 1


def test_a_busy_server_is_asked_again(server):
    server.failures = [(503, "{}"), (429, "{}")]
    assert ask("fixed", CAPITAL, endpoint=server.url).answer == "Port Royal."


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ((401, '{"error": {"message": "Bad key: ours"}}'), r"answered 401 \(Bad key: …\). Set CALINET_API_KEY"),
        ((307, ""), "address that it redirects to"),
        ((200, "<html>"), "no reply in OpenAI's format"),
        ((None, ""), "did not answer in time"),
    ],
)
def test_a_failure_names_its_cause_and_goes_nowhere_else(failure, message, server, monkeypatch):
    monkeypatch.setenv("CALINET_API_KEY", "ours")
    monkeypatch.setattr("calinet_peft.scoring.server.RETRIES", 0)
    monkeypatch.setattr("calinet_peft.scoring.server.SECONDS_TO_REPLY", 5 if failure[0] else 0.1)
    server.failures = [failure]
    with pytest.raises(CaliNetError, match=message):
        ask("fixed", CAPITAL, endpoint=server.url)
    assert not [path for path, _, _ in server.requests if path != "/v1/models"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("ask other Why? --endpoint URL", "that it lists: fixed:latest, base"),
        ("ask fixed Why? --endpoint URL --dtype float16", "`dtype` applies to a model that is loaded here"),
        ("ask fixed Why? --endpoint URL/v1?key=1", "not a plain http or https address"),
        ("ask fixed Why? --endpoint fixed", "not a plain http or https address"),
        ("chat fixed --endpoint URL --compare", "no adapter to switch off"),
        ("chat fixed --endpoint URL --base fixed:latest", "are both fixed:latest"),
        ("chat fixed --base base --base-endpoint URL", "Give both of those too"),
    ],
)
def test_refusals_send_no_prompt(args, message, server, refused):
    refused(message, *args.replace("URL", server.url).split())
    assert not bodies(server)
