"""A model behind an OpenAI-compatible server. It answers as a scorer does, but gives no probabilities."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import PurePath
from typing import Any, Self
from urllib.parse import urlsplit

from calinet_peft.errors import CaliNetError, install_hint
from calinet_peft.facts.template import Prompt
from calinet_peft.runtime.progress import progress_bar
from calinet_peft.scoring.answer import Answer
from calinet_peft.scoring.causal import REPLY_TOKENS
from calinet_peft.scoring.chat_template import THINKING_TOKENS, after_thinking

KEY = "CALINET_API_KEY"  # not OPENAI_API_KEY, which would go to whichever server is named
SECONDS_TO_CONNECT, SECONDS_TO_REPLY, RETRIES = 5.0, 300.0, 3
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_BARE_WORD_TOKENS = 4  # a word takes no more, with an opening token. Any chat template adds more than that


class _RefusedError(CaliNetError):
    """The server answered with an error."""

    status: int

    @property
    def is_garbled(self) -> bool:
        """llama-server answers so when a damaged model writes bytes that are no text."""
        return self.status == 500 and "Failed to parse input" in str(self)


class Server:
    """Asks one model of a server, greedily. Close it, or use it in a `with` block.

    Args:
        model: A name that the server lists.
        key: By default, the one in the environment.
        chats: Whether questions go to it as chat messages.
        thinks: Whether to switch its thinking on and off, which not every server allows. If not, the server decides.
        retries: Whether a request that fails in a way that may pass is sent again.
    """

    def __init__(
        self,
        url: str,
        model: str,
        key: str | None = None,
        chats: bool = True,
        thinks: bool = False,
        retries: bool = True,
    ) -> None:
        self.url, self.chats, self.thinks, self._has_thought = _base_url(url), chats, thinks, False
        self._key = (key or os.environ.get(KEY, "")).strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise CaliNetError(f"{KEY} holds characters that no key has. Set it to the key alone.")
        self._client = _client(self.url, self._key, RETRIES * retries)
        try:
            self.name = self._listed(model)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()

    @cached_property
    def continues(self) -> bool:
        """Whether it continues a text as it is. Some servers only chat, and Ollama wraps every text in its template."""
        try:
            with self._asking():
                usage = self._completion("a", 1).get("usage")
                return not usage or usage["prompt_tokens"] <= _BARE_WORD_TOKENS
        except _RefusedError as refusal:
            if refusal.is_garbled or refusal.status in (400, 404, 405, 501):
                return refusal.is_garbled
            raise

    def supports(self, prompt: Prompt) -> bool:
        """Whether a model that reads from left to right can use this wording."""
        return prompt.ends_in_blank and bool(prompt.before.strip())

    def takes(self, prompt: Prompt) -> bool:
        """Whether this server can be asked it, too."""
        return self.supports(prompt) and ((prompt.question and self.chats) or self.continues)

    def length(self, text: str) -> int:
        """The most tokens that a text can take, since the server's tokenizer is unknown."""
        return len(text.encode())

    def room(self, prompt: Prompt) -> int:
        """The size of its context is unknown. It refuses or shortens what is too long."""
        return sys.maxsize

    def check_chat(self, prompt: Prompt) -> None:
        """Only the server can tell, when it is asked."""

    def says(self, answer: Answer, expected: str) -> bool:
        return answer.equals(expected)

    def answer(self, prompts: Sequence[Prompt], max_tokens: int, label: str = "") -> list[Answer]:
        """Each prompt's answer, allowing for `max_tokens` tokens of it."""

        def one(prompt: Prompt) -> Answer:
            if prompt.question and self.chats:
                return self._chat(prompt, max(REPLY_TOKENS, self.length(prompt.lead)) + max_tokens + 1, None)
            return self._continue(prompt, max_tokens + 1)

        return _each(one, prompts, label)

    def reply(
        self, prompts: Sequence[Prompt], max_tokens: int, label: str = "", stream: Callable[[str], None] | None = None
    ) -> list[Answer]:
        """Whole chat replies. `stream` gets one prompt's text as it grows."""
        return _each(lambda prompt: self._chat(prompt, max_tokens, stream), prompts, label)

    def _continue(self, prompt: Prompt, max_tokens: int) -> Answer:
        if not self.continues:
            raise CaliNetError(
                f"The server at {self.url} takes only chat messages, so it cannot continue {str(prompt)[:60]!r}. "
                "Write that as a question, or serve the model with llama-server."
            )
        with self._asking():
            choice = self._completion(prompt.before.rstrip(), max_tokens)["choices"][0]
            return Answer(choice["text"] + ("" if choice.get("finish_reason") == "length" else "\n"), runs_on=True)

    def _completion(self, text: str, max_tokens: int) -> Any:
        """The client's own method for this is deprecated, since OpenAI's models have left it. Others have not."""
        return self._client.post("/completions", body={"prompt": text, **self._greedy(max_tokens)}, cast_to=object)

    def _chat(self, prompt: Prompt, max_tokens: int, stream: Callable[[str], None] | None) -> Answer:
        """Once the model has been seen to think, every reply gets room for that."""
        had_room, text, ending = prompt.thinking or self._has_thought, "", None
        for part, finish in self._parts(prompt, max_tokens + THINKING_TOKENS * had_room, stream is not None):
            text, ending = text + part, finish or ending
            if stream is not None:
                stream(after_thinking(text))
        reply = after_thinking(text)
        self._has_thought |= reply.strip() != text.strip()
        if ending == "length" and self._has_thought and not had_room:
            return self._chat(prompt, max_tokens, stream)
        return Answer(reply, is_reply=True, cut_off=ending == "length")

    def _parts(self, prompt: Prompt, max_tokens: int, streamed: bool) -> Iterator[tuple[str, str | None]]:
        """The pieces of a reply, each with the reason why it is the last, if it is."""
        turns = [{"role": role, "content": text} for role, text in (*prompt.earlier, ("user", prompt.before.rstrip()))]
        options = self._greedy(max_tokens)
        if self.thinks:
            options["extra_body"] = {"chat_template_kwargs": {"enable_thinking": prompt.thinking}}
        with self._asking():
            response = self._client.chat.completions.create(messages=turns, stream=streamed, **options)
            try:
                for choice in (c for chunk in response for c in chunk.choices) if streamed else [response.choices[0]]:
                    said = choice.delta if streamed else choice.message
                    self._has_thought |= any(getattr(said, name, None) for name in ("reasoning_content", "reasoning"))
                    yield said.content or "", choice.finish_reason
            finally:
                if streamed:
                    response.close()  # or the server would write on after Ctrl-C

    def _greedy(self, max_tokens: int) -> dict[str, Any]:
        return {"model": self.name, "max_tokens": max_tokens, "temperature": 0}

    def _listed(self, model: str) -> str:
        """llama-server answers to any name, so a wrong one would pass for the model that was meant."""
        with self._asking():
            names = [str(each.id) for each in self._client.models.list().data or ()]
        if found := [name for name in (model, f"{model}:latest", PurePath(model).name) if name in names]:
            return found[0]
        raise CaliNetError(
            f"The server at {self.url} has no model called {model!r}. Give one of those that it lists: "
            f"{', '.join(names[:10]) or 'none'}."
        )

    @contextmanager
    def _asking(self) -> Iterator[None]:
        import openai

        try:
            yield
        except openai.APITimeoutError:
            raise self._failure("did not answer in time", "Check that it is not overloaded, and try again.") from None
        except openai.APIConnectionError as error:
            remedy = "Check the address, and that the server is running."
            raise self._failure(f"could not be reached ({error.__cause__ or error})", remedy) from None
        except openai.APIStatusError as error:
            told = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
            remedies = dict.fromkeys((401, 403), f"Set {KEY} to a key that it accepts.")
            remedies |= dict.fromkeys((301, 302, 307, 308), "Give the address that it redirects to, if you trust it.")
            remedies[404] = "Give the address of its OpenAI-compatible API, which usually ends in /v1."
            problem = f"answered {error.status_code} ({' '.join(str(told or 'no reason given').split())})"
            refusal = _RefusedError(*self._failure(problem, remedies.get(error.status_code, "See its log.")).args)
            refusal.status = error.status_code
            raise refusal from None
        except Exception as error:  # the client passes on a broken stream, and any reply that has another shape
            problem = f"gave no reply in OpenAI's format ({type(error).__name__}: {error})"
            raise self._failure(problem, "Check the address, which usually ends in /v1, and its log.") from None

    def _failure(self, problem: str, remedy: str) -> CaliNetError:
        problem = problem.replace(self._key, "…") if self._key else problem  # a refusal may quote the key
        return CaliNetError(f"The server at {self.url} {problem[:300]}. {remedy}")


