"""Write Ollama's Modelfile for a GGUF file.

Ollama's chat templates are in Go, and for one in Jinja it guesses the nearest that it knows, which loses such things as
a default system prompt. So the text around each kind of message is cut out of conversations that the model's own
template has rendered.
"""

import json
import re
from collections.abc import Sequence

from jinja2 import TemplateError

from calinet_peft.errors import CaliNetError
from calinet_peft.scoring.base import Scorer
from calinet_peft.scoring.causal import CausalScorer

_MESSAGE = "CALINETTURN"
_IS_LAST = "eq (len (slice $.Messages $i)) 1"
_GREEDY = ("PARAMETER temperature 0", "PARAMETER repeat_penalty 1")


def instructions(scorer: Scorer) -> list[str]:
    """Those that make Ollama ask the model as its facts were checked."""
    if not (isinstance(scorer, CausalScorer) and scorer.chats):
        return ['TEMPLATE """{{ .Prompt }}"""', *_GREEDY]
    stop = scorer.tokens.tokenizer.decode(scorer.end_of_turn)
    stops = [f'PARAMETER stop "{stop}"'] if re.fullmatch(r'[^\s"]+', stop) else []
    return [f'TEMPLATE """{_template(scorer)}"""', *stops, *_GREEDY]


def modelfile(file_name: str, settings: Sequence[str], licences: Sequence[str]) -> str:
    """For a file that lies beside it. Nothing can escape three quotes in a Modelfile, so a licence loses them."""
    quoted = (re.sub('"{3,}', "'''", text.strip()) for text in licences)
    return "\n".join([f'FROM "./{file_name}"', *settings, *(f'LICENSE """{text}\n"""' for text in quoted)]) + "\n"


def _template(scorer: CausalScorer) -> str:
    def around(*roles: str) -> list[str]:
        text = scorer.template.render(tuple((role, _MESSAGE) for role in roles))
        opening = scorer.tokens.tokenizer.decode(scorer.tokens.opening)  # which Ollama's tokenizer adds too
        return [
            f"{{{{ {json.dumps(piece, ensure_ascii=False)} }}}}" for piece in text.removeprefix(opening).split(_MESSAGE)
        ]

    try:
        head, before_reply, after_reply, tail = around("user", "assistant", "user")
    except (TemplateError, ValueError):
        raise CaliNetError(
            "The model's chat template refuses earlier turns or leaves them out, so no Modelfile can be made from it. "
            "Merge into a folder, and convert that with llama.cpp."
        ) from None
    try:
        before_system, after_system, _ = around("system", "user")
        head = f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{head}{{{{ end }}}}"
    except (TemplateError, ValueError):  # the template refuses a system prompt, or leaves it out
        pass
    lines = [
        head,
        "{{- range $i, $_ := .Messages }}",
        '{{- if eq .Role "user" }}{{ .Content }}',
        f"{{{{- if {_IS_LAST} }}}}{tail}{{{{ else }}}}{before_reply}{{{{ end }}}}",
        '{{- else if eq .Role "assistant" }}{{ .Content }}',
        f"{{{{- if not ({_IS_LAST}) }}}}{after_reply}{{{{ end }}}}",
        "{{- end }}",
        "{{- end }}",
    ]
    return "\n".join(lines)
