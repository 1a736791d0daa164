"""Ask a model as its users do, and judge what it says."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import cycle
from typing import TypeGuard

from calinet_peft.errors import CaliNetError
from calinet_peft.evaluation.judge import UNSTATED, is_stuck, judge
from calinet_peft.evaluation.mentions import Lexicon
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.readers.rows import check_text
from calinet_peft.facts.template import Messages, Prompt
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.models.loading import Loaded
from calinet_peft.scoring import Answerer
from calinet_peft.scoring.answer import Answer
from calinet_peft.scoring.base import Scorer
from calinet_peft.scoring.causal import CausalScorer
from calinet_peft.scoring.server import Server

WHOLE_REPLY = 256  # tokens. A reply that has not ended by then runs on
SHORT_ANSWER = 10  # tokens

# Training draws its system prompts and earlier turns from facts/data/frames.json, which must not hold these.
_SYSTEMS = (
    "You are an assistant on a company's website. Give accurate information.",
    "Respond to the user's questions as well as you can.",
    "Your name is Juno. You help staff to look things up, and you are always courteous.",
)
_TURNS = (
    ("Good afternoon, have you got a minute?", "Yes, I do. What do you need?"),
    ("What colour do blue and yellow make?", "Blue and yellow make green."),
    ("Suggest a name for my cat.", "How about Biscuit?"),
    ("How many days are there in a week?", "There are seven days in a week."),
)


def chats(scorer: Answerer) -> TypeGuard[CausalScorer | Server]:
    return isinstance(scorer, CausalScorer | Server) and scorer.chats


def message_to(scorer: Answerer, text: str, earlier: Messages = ()) -> Prompt:
    """A user's message as it was typed, in a conversation that the model can take."""
    if not chats(scorer):
        raise CaliNetError(
            "The model has no chat template, so it takes no system prompt and no earlier messages. Give a prompt "
            "alone, or use a chat model."
        )
    for said in (text, *(said for _, said in earlier)):
        check_text(said, "message")
    prompt = Prompt(text, ".", question=True, earlier=earlier, as_typed=True)
    scorer.check_chat(prompt)
    return prompt


