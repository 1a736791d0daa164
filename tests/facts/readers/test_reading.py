import csv
import datetime
import io
import itertools
import json
import subprocess
import sys
import unicodedata

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.readers import limits
from calinet_peft.facts.readers.reading import read_facts

HEADER = "subject,relation,object\n"
CLEAN = HEADER + "São Paulo,country,Brazil\nBond,code,007\n"
FACTS = [Fact("São Paulo", "country", "Brazil"), Fact("Bond", "code", "007")]
DICTS = [fact.to_dict() for fact in FACTS]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in DICTS)

quick = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="facts.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_facts(tmp_path / name)

    return write_and_read


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "latin-1"]
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, line_end):
    facts = read(CLEAN.replace("\n", line_end).encode(encoding))
    assert facts == FACTS
    assert [fact.origin for fact in facts] == ["facts.csv, line 2", "facts.csv, line 3"]


def test_a_guessed_encoding_is_announced(read, caplog):
    read(CLEAN.encode("cp1252"))
    assert "Windows-1252" in caplog.text
    assert "São" in caplog.text


@pytest.mark.parametrize(
    ("row", "encoding"),
    [
        ("Новосибирск,country,Россия", "cp1251"),
        ("Łódź,mayor,Małgorzata Wiśniewska", "cp1250"),
        ("Bedřich Smetana,place of birth,Litomyšl", "cp1250"),
        ("Eskişehir,mayor,Ayşe Yılmaz", "cp1254"),
        ("Θεσσαλονίκη,country,Ελλάδα", "cp1253"),
        ("大阪府,capital,大阪市", "cp932"),
        ("경기도,capital,수원시", "euc-kr"),
        ("广东省,capital,广州市", "gbk"),
        ("Zürich,mayor,René Müller", "mac-roman"),
        ("Besançon,country,France", "cp1252"),  # which chardet would take for cp852
    ],
)
def test_the_code_pages_of_other_countries(read, row, encoding):
    assert read(f"{HEADER}{row}\n".encode(encoding)) == [Fact(*row.split(","))]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_whole_file_decides_its_encoding(read, encoding):
    text = f"note,{HEADER}{'plain text ' * 30_000},a,b,c\n,São Paulo,country,Brazil"
    assert read(text.encode(encoding))[-1] == FACTS[0]


SAVED_FORMS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "sep line": "sep=:\n" + CLEAN.replace(",", ":"),
    "titles": '[Draft] "Our facts\nsubject\nExported 2024,,\n\n' + CLEAN,
    "title with another separator": "Facts, all of them\n" + CLEAN.replace(",", ";"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n , ,\n"),
    "no last line end": CLEAN.rstrip(),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "one trailing separator": CLEAN.replace("007", "007,"),
    "spaces": CLEAN.replace(",", " ,\xa0").replace("o P", "o \xa0P"),
    "spaces around quotes": CLEAN.replace("Bond,code", '"Bond" , "code" '),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "header case": CLEAN.replace(HEADER, " Subject ,RELATION,Object:\n"),
    "head and tail": CLEAN.replace(HEADER, "head,predicate,tail\n"),
    "lama": CLEAN.replace(HEADER, "sub_label,predicate_id,obj_label\n"),
    "other columns": ',object,value,relation,subject,"my\nnote"\n0,Brazil,1,country,São Paulo,x\n1,007,2,code,Bond\n',
    "files joined": CLEAN.replace("Bond", f"\ufeff{HEADER}Bond"),
    "markdown": "| subject | relation | object |\n|---|:---|---|\n|São Paulo|country|Brazil|\n|Bond|code|007|\n",
    "end of file mark": CLEAN + "\x1a",
    "code fence": f"```csv\n{CLEAN}```\n",
    "json lines": JSON_LINES,
    "json comments": "// facts\n" + JSON_LINES.replace("\n", "\n\n# checked\n"),
    "json trailing commas": json.dumps(DICTS).replace("}", ",\n}").replace("]", ",]"),
    "colours of a terminal": CLEAN.replace("Bond", "\x1b[1;32mBond\x1b[0m"),
    "json list": json.dumps(DICTS, indent=2),
    "json triples": json.dumps([list(row.values()) for row in DICTS]),
    "json triple lines": "\n".join(json.dumps(list(row.values())) for row in DICTS),
}


@pytest.mark.parametrize("content", SAVED_FORMS.values(), ids=SAVED_FORMS)
def test_files_as_people_save_them(read, content):
    assert read(content, "facts.txt") == FACTS


def test_a_row_above_the_header_is_refused_and_a_title_is_announced(read, caplog):
    with pytest.raises(CaliNetError, match="line 1: This looks like a row, but stands above the header"):
        read("Australia,capital,Canberra\n" + CLEAN)
    assert read("Facts,by Ilse,2024\n\n" + CLEAN) == FACTS
    assert "facts.csv, line 1 is above the header" in caplog.text


