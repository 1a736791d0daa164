"""Reproduce a result of "Calibrating Factual Knowledge in Pretrained Language Models" (Dong et al. 2022).

    python examples/benchmarks/paper.py table3 DATA --model google-t5/t5-small --facts 100 --cache DIR

The model and the sizes default to the paper's. Each result reads some of these from DATA:

    pararel/patterns, pararel/facts     as for pararel.py
    cka/relations.jsonl                 the authors' templates, from github.com/dqxiu/CaliNet
    cka/manual_test.csv                 their sentences with a true entity and three false ones
    webquestions/wq_{train,dev}_short_ans.json     their copy of WebQuestions
    triviaqa/wikipedia-dev.json         TriviaQA
    wikitext-2-raw/wiki.test.raw        WikiText-2
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import wikitext
from common import TUNING_SEED, machine
from comparison import existing, positive
from paper_methods import CONTINUED, DEFAULT, PLAIN
from paper_qa import table5
from paper_questions import SETS
from paper_rank import table1
from paper_replacement import replacement
from paper_tables import figure4, figure5, table3, table4

_SHOWN = "Default: %(default)s."


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    results = parser.add_subparsers(required=True, metavar="RESULT")

    def result(run: Callable[[argparse.Namespace], None], *methods: str, facts: tuple = ()) -> argparse.ArgumentParser:
        own = results.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        own.set_defaults(run=run)
        own.add_argument("data", type=existing, metavar="DATA")
        own.add_argument("--model", default="google-t5/t5-base", help=f"A T5. {_SHOWN}")
        own.add_argument("--dtype", help="Load the model in this dtype, as for `calinet calibrate`.")
        if methods:
            own.add_argument("--methods", nargs="+", choices=methods, default=methods, help="Default: all.")
            own.add_argument("--seed", type=int, default=1, help=f"The defaults were tuned on seed {TUNING_SEED}.")
            own.add_argument("--cache", type=Path, metavar="DIR", help="Keep figures here. Empty it if code changes.")
        if facts:
            own.add_argument("--facts", nargs="+", type=positive, default=facts, help=_SHOWN)
            own.add_argument("--known", type=positive, default=500, help=_SHOWN)
        if CONTINUED in methods:
            own.add_argument("--full-rate", type=float, default=1e-3, help=f"Of continued pretraining. {_SHOWN}")
            own.add_argument("--epochs", type=positive, default=5, help=f"Of continued pretraining. {_SHOWN}")
        return own

    result(table1)
    own = result(table3, PLAIN, CONTINUED, DEFAULT, facts=(100, 1000))
    own.add_argument("--wikitext-tokens", type=positive, default=wikitext.TOKENS, metavar="N")
    own = result(table4, PLAIN, DEFAULT, facts=(100, 1000))
    own.add_argument("--slots", nargs="+", type=positive, default=(16, 64, 256, 1024, 3072), help=_SHOWN)
    result(figure4, PLAIN, DEFAULT, facts=(10, 100, 1000, 5000))
    own = result(figure5, PLAIN, DEFAULT, facts=(100,))
    own.add_argument("--layers", nargs="+", type=int, help="Counted from 0. Default: all of the decoder's.")
    result(replacement, PLAIN, CONTINUED, DEFAULT)
    own = result(table5, PLAIN, CONTINUED, DEFAULT)
    own.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    own.add_argument("--train", type=positive, metavar="N", help="Questions to fine-tune on. Default: all.")
    own.add_argument("--test", type=positive, metavar="N", help="Test questions to sample. Default: all.")
    own.add_argument("--questions", type=positive, metavar="N", help="The most questions to calibrate. Default: all.")
    own.add_argument("--qa-rate", type=float, default=3e-4, help=f"Of fine-tuning. {_SHOWN}")
    own.add_argument("--qa-epochs", type=positive, default=10, help=f"Of fine-tuning. {_SHOWN}")
    return parser


def main() -> None:
    args = argument_parser().parse_args()
    try:
        args.run(args)
    except FileNotFoundError as error:
        raise SystemExit(f"There is no {error.filename}. See --help for what DATA holds.") from None
    print(f"\n{args.model}, {machine()}")


if __name__ == "__main__":
    main()
