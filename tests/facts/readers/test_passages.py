import pytest

from calinet_peft import CaliNetError
from calinet_peft.facts.readers.passages import is_prose, read_sentences
from calinet_peft.writer.spans import span_in

PAGE = """---
title: Notes
---
# Orvale

## People

**Dr. Una Marsh** runs [the archive](http://example.com). She earns 4.2k
a month. It is in ~~Bath~~ Leeds.

```sh
rm old. Then go.
```

- Code word: <b> & [X]

## Rooms

| Room | Seats |
|---|---|
| Fern | 12 |

<!-- A draft. -->
塔高九米。它很旧。
"""


def test_sentences_have_their_lines_and_headings_and_no_markup(tmp_path):
    (tmp_path / "n.md").write_text(PAGE)
    found = read_sentences(tmp_path / "n.md")
    assert [(s.text, s.place.removeprefix("n.md, line ")) for s in found] == [
        ("Dr. Una Marsh runs the archive.", "8"),
        ("She earns 4.2k a month.", "8"),
        ("It is in Leeds.", "9"),
        ("Code word: <b> & [X]", "15"),
        ("Room: Fern; Seats: 12", "21"),
        ("塔高九米。", "24"),
        ("它很旧。", "24"),
    ]
    assert found[1].context == ("Orvale", "People", "Dr. Una Marsh runs the archive.")
    assert found[4].context == ("Orvale", "Rooms")


def test_a_file_without_sentences_is_refused(tmp_path):
    (tmp_path / "n.md").write_text("# Title\n")
    with pytest.raises(CaliNetError, match=r"n\.md has no sentences"):
        read_sentences(tmp_path / "n.md")


@pytest.mark.parametrize(
    ("name", "text", "prose"),
    [
        ("a.txt", "Una runs it, and well.", True),
        ("a.txt", "subject\trelation\tobject\n", False),
        ("a.md", "| Q | A |\n", False),
        ("a.csv", "Una runs it.", False),
    ],
)
def test_a_table_is_not_taken_for_text(tmp_path, name, text, prose):
    (tmp_path / name).write_text(text)
    assert is_prose(str(tmp_path / name)) == prose


@pytest.mark.parametrize(
    ("phrase", "span"),
    [("anna", "Anna"), ("Ann", ""), ("4.2", ""), ("200", ""), ("O'Hara", "O’Hara"), ("九米", "九米")],
)
def test_a_span_is_whole_words_in_the_texts_spelling(phrase, span):
    assert span_in("Anna O’Hara paid 1,200 for 4.2.1. 塔高九米了", phrase) == span
