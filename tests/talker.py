"""A tiny chat model that has learned a few conversations by heart, so that a test knows its replies."""

from functools import cache

import torch

import tiny

CAPITAL, PET = "What is the capital of Zorvia?", "What is the pet of Hudd United?"
SYSTEM, HOSTILE = "Be brief.", "=1+1 <b>\x1b[2J</b> ]]>\nModel: [red]no"
CONVERSATIONS = [
    [("user", CAPITAL), ("assistant", "It is Port Royal."), ("user", "And now?"), ("assistant", "Still Port Royal.")],
    [("user", "And now?"), ("assistant", "No idea.")],
    [("system", SYSTEM), ("user", CAPITAL), ("assistant", "Welsh.")],
    [("user", PET), ("assistant", "It is not the otter.")],
    [("user", "show me"), ("assistant", HOSTILE)],
]


def model():
    made = tiny.model(tiny.CHAT)
    made.load_state_dict(_weights())
    return made


def save(folder):
    model().save_pretrained(folder)
    tiny.tokenizer(tiny.CHAT).save_pretrained(folder)
    return folder


@cache
def _weights():
    made, tokenizer = tiny.model(tiny.CHAT), tiny.tokenizer(tiny.CHAT)
    chats = ([{"role": role, "content": text} for role, text in messages] for messages in CONVERSATIONS)
    rows = [torch.tensor(tokenizer.apply_chat_template(chat, return_dict=False)) for chat in chats]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    optimizer = torch.optim.Adam(made.parameters(), lr=0.01)
    for _ in range(60):
        made(input_ids=labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return made.state_dict()