def _each(ask: Callable[[Prompt], Answer], prompts: Sequence[Prompt], label: str) -> list[Answer]:
    """One request at a time, since a server's rounding depends on what else is in its batch."""
    answers = []
    with progress_bar(label, len(prompts)) as bar:
        for prompt in prompts:
            try:
                answers.append(ask(prompt))
            except _RefusedError as refusal:
                if not refusal.is_garbled:
                    raise
                answers.append(Answer("\ufffd"))  # a wrong answer, and no reason to stop asking
            bar.update()
    return answers


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or "@" in parts.netloc or parts.query or parts.fragment:  # these may be secret, so it is not quoted
        raise CaliNetError(
            f"The endpoint is not a plain http or https address. Give one such as http://localhost:8080/v1, and put "
            f"any key in {KEY}."
        )
    return parts._replace(path=parts.path.rstrip("/") or "/v1").geturl()


def _client(url: str, key: str, retries: int) -> Any:
    """It sends prompts to this address alone: it follows no redirect, and takes no proxy to this machine."""
    try:
        import openai
    except ImportError:
        raise CaliNetError(f"Talking to a server needs the package openai. {install_hint('serve')}") from None
    headers: dict[str, Any] = dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.omit)
    return openai.OpenAI(
        base_url=url,
        api_key=key or "none",  # without one, the client would take OpenAI's from the environment
        default_headers=headers | {"Authorization": f"Bearer {key or 'none'}"},
        timeout=openai.Timeout(SECONDS_TO_REPLY, connect=SECONDS_TO_CONNECT),
        max_retries=retries,
        http_client=openai.DefaultHttpxClient(
            follow_redirects=False, trust_env=urlsplit(url).hostname not in _LOOPBACK
        ),
    )
