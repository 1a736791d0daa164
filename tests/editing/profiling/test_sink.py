import torch

import tiny
from calinet_peft.editing.activations import read_states
from calinet_peft.editing.profiling.sink import find_sinks, silenced
from calinet_peft.editing.slots import GATE, Group, heights, steps
from calinet_peft.scoring import make_scorer
from calinet_peft.tuner.ffn import find_ffns


def test_a_step_that_is_open_on_the_first_token_is_shut_there_and_then_left_alone():
    scorer = make_scorer(tiny.model("llama", depth=tiny.DEEP), tiny.tokenizer("llama"))
    ffn = find_ffns(scorer.model)[1]
    example = scorer.passage(scorer.tokens.of("The capital of Zorvia is"), None)
    first = read_states(scorer, [ffn], [example], [[0]])[0].float()
    key = torch.nn.functional.pad(first / first.square().sum(), (0, 1))
    group = Group(ffn.name, "fact", steps(ffn, key, (0.4, 0.6), -0.2 * key[0], first), ["Zorvia"])

    sinks = find_sinks(scorer, [ffn])
    shut = silenced(group, sinks)
    assert heights(group, torch.relu, first).abs() > 0.03
    assert heights(shut, torch.relu, first).abs() < 1e-3
    assert torch.equal(silenced(shut, sinks).weights[GATE], shut.weights[GATE])
