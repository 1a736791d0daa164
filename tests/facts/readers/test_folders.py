"""Folders on disk, LAMA's and ParaRel's among them, and datasets on a stand-in for the Hub."""

import gzip
import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

from calinet_peft import CaliNetError, Fact, read_facts
from calinet_peft.facts.library import canonical_name
from calinet_peft.facts.readers import limits
from calinet_peft.facts.readers.template_files import read_templates

HEADER = b"subject,relation,object\n"
DATASET = {
    "README.md": b"# Facts",
    "dataset_infos.json": b"{}",
    "data/train-00001-of-00002.csv.gz": gzip.compress(HEADER + b"Bond,code,007\n"),
    "data/train-00000-of-00002.csv": HEADER + b"Namibia,code,NA\n",
    "data/test.csv": HEADER + b"Zorvia,capital,Arn\n",
}
TRAIN, TEST = [Fact("Namibia", "code", "NA"), Fact("Bond", "code", "007")], [Fact("Zorvia", "capital", "Arn")]
ADDRESS = "hf://datasets/acme/facts"


def lines(*rows):
    return "\n".join(map(json.dumps, rows)).encode()


def written(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.mark.parametrize(
    ("facts", "patterns"), [("facts", "patterns"), ("data/trex_lms_vocab", "data/pattern_data/graphs_json")]
)
def test_pararel(tmp_path, facts, patterns):
    wordings = ["[X]'s capital is [Y] .", "[Y] is [X]'s capital."]
    files = {
        f"{facts}/P36.jsonl": lines({"sub_label": "Zorvia", "obj_label": "Arn", "uuid": "1"}),
        f"{facts}/P19.jsonl": lines({"sub_label": "Ada", "obj_label": "Dun", "uuid": "2"}),
        f"{patterns}/P36.jsonl": lines(*({"pattern": text, "lemma": "capital"} for text in wordings)),
    }
    read = read_facts(written(tmp_path, files))
    assert read == [Fact("Ada", "P19", "Dun"), Fact("Zorvia", "P36", "Arn")]
    assert read[1].origin == f"{facts}/P36.jsonl, line 1"
    assert read_facts(tmp_path / facts / "P36.jsonl") == read[1:]
    for source in (tmp_path, tmp_path / patterns, tmp_path / patterns / "P36.jsonl"):
        assert list(map(str, read_templates(source)["p36"].templates)) == wordings


def test_lama(tmp_path, caplog):
    born = {"pred": "/people/person/place_of_birth", "sub": "/m/1", "obj": "/m/2", "sub_aliases": ["Lady A"]}
    masked = ["The flag is [MASK].", "[MASK] or [MASK]?"]
    files = {
        "relations.jsonl": lines({"relation": "P36", "template": "[X] is run from [Y] .", "label": "capital"}),
        "TREx/P36.jsonl": lines({"sub_label": "Zorvia", "obj_label": "Arn", "predicate_id": "P36", "evidences": [{}]}),
        "Google_RE/birth_test.jsonl": lines(born | {"sub_label": "Ada", "obj_label": "Dun", "obj_aliases": ["D; E"]}),
        "Squad/test.jsonl": lines(
            *({"masked_sentences": [s], "obj_label": "red", "sub_label": "Squad"} for s in masked)
        ),
    }
    ada, flag, zorvia = read_facts(written(tmp_path, files))
    assert (ada.subject, canonical_name(ada.relation), ada.aliases) == ("Ada", "place of birth", ("D; E",))
    assert (flag, zorvia) == (Fact("Squad", "", "red", "The flag is [Y]."), Fact("Zorvia", "P36", "Arn"))
    assert "several masks (Squad/test.jsonl, line 2)" in caplog.text
    assert "'Google_RE', 'Squad', 'TREx'" in caplog.text
    assert str(read_templates(tmp_path)["p36"].templates[0]) == "[X] is run from [Y] ."
    with pytest.raises(CaliNetError, match="is a folder, and has no LAMA or ParaRel wordings"):
        read_templates(tmp_path / "Squad")


def test_gzip(tmp_path, monkeypatch):
    path = tmp_path / "facts.csv.gz"
    path.write_bytes(gzip.compress(DATASET["data/test.csv"] + b"\n" * 2000))
    assert read_facts(path) == TEST
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 1000)
    with pytest.raises(CaliNetError, match="unpacked, is over the limit"):
        read_facts(path)
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(CaliNetError, match="damaged gzip"):
        read_facts(path)