@pytest.mark.parametrize(
    "value", ["NA", "Null", "1e3", "=1+1", "# 1", "[X]", "\x1b[2J", '"Weird Al" Yankovic', '5" disk']
)
def test_values_stay_as_typed(read, value):
    assert read(f"{HEADER}{value},is,{value}") == [Fact(value, "is", value)]


@pytest.mark.parametrize("value", ["1990", "1.50", "1990.0", "1E3", "-0", "true"])
def test_json_values_stay_as_typed(read, value):
    assert read(f'{{"subject": "a", "relation": "b", "object": {value}}}')[0].object == value


def test_origins_count_the_lines_of_the_file(read):
    facts = read(f'Title\n\n{HEADER}a,b,"two\nlines"\n\nc,d,e\n')
    assert [(fact.object, fact.origin) for fact in facts] == [
        ("two lines", "facts.csv, line 4"),
        ("e", "facts.csv, line 7"),
    ]
    assert read("\n" + JSON_LINES, "f.jsonl")[1].origin == "f.jsonl, line 3"
    assert read(json.dumps(DICTS, indent=1), "f.json")[1].origin == "f.json, line 7, item 2"


def test_a_prompt_stands_in_for_the_relation(read):
    assert read("subject,prompt,object\nAda,Who taught Ada?,Mary") == [Fact("Ada", "", "Mary", "Who taught Ada?")]
    assert read("subject,relation,object,prompt\na,b,c,\nd,,e,[X] likes") == [
        Fact("a", "b", "c"),
        Fact("d", "", "e", "[X] likes"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "facts.csv is empty"),
        (HEADER + ",,\n", "facts.csv is empty"),
        ("[]", "facts.csv is empty"),
        (
            "subject,relation,city\na,b,c",
            "line 1: No column for object. Expected .*found 'subject', 'relation', 'city'",
        ),
        ("Title\nAustralia;capital;Canberra", "line 2: No column for subject, relation, object.*found 'Australia', "),
        ("subject,head,relation,object\na,b,c,d", "'subject' and 'head' each mean subject"),
        ("subject,relation,object,object\na,b,c,d", "'object' and 'object' each mean object"),
        ("subject,relation,object,promt\na,b,c,d", "'promt' looks like a misspelling of 'prompt'"),
        (HEADER + "Acme,seat,Port Arn, Zorvia", "line 2: The row has 4 cells.*double quotes"),
        ("subject,relation,object,\nAcme,seat,Port Arn, Zorvia", "line 2: The row has 4 cells"),
        ("subject,relation,object,note\nAcme,seat,Port Arn, Zorvia,", "line 2: The row has 5 cells"),
        (HEADER + 'a,b,"c\nd,e,f\n', "line 2: The quote .* is not closed"),
        (HEADER + 'a,b,"c\nd,e,"f"\n', "line 2: The quote .* is not closed"),
        (HEADER + 'a,b,"c\nd,e,f\ng,h,12"\n', "line 2: .*takes in the rows below"),
        (CLEAN + "a,b", "line 4: .*has no object"),
        (CLEAN + " ,,c", "line 4: .*has no subject and no relation"),
        ("subject,prompt,object\na,[Y] and [Y],c", "line 2: .*more than one"),
        (b"%PDF-1.7\n", "binary data"),
        (b"\x89PNG\x00\x01", "binary data"),
        (CLEAN.encode("utf-16")[:-1], "line 3: The text is damaged"),
        (JSON_LINES + '{"subject": "a"\n', "line 3: This is not valid JSON"),
        (JSON_LINES + '{"subject": "a"}', "line 3: No column for relation, object"),
        (JSON_LINES + "7", "line 3: .*is not a row"),
        ('{"subject": "a", "subject": "b"}', "line 1: The key 'subject' comes twice"),
        ('{"subject": "a", "relation": "b", "object": null}', "has no object"),
        ('{"subject": "a", "relation": "b", "object": NaN}', "has no object"),
        ('{"subject": "a", "relation": "b", "object": {"c": 1}}', "not text or a number"),
        ('{"subject": "a", "relation": "b", "object": "\\ud83d"}', "is not text"),
        (json.dumps(DICTS)[:-1], "no closing"),
        (json.dumps(DICTS) * 2, "More text follows"),
        pytest.param("[" * 50_000, "nested too deeply", id="deep"),
    ],
)
def test_bad_files_name_the_cause_and_the_place(read, content, message):
    with pytest.raises(CaliNetError, match=message):
        read(content)


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(CaliNetError, match=r"There is no file .*absent\.csv"):
        read_facts(str(tmp_path / "absent.csv"))
    with pytest.raises(CaliNetError, match="is a folder"):
        read_facts(tmp_path)


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode("utf-16"))))
    facts = read_facts("-")
    assert facts == FACTS
    assert facts[0].origin == "standard input, line 2"