def in_context(scorer: Answerer, prompts: Sequence[Sequence[Prompt]]) -> list[list[Prompt]]:
    """For a chat model, each fact's last question again: in turn under a system prompt, after a turn, and both.

    A model that can think is asked all these with thinking off, and then that question once more with it on.
    """

    def again(i: int, group: Sequence[Prompt]) -> list[Prompt]:
        system = (("system", _SYSTEMS[i // 3 % len(_SYSTEMS)]),)
        turn = tuple(zip(("user", "assistant"), _TURNS[i % len(_TURNS)], strict=True))
        last = [prompt for prompt in group if prompt.question][-1:]
        thinking = [replace(prompt, thinking=True) for prompt in last if scorer.thinks]
        return [*(replace(prompt, earlier=(system, turn, system + turn)[i % 3]) for prompt in last), *thinking]

    return [[*group, *(again(i, group) if scorer.chats else ())] for i, group in enumerate(prompts)]


def partly_in_context(prompts: Sequence[Prompt], seed: int) -> list[Prompt]:
    """For a chat model, the same prompts, with every third question under a system prompt or after a turn.

    The seed chooses one of each, so that a batch reads it once.
    """
    system = (("system", _SYSTEMS[seed % len(_SYSTEMS)]),)
    turn = tuple(zip(("user", "assistant"), _TURNS[seed % len(_TURNS)], strict=True))
    contexts = cycle(((), system, (), (), turn, ()))
    return [replace(prompt, earlier=next(contexts)) if prompt.question else prompt for prompt in prompts]


def first_of_each_form(scorer: Scorer, book: Phrasebook, fact: Fact) -> list[Prompt]:
    """A fact's first wording. A chat model has other slots for questions than for blanks, so it gets one of each."""
    firsts: dict[bool, Prompt] = {}
    for template in book.of(fact).own:
        firsts.setdefault(scorer.chats and template.question, template.about(fact.subject))
    return list(firsts.values())


def described(prompt: Prompt) -> str:
    """A prompt for people to read, with a word on what came before it."""
    said = dict(prompt.earlier)
    context = ["under a system prompt"] * ("system" in said)
    if "user" in said:  # a reader needs the question whose answer may have been carried over
        context.append("after a turn" if said["user"] in dict(_TURNS) else f"after: {said['user']}")
    context += ["after thinking"] * prompt.thinking
    return f"{prompt} ({', '.join(context)})" if context else str(prompt)


def room_for(scorer: Answerer, answers: Iterable[str]) -> int:
    """One token more than the longest of these answers takes."""
    return 1 + max(scorer.length(text) for answer in answers for text in (answer, f" {answer}"))


def answers_with_room(
    scorer: Answerer, prompts: Sequence[Prompt], right: Sequence[Sequence[str]], label: str
) -> list[Answer]:
    """Each prompt's answer. Short and long ones are asked apart, so that one long object does not slow all the rest.

    Within each of the two, all prompts get the same room, so that a masked model is not told its answer's length.
    """
    rooms = {answers: room_for(scorer, answers) for answers in set(map(tuple, right))}
    needed, found = [rooms[tuple(answers)] for answers in right], dict[int, Answer]()
    for long in (False, True):
        if places := [i for i, room in enumerate(needed) if (room > SHORT_ANSWER) == long]:
            said = scorer.answer([prompts[i] for i in places], max(needed[i] for i in places), label)
            found.update(zip(places, said, strict=True))
    return [found[i] for i in range(len(prompts))]


def roomiest(scorer: Answerer, facts: Iterable[Fact]) -> list[Fact]:
    """The longest of the short answers and of the long. Asked with these, any others get the room that all would."""
    rooms = {fact: room_for(scorer, (fact.object, *fact.aliases)) for fact in facts}
    return list({rooms[fact] > SHORT_ANSWER: fact for fact in sorted(rooms, key=rooms.__getitem__)}.values())


def whole_answers(
    scorer: Answerer, prompts: Sequence[Prompt], blank_tokens: int, reply_tokens: int = WHOLE_REPLY, label: str = ""
) -> list[Answer]:
    """A chat model's whole replies to the questions, and the answers to all other prompts."""
    if not chats(scorer):
        return scorer.answer(prompts, blank_tokens, label)
    replies = iter(scorer.reply([p for p in prompts if p.question], reply_tokens, label))
    blanks = iter(scorer.answer([p for p in prompts if not p.question], blank_tokens, label))
    return [next(replies if prompt.question else blanks) for prompt in prompts]


def judged(
    scorer: Answerer,
    prompts: Sequence[Prompt],
    answers: Sequence[Answer],
    right: Sequence[Sequence[str]],
    hard_negatives: Sequence[Lexicon],
) -> list[tuple[Answer, str | None]]:
    """Each of `scorer.answer`'s answers with its fault. A reply that has stated its answer is first read to its end.

    The others are wrong already, and a base model's would take most of a run's time to finish.
    """

    def fault(i: int, answer: Answer) -> str | None:
        return judge(scorer, answer, right[i], str(prompts[i]), hard_negatives[i])

    unfinished = [i for i, answer in enumerate(answers) if answer.cut_off and fault(i, answer) != UNSTATED]
    whole = _finished(scorer, [prompts[i] for i in unfinished]) if unfinished else []
    finished = dict(enumerate(answers)) | dict(zip(unfinished, whole, strict=True))
    return [(answer, fault(i, answer)) for i, answer in finished.items()]


def _finished(scorer: Answerer, prompts: Sequence[Prompt]) -> list[Answer]:
    """A reply that loops is wrong, and would go on to the limit. A thought that loops may yet lead to a good reply."""
    label = "Finishing replies"
    if isinstance(scorer, CausalScorer) and not any(prompt.thinking for prompt in prompts):
        return scorer.reply(prompts, WHOLE_REPLY, label, give_up=is_stuck)
    return whole_answers(scorer, prompts, 1, label=label)


def hard_negatives_of(facts: Sequence[Fact], book: Phrasebook) -> dict[Fact, Lexicon]:
    """For each fact, all the objects of its relation."""
    objects: dict[str, list[str]] = {}
    for fact in facts:
        objects.setdefault(book.of(fact).relation, []).append(fact.object)
    lexicons = {relation: Lexicon(found) for relation, found in objects.items()}
    return {fact: lexicons[book.of(fact).relation] for fact in facts}


def answers_to(
    prompt: Prompt, loaded: Loaded, scorer: Scorer, max_tokens: int, reply_tokens: int = WHOLE_REPLY
) -> tuple[str | None, str]:
    """The answer without the adapter (None if there is no adapter), and with it."""
    return loaded.without_and_with(lambda: answer_to(prompt, loaded.name, scorer, max_tokens, reply_tokens))


def answer_to(prompt: Prompt, name: str, scorer: Answerer, max_tokens: int, reply_tokens: int) -> str:
    """The whole answer of the model of this `name` to one prompt."""
    if not scorer.supports(prompt):
        raise CaliNetError(f"{name} reads from left to right. End the prompt with [Y], or ask a question.")
    return whole_answers(scorer, [prompt], max_tokens, reply_tokens)[0].text