class StandIn(BaseHTTPRequestHandler):
    """The two routes of the Hub that reading a dataset takes."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        listing, files = "/api/datasets/acme/facts/tree/main", "/datasets/acme/facts/resolve/main/"
        if path.startswith(listing):
            names = [name for name in DATASET if f"/{name}".startswith(f"{path.removeprefix(listing)}/")]
            entries = [{"type": "file", "path": name, "size": len(DATASET[name]), "oid": "0"} for name in names]
            self.reply(200, json.dumps(entries).encode())
        elif path.startswith(files):
            self.server.fetched.add(name := path.removeprefix(files))
            self.reply(200, DATASET[name], {"ETag": hashlib.sha1(DATASET[name]).hexdigest(), "X-Repo-Commit": "a" * 40})
        else:
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound" if "acme/facts" in path else "RepoNotFound"})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def loopback_only(host, *args, resolve=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            pytest.fail(f"A request to {host} missed the stand-in.")
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.fetched = set()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["on disk", "on the Hub"])
def dataset(request, tmp_path):
    if request.param == "on disk":
        return str(written(tmp_path, DATASET | {".cache/x.csv": b"?", "~$open.xlsx": b"?"}))
    request.getfixturevalue("hub")
    return ADDRESS


def test_a_split_gives_its_files_in_order_with_values_as_typed(dataset):
    facts = read_facts(dataset, split="train")
    assert facts == read_facts(f"{dataset}/data/", split="train") == TRAIN
    assert facts[0].origin == "data/train-00000-of-00002.csv, line 2"
    assert read_facts(Path(dataset) / "data/test.csv") == TEST


@pytest.mark.parametrize(
    ("inside", "split", "message"),
    [
        ("", None, "has the splits 'test', 'train'. Choose one with --split"),
        ("", "dev", "has no split 'dev'. It has 'test', 'train'"),
        ("/data/test.csv", "test", "has no splits"),
        ("/data/absent.csv", None, "There is no file"),
    ],
)
def test_refusals(dataset, inside, split, message):
    with pytest.raises(CaliNetError, match=message):
        read_facts(dataset + inside, split=split)


@pytest.mark.parametrize(("limit", "value"), [("MAX_FILE_BYTES", 70), ("MAX_FOLDER_FILES", 4), ("MAX_ROWS", 1)])
def test_limits_hold_for_all_files_together(dataset, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(CaliNetError, match="over the limit"):
        read_facts(dataset, split="train")


def test_only_what_is_read_is_downloaded(hub, monkeypatch):
    assert read_facts(f"{huggingface_hub.constants.ENDPOINT}/datasets/acme/facts", split="test") == TEST
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 10)
    for address, split in ((ADDRESS, "train"), (f"{ADDRESS}/data/train-00000-of-00002.csv", None)):
        with pytest.raises(CaliNetError, match="over the limit"):
            read_facts(address, split=split)
    assert hub.fetched == {"data/test.csv"}


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://datasets/acme/absent", "acme/absent was not found.*hf auth login"),
        (f"{ADDRESS}@v9", "Cannot fetch"),
        ("hf://acme/facts", "Write hf://datasets/OWNER/NAME"),
        ("acme/facts", "write hf://datasets/acme/facts"),
    ],
)
def test_bad_addresses(hub, address, message):
    with pytest.raises(CaliNetError, match=message):
        read_facts(address)


def test_offline(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CaliNetError, match=r"Cannot fetch .*give a downloaded copy"):
        read_facts(ADDRESS)


def test_files_that_may_hold_facts_are_named_when_passed_over(tmp_path, caplog):
    others = ("old.xlsb", "~$old.xlsb", "README.md", "relations.jsonl", "patterns/P1.jsonl", "patterns/P2.jsonl")
    assert read_facts(written(tmp_path, {"a.csv": DATASET["data/test.csv"]} | dict.fromkeys(others, b"?"))) == TEST
    assert [text.partition(" in ")[0] for text in caplog.messages] == [
        "Passed over 'old.xlsb'",
        "Passed over 'patterns', 'relations.jsonl'",
    ]