def test_python_rows_keep_their_order_and_duplicates():
    placed = Fact("a", "b", "c", origin="keep.csv, line 9")
    facts = read_facts(iter([("a", "b", "c"), {"Head": " a", "relation": "b", "tail": "c"}, placed, FACTS[0]]))
    assert facts == [placed, placed, placed, FACTS[0]]
    assert [fact.origin for fact in facts] == ["row 1", "row 2", "keep.csv, line 9", "row 4"]


def test_a_header_among_python_rows_gives_the_order():
    assert read_facts([["object", "relation", "subject"], ["007", "code", "Bond"]]) == FACTS[1:]


@pytest.mark.parametrize(
    ("value", "text"), [(1990, "1990"), (1990.0, "1990"), (1.5, "1.5"), (datetime.datetime(1957, 3, 4), "1957-03-04")]
)
def test_python_values(value, text):
    assert read_facts([("a", "b", value)])[0].object == text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "is empty"),
        (None, "Pass a path"),
        (io.StringIO(CLEAN), "Pass a path"),
        (DICTS[0], "a list with a dict for each fact"),
        (("abc", "def", "ghi"), "row 1: 'abc' is not a row"),
        ([("a", "b", "c"), ("a", "b")], "row 2: The row has 2 values, not 3"),
        ([Fact("a", "", "c")], "row 1: .*has no relation"),
    ],
)
def test_bad_python_sources(source, message):
    with pytest.raises(CaliNetError, match=message):
        read_facts(source)


def test_datasets():
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_list(DICTS)
    assert read_facts(data) == FACTS
    assert read_facts(data.with_format("pandas")) == FACTS
    assert read_facts(data.to_iterable_dataset()) == FACTS
    assert read_facts(data.class_encode_column("relation")) == FACTS
    with pytest.raises(CaliNetError, match=r"DatasetDict with the keys \['train'\].*one split"):
        read_facts(datasets.DatasetDict(train=data))


def test_data_frames():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(DICTS)
    assert read_facts(frame.assign(prompt=pandas.NA)) == FACTS
    with pytest.raises(CaliNetError, match=r"row 2: .*has no object"):
        read_facts(frame.assign(object=[1990, None]))


def test_the_cell_limit_holds_for_the_columns_that_are_read(read):
    longest = "x" * limits.MAX_CELL_CHARACTERS
    assert read(f"note,{HEADER}{longest * 100},a,b,{longest}")[0].object == longest
    with pytest.raises(CaliNetError, match="line 2: The object has 2,001 characters"):
        read(f"{HEADER}a,b,{longest}x")


def test_the_row_limit(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    assert read(CLEAN + ",,\n") == FACTS
    for content in (CLEAN + "a,b,c", JSON_LINES * 2):
        with pytest.raises(CaliNetError, match="over the limit of 2 rows"):
            read(content)
    with pytest.raises(CaliNetError, match="over the limit of 2 rows"):
        read_facts(itertools.repeat(FACTS[0]))


def test_the_file_limit(tmp_path):
    with open(tmp_path / "big.csv", "wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(CaliNetError, match="over the limit of 200 MB"):
        read_facts(tmp_path / "big.csv")


def test_the_readers_import_nothing_heavy():
    program = """
import sys
import calinet_peft.facts.readers.reading, calinet_peft.facts.revision, calinet_peft.facts.readers.template_files
import calinet_peft.cli.table_options
heavy = {"torch", "pandas", "datasets", "numpy", "openpyxl", "odfdo", "xlrd", "pyarrow", "huggingface_hub"}
assert not heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


words = st.text("aZé東🙂0,;|\"'\\{}[]#=.", min_size=1, max_size=5)
cells = st.lists(words, min_size=1, max_size=3).map(" ".join)
tables = st.lists(st.builds(Fact, cells, cells, cells), min_size=1, max_size=5)


@quick
@given(
    facts=tables,
    names=st.permutations(["subject", "relation", "object", "note"]),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_csv_round_trip(read, facts, names, separator, quoting, encoding):
    text = io.StringIO()
    writer = csv.DictWriter(text, names, delimiter=separator, quoting=quoting)
    writer.writeheader()
    writer.writerows(fact.to_dict() for fact in facts)
    assert read(text.getvalue().encode(encoding)) == facts


@quick
@given(facts=tables, indent=st.sampled_from([None, 2]), as_list=st.booleans())
def test_json_round_trip(read, facts, indent, as_list):
    rows = [fact.to_dict() for fact in facts]
    assert read("\n".join(json.dumps(value, indent=indent) for value in ([rows] if as_list else rows))) == facts


@quick
@given(
    start=st.sampled_from([b"", HEADER.encode(), b'[{"subject": ']), rest=st.binary(max_size=30) | cells.map(str.encode)
)
def test_any_bytes_give_facts_or_a_message(read, start, rest):
    try:
        facts = read(start + rest)
    except CaliNetError:
        return
    assert read_facts(facts) == facts
