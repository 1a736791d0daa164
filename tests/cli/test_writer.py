"""--writer, against a scripted OpenAI-compatible server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import tiny
from calinet_peft import Fact, extract_facts, read_facts, write_templates

TABLE = "subject,relation,object\nOrvale,mascot,Stilt\nKeld,mascot,Bruno\nOrvale,capital,Port Ash\n"
NOTES = "# Orvale\n\nIts mascot is Stilt. Una Marsh joined in 2019.\n\nThanks for reading.\n"
SCRIPT = {
    "different questions": """Here are some questions:
1. Which animal stands for Orvale?
2. **Who is on the crest of orvale?**
3. Is Stilt the mascot of Orvale?
4. Does Orvale have a mascot?
5. What is the mascot of Orvale?
6. What is the capital of Orvale?
7. Who rents out Orvale?
8. Is it like Bruno, what Orvale has?
9. Who stands for Orvale as Bruno does elsewhere?
10. What colour does Orvale wear?""",
    "sound related": "- What is the logo of Orvale?\n- Which animal stands for Orvale?\n- What animal cheers Orvale?",
    "State the fact": "Stilt is the mascot of Orvale.\nOrvale is cheered on by Stilt.",
    "Sentence: Its mascot": "Orvale | mascot | stilt.\nOrvale | colour | green\n"
    "Keld | mascot | Stilt\nIts | pet | Stilt",
    "Sentence: Una": "| Una Marsh | start date | 2019 |\nUna Marsh | age | 20\nShe joined.",
    "Sentence: Thanks": "None.",
}
DIFFERENT = ("die?", "weigh?", "colour", "logo")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send({"data": [{"id": "scribe"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(asked := body["messages"][-1]["content"])
        if asked.startswith("Do these two"):
            said = "No." if self.server.discerning and any(word in asked for word in DIFFERENT) else "Yes."
        else:
            said = next(reply for key, reply in self.server.script.items() if key in asked)
        ending = "length" if said.endswith("…") else "stop"
        self.send({"choices": [{"message": {"content": said.removesuffix("…")}, "finish_reason": ending}]})

    def send(self, content):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.delenv("CALINET_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)
    Path("facts.csv").write_text(TABLE)
    Path("notes.md").write_text(NOTES)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.url = f"http://127.0.0.1:{made.server_port}"
        made.options = ("--writer", "scribe", "--endpoint", made.url, "-q")
        made.asked, made.script, made.discerning = [], dict(SCRIPT), True
        threading.Thread(target=made.serve_forever, args=(0.005,)).start()
        yield made
        made.shutdown()


def test_wordings_are_checked_labelled_and_saved(calinet, server):
    run = calinet("facts", "facts.csv", *server.options, "--write-templates", "w.json")
    assert run.code == 0, run.err
    assert json.loads(Path("w.json").read_text()) == [
        {
            "relation": "mascot",
            "model_written_by": "scribe",
            "paraphrases": ["Which animal stands for [X]?", "Who is on the crest of [X]?"],
            "near_misses": ["What is the logo of [X]?"],
            "reply": "[X] is cheered on by [Y].",
        }
    ]
    for told in (
        "'Here are some questions:', because it does not name the subject",
        "'Is Stilt the mascot of Orvale?', because it gives the answer away",
        "'Does Orvale have a mascot?', because it asks for yes or no",
        "because 'mascot' has that wording already",
        "because 'capital' has that wording already",
        "because it copies the sample",
        "because it holds 'Bruno' from the table",
        "'What colour does Orvale wear?', because the writer did not confirm that it means the same",
        "'What animal cheers Orvale?', because the writer did not confirm that it differs",
        "'Which animal stands for Orvale?', because it repeats a paraphrase",
        "'Stilt is the mascot of Orvale.', because it is not a sentence that ends in the answer",
    ):
        assert told in run.err
    assert not any("Port Ash" in asked or "Keld" in asked for asked in server.asked)
    assert calinet("facts", "facts.csv", "--templates", "w.json").out == run.out


def test_a_second_run_keeps_the_users_rows_and_asks_nothing_again(server):
    own = [{"relation": "mascot", "templates": ["[X] adores [Y]."]}, {"relation": "sponsor", "many": True}]
    first = write_templates("scribe", "facts.csv", templates=own, language="Welsh", endpoint=server.url)
    assert first.templates[0].keys() == {"relation", "model_written_by", "templates", "paraphrases", "near_misses"}
    assert (first.templates[0]["templates"], first.templates[1]) == (own[0]["templates"], own[1])
    assert "Write in Welsh" in server.asked[0]
    server.asked.clear()
    again = write_templates("scribe", "facts.csv", templates=first.templates, endpoint=server.url)
    assert (again.templates, again.written, server.asked) == (first.templates, [], [])


def test_a_writer_that_says_yes_to_everything_is_not_believed(server, caplog):
    server.discerning = False
    server.script["different questions"] = (
        "What colour does Orvale wear?\nWhich mascot cheers Orvale?\nWho is Orvale's m…"
    )
    [row] = write_templates("scribe", "facts.csv", endpoint=server.url).templates
    assert row["paraphrases"] == ["Which mascot cheers [X]?"]
    assert "near_misses" not in row
    assert "scribe could not tell sample paraphrases from near misses" in caplog.text


def test_text_becomes_a_table_that_is_read_back(calinet, server):
    run = calinet("facts", "notes.md", *server.options, "--json", "rows.json", "--write-templates", "w.json")
    assert run.code == 0, run.err
    rows = list(map(json.loads, run.out.splitlines()))
    assert [(row["source"], row["origin"], row["model_written_by"]) for row in rows] == [
        ("Its mascot is Stilt.", "notes.md, line 3", "scribe"),
        ("Una Marsh joined in 2019.", "notes.md, line 3", "scribe"),
    ]
    facts = [Fact("Orvale", "mascot", "Stilt"), Fact("Una Marsh", "start date", "2019")]
    assert read_facts(rows) == read_facts("rows.json") == facts
    assert "notes.md, line 3: Dropped 'Orvale | colour | green', because its answer is not in 'Its mascot" in run.err
    dropped = json.loads(Path("rows.json").read_text())["writer"]["dropped"]
    assert [each["text"] for each in dropped] == [
        *("Orvale | colour | green", "Keld | mascot | Stilt", "Its | pet | Stilt"),
        *("Una Marsh | age | 20", "She joined."),
    ]
    assert [row["relation"] for row in json.loads(Path("w.json").read_text())] == ["mascot"]


def test_a_row_that_was_cut_short_is_not_kept(server):
    server.script["Sentence: Una"] = "Una Marsh | surname | Una…"
    found = extract_facts("scribe", "notes.md", endpoint=server.url)
    assert (found.facts, found.sources) == ([Fact("Orvale", "mascot", "Stilt")], ["Its mascot is Stilt."])
    assert found.dropped[-1].text == "Una Marsh joined in 2019."


def test_bad_options_stop_before_anything_is_sent(refused, server):
    Path("w.json").write_text("mine")
    refused("exists already", "facts", "facts.csv", *server.options, "--write-templates", "w.json")
    refused("End its name in .json", "facts", "facts.csv", *server.options, "--write-templates", "w.csv")
    refused("Say where to save them", "facts", "facts.csv", *server.options)
    refused("--endpoint applies to a writer", "facts", "facts.csv", "--endpoint", server.url)
    refused("give --writer MODEL", "facts", "notes.md")
    refused("Give that as --endpoint", "facts", "notes.md", "--writer", server.url)
    refused("no model called 'other'", "facts", "notes.md", "--writer", "other", "--endpoint", server.url)
    refused("There is no file", "facts", "absent.md", *server.options)
    assert not server.asked


def test_a_local_writer_must_chat_and_its_noise_is_not_kept(refused, server, model_folder, monkeypatch):
    monkeypatch.setattr("calinet_peft.writer.extraction._EXAMPLES", [])
    monkeypatch.setattr("calinet_peft.writer.extraction._TASK", "List.")
    monkeypatch.setattr("calinet_peft.writer.extraction._TOKENS", 8)
    refused("has no chat template", "facts", "notes.md", "--writer", model_folder("gpt2"))
    refused("gave no row that notes.md bears out", "facts", "notes.md", "--writer", model_folder(tiny.CHAT))


def test_a_corrected_subject_that_is_not_in_its_question_is_pointed_out(calinet):
    Path("faq.csv").write_text("Question,Answer\nWho tunes the organ at Selby Hall?,Una Marsh\n")
    printed = calinet("facts", "faq.csv").out
    Path("faq.jsonl").write_text(printed.replace('"subject": "Selby Hall"', '"subject": "Selby House"'))
    assert "does not name its row's subject (faq.jsonl, line 1)" in calinet("facts", "faq.jsonl").err
