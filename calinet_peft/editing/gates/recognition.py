"""Find the built-in relation that a row's prompt asks about, so that one prompt is taught in all its wordings."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from torch.nn import functional

from calinet_peft.editing.data import seeded
from calinet_peft.editing.profiling.profile import Profile
from calinet_peft.editing.requests import Edit, Question, relations_worded
from calinet_peft.facts.kinds import contradicts
from calinet_peft.facts.library import built_in_relations
from calinet_peft.facts.phrasing import draw_name
from calinet_peft.facts.relation import Phrases
from calinet_peft.facts.template import SUBJECT
from calinet_peft.runtime.processes import by_main

NAMES = 4  # other subjects that the prompt is read with


def recognise(profile: Profile, edits: Sequence[Edit]) -> dict[str, Question]:
    """Each edit's question, by its id. Two edits of one subject are never given the same relation."""
    unnamed = [edit for edit in edits if edit.question.unnamed and SUBJECT in str(edit.question.own[0])]
    found = _candidates(profile, unnamed)
    candidates = by_main(lambda: found)
    questions = {edit.id: edit.question for edit in edits}
    taken = {(edit.subject, edit.question.relation) for edit in edits}
    for edit, numbers in zip(unnamed, candidates, strict=True):
        relations = (built_in_relations()[number] for number in numbers)
        relation = next((relation for relation in relations if not contradicts(relation, edit.objects)), None)
        if relation and (edit.subject, relation.name) not in taken:
            questions[edit.id] = edit.question.read_as(relation)
            taken.add((edit.subject, relation.name))
    sharing = Counter((edit.subject, questions[edit.id].relation) for edit in edits)
    for edit in edits:  # "What is the capital of [X]?" and "What was…" differ in their prompts alone
        question = questions[edit.id]
        if question.has_prompt and question.relation and sharing[edit.subject, question.relation] > 1:
            questions[edit.id] = replace(question, relation="", phrases=Phrases(templates=question.own))
    return questions


def _candidates(profile: Profile, edits: Sequence[Edit]) -> list[list[int]]:
    """For each edit, the relation that has its very wording, and then those whose blanks are like its own."""
    sampler, scorer, mentions = profile.sampler, profile.sampler.scorer, []
    for edit in edits:
        template, rng = edit.question.own[0], seeded("recognise")
        names = [edit.subject] * NAMES + [draw_name(rng) for _ in range(NAMES)]
        mentions.append([m for name in names[NAMES - 1 :] if (m := sampler.mention(template, name))])
    flat = [mention for some in mentions for mention in some]
    forms = [sampler.form_of(edit.question.own[0]) for edit, some in zip(edits, mentions, strict=True) for _ in some]
    states = profile.stand_in.read(flat, [scorer.blank(mention.example)[:1] for mention in flat], forms)

    means = cache(lambda form: profile.questions[form].means())
    found = []
    for edit, own in zip(edits, states.split(list(map(len, mentions))), strict=True):
        template = edit.question.own[0]
        if not len(own):  # it is too long to be read
            found.append(relations_worded(template))
            continue
        form = sampler.form_of(template)
        whitened = profile.questions[form].whitening(own)[:, :-1] - means(form)[-1]
        cosines = functional.cosine_similarity(means(form)[:-1] - means(form)[-1], whitened[0] + whitened.mean(0))
        alike = [
            number
            for number in cosines.argsort(descending=True).tolist()
            if cosines[number] > profile.config.recognition
        ]
        found.append([*relations_worded(template), *alike])
    return found
