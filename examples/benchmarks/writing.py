"""Measure a writer: the facts that it reads out of a text, and what its wordings do for relations outside the library.

    python examples/benchmarks/writing.py examples/benchmarks/chat/test.json WRITER [--endpoint URL]

The text has one sentence for each fact of the cases file. A row is right if it has that fact's subject and object. The
facts whose relations the library lacks are then taught twice, without and with the wordings, and with no other ways of
asking.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import chat
from cases import LEAKS, TAUGHT, Cases, read_cases
from editors import RECIPES, calibrated, pristine
from examination import Examination

from calinet_peft import Fact, extract_facts, write_templates
from calinet_peft.facts.template import BLANK
from calinet_peft.writer.wordings import lacking


def text_of(cases: Cases) -> str:
    """Each fact in the first of its statements."""
    stated = {case.fact: case.text.replace(BLANK, case.fact.object) for case in reversed(cases.blanks) if case.fact}
    return "\n\n".join(stated[fact] for fact in cases.facts)


def print_extraction(facts: Sequence[Fact], rows: Sequence[Fact], dropped: int) -> None:
    wanted, found = ({(fact.subject, fact.object.rstrip(".")) for fact in some} for some in (facts, rows))
    print(f"Read {len(wanted & found)} of {len(wanted)} facts. {len(found - wanted)} other rows were kept:")
    print(*(f"  {row}" for row in rows if (row.subject, row.object.rstrip(".")) not in wanted), sep="\n")
    print(f"{dropped} lines were dropped.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("writer")
    parser.add_argument("--endpoint", metavar="URL", help="The server that has the writer.")
    parser.add_argument("--model", default=chat.MODEL, help="The model to teach. Default: %(default)s.")
    parser.add_argument("--facts", type=int, metavar="N", help="Use only the file's first N facts.")
    parser.set_defaults(batch_size=chat.BATCH_SIZE, wikitext=None, replies=None, no_noise=True)
    args = parser.parse_args()
    cases = read_cases(args.cases, args.facts)
    with TemporaryDirectory() as folder:
        (notes := Path(folder, "notes.md")).write_text(text_of(cases), "utf-8")
        read = extract_facts(args.writer, notes, endpoint=args.endpoint, progress=False)
    print_extraction(cases.facts, read.facts, len(read.dropped))

    facts = [fact for rows in lacking(cases.facts, {}).values() for fact in rows]
    written = write_templates(args.writer, facts, endpoint=args.endpoint, progress=False)
    print(*written.templates, f"{len(written.dropped)} wordings were dropped.", sep="\n", flush=True)
    objects = {fact.object for fact in facts}
    asked = [c for c in cases.questions if c.metric in (*TAUGHT, LEAKS) and objects.intersection(c.answers)]
    exam = Examination(args, pristine(args.model, "float32").scorer, asked, partial(chat.ask, facts), "float32")
    for name, templates in (("generic wordings", None), ("written wordings", written.templates)):
        state = calibrated(pristine(args.model, "float32"), facts, templates, 0, RECIPES["facts-alone"])
        exam.score(f"{len(facts)} facts in {name}", state.scorer)


if __name__ == "__main__":
    main()
