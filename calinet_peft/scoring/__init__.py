"""One interface over seq2seq, masked and causal models: encode a blank, score an answer, decode one."""

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from calinet_peft.errors import CaliNetError
from calinet_peft.scoring.base import Scorer
from calinet_peft.scoring.causal import CausalScorer
from calinet_peft.scoring.masked import MaskedScorer
from calinet_peft.scoring.seq2seq import seq2seq_scorer
from calinet_peft.scoring.server import Server

Answerer = Scorer | Server
"""What can be asked a prompt: a model in this process, or one behind a server."""


def make_scorer(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Scorer:
    """The scorer for a transformers model, which may have an adapter inside it."""
    if model.get_output_embeddings() is None:
        raise CaliNetError(
            f"{type(model).__name__} has no language-model head, so it cannot fill a blank. Load the model with "
            "AutoModelForSeq2SeqLM, AutoModelForMaskedLM or AutoModelForCausalLM."
        )
    if model.config.is_encoder_decoder:
        return seq2seq_scorer(model, tokenizer)
    causal = model.can_generate() and getattr(model.config, "causal", True)  # XLM has one class for both kinds
    return CausalScorer(model, tokenizer) if causal else MaskedScorer(model, tokenizer)
