from statistics import fmean

import pytest

from calinet_peft import Assessment, Calibration, TestRun
from calinet_peft.evaluation.cka import FactAssessment
from calinet_peft.evaluation.evaluation_set import Metrics
from calinet_peft.evaluation.suite import CaseResult
from calinet_peft.report.comparison import FactResult, RemovedFact, SideEffect, Trial
from calinet_peft.report.results import Changes
from calinet_peft.report.side_effects import warnings_on

HOSTILE = [
    "</script></template></table><script>window.ran = true</script>",
    '<img src="x" onerror="window.ran = true">',
    "\" onfocus='window.ran = true' <!--",
    "{{ 7 * 7 }} {% raw %} {0} ${x} &amp;",
    "\x1b[31mred\x1b[0m \u202egnp.exe",
    '=HYPERLINK("x", "y")',
    "w" * 2000,
]


class Made:
    """Results that are written out, so that a test knows what a report must say."""

    hostile_texts = HOSTILE

    @staticmethod
    def fact(subject, before="---", after="+++", relation="capital", object="Port Royal", **fields):
        """`before` and `after` have a + for each wording that is right."""
        trials = [
            Trial(
                f"Wording {i} about {subject} is [Y].",
                object if was == "+" else "Oldtown",
                object if now == "+" else "Newtown",
                was == "+",
                now == "+",
            )
            for i, (was, now) in enumerate(zip(before, after, strict=True))
        ]
        given = {"row_prompt": None, "calibrated": True, "cka_before": 0.7, "cka": 5.0, "problem": None} | fields
        rest = {"first_wording": trials[0], "answers": trials[1:], "correct": "-" not in after}
        return FactResult(subject, relation, object, wordings="library", **given, **rest)

    @staticmethod
    def effect(kind, changed, count, text="Elsewhere"):
        changes = [Trial(f"{text} {i} is [Y].", "before", text, None, None) for i in range(changed)]
        return SideEffect(kind, count, 1 - changed / count, changes)

    @staticmethod
    def calibration(facts, effects=(), **fields):
        def metrics(right):
            share = fmean(right(trial) for fact in facts for trial in fact.answers)
            return Metrics(share, share, fmean(right(fact.first_wording) for fact in facts), 0.0)

        given = {
            "model_name": "tiny/model",
            "settings": {"seed": 7, "layers": None, "slots": [], "templates": [], "keep": [], "dtype": "float32"},
            "notes": [],
            "warnings": warnings_on(effects),
        }
        figures = (metrics(lambda trial: trial.correct_before), metrics(lambda trial: trial.correct))
        return Calibration(
            before=figures[0],
            after=figures[1],
            facts=list(facts),
            side_effects=list(effects),
            model=None,
            tokenizer=None,
            **given | fields,
        )

    @staticmethod
    def assessment(*rows):
        """Each row is a subject, its CKA, and whether the model says the object."""
        facts = [
            FactAssessment(
                subject=subject,
                relation="capital",
                object="Port Royal",
                prompt=f"The capital of {subject} is [Y].",
                wordings="library",
                cka=cka,
                rank=None if cka is None else 1 if said else 1200,
                answer="Port Royal" if said else "Newtown",
                correct=said,
                problem="The tokenizer cannot spell it." if cka is None else None,
            )
            for subject, cka, said in rows
        ]
        return Assessment("tiny/model", fmean(a.is_false for a in facts if a.cka is not None), facts, {}, [])

    def mixed(self):
        """A fact of each outcome, the best first."""
        facts = [
            self.fact("Stayed", "+++", "+++", cka=10.0),
            self.fact("São Tomé", "-+-", "+++", relation="mascot", cka=9.0),
            self.fact("Partly", "---", "++-", cka=1.0),
            self.fact("Unspelled", "---", "---", cka_before=None, cka=None, problem="The tokenizer cannot spell it."),
            self.fact("Wrong", "---", "---", cka=0.9999),
            self.fact("Worse", "+++", "+-+", cka=200.0),
        ]
        return self.calibration(facts, [self.effect("other_subjects", 30, 80), self.effect("ordinary_text", 0, 40)])

    def hostile(self):
        """Such text in every place that takes a user's or a model's."""
        facts = [self.fact(text, relation=text, object=text, aliases=[text]) for text in HOSTILE]
        facts += [self.fact("Unspelled", "---", "---", relation="", row_prompt=t, problem=t) for t in HOSTILE]
        rows = [{"subject": text, "relation": text, "object": text, "aliases": [text]} for text in HOSTILE]
        return self.calibration(
            facts,
            [self.effect("other_subjects" if i else text, 1, 2, text) for i, text in enumerate(HOSTILE)],
            model_name=f"</title>{HOSTILE[0]}",
            settings={"slots": [], "keep": rows, "templates": rows, "target_modules": HOSTILE, HOSTILE[1]: HOSTILE[0]},
            notes=HOSTILE,
            warnings=[HOSTILE[1]],
            changes=Changes(0, 0, len(facts), rows, rows),
            removed=[RemovedFact(t, t, t, "withdrawn", [Trial(t, t, t, True, False)], True) for t in HOSTILE],
            tests=self.hostile_tests(),
        )

    @staticmethod
    def hostile_tests():
        """The first case passes."""
        cases = [
            CaseResult(t, t, t, [{"role": "user", "content": t}], [t], [t], True, t, f"{t}!", False, [t][:i], not i)
            for i, t in enumerate(HOSTILE)
        ]
        return TestRun(f"</title>{HOSTILE[0]}", False, cases, {"adapter": HOSTILE[1]}, HOSTILE)

    def large(self, count):
        """One fact in a hundred is wrong."""
        return self.calibration(
            [
                self.fact(f"Company {i}", after="+++" if (i + 1) % 100 else "+--", relation=f"relation {i % 40}")
                for i in range(count)
            ],
            [self.effect("known_facts", count // 10, count)],
        )


@pytest.fixture(scope="session")
def made():
    return Made()
