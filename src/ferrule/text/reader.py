"""A reply's tokens to its reasoning, text and tool calls, as they come."""

import re
from collections.abc import Sequence

from ferrule.text.calls import Calls
from ferrule.text.dialects import CHANNELS, THINK, Notation
from ferrule.text.form import Form
from ferrule.text.scanner import SPACE, Finished, Reading, Scanner, Sink
from ferrule.text.signs import Signs
from ferrule.text.stream import Stops, TextStream
from ferrule.text.tokenizer import Tokenizer
from ferrule.text.tools import ToolCallDelta

_RECIPIENT = re.compile(r"to=(?:functions\.)?([A-Za-z0-9_./:-]+)")


class Reader:
    """For a reply that is only text."""

    def __init__(self, stream: TextStream) -> None:
        self.stops = stream.stops
        self.reasoning_tokens = 0
        self._stream = stream
        self._answered = self._reasoned = ""
        self._deltas: list[ToolCallDelta] = []

    @property
    def done(self) -> bool:
        return self._stream.stopped

    @property
    def called(self) -> bool:
        """Whether the reply has calls, all of them whole."""
        return False

    def push(self, token: int) -> None:
        self._answered += self._stream.push(token)

    def finish(self) -> None:
        self._answered += self._stream.flush()

    def take(self) -> tuple[str, str, list[ToolCallDelta]]:
        """The text, reasoning and parts of calls that have become certain since the last time."""
        said = self._answered, self._reasoned, ToolCallDelta.joined(self._deltas) if self._deltas else []
        self._answered, self._reasoned, self._deltas = "", "", []
        return said


class _Trimmed:
    """Passes text on, but holds back white space until more text follows it."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._held = sink, list[str]()

    def __call__(self, text: str) -> None:
        if kept := text.rstrip():
            self._sink(self.take() + kept)
        self._held.append(text[len(kept) :])

    def take(self) -> str:
        held, self._held = "".join(self._held), []
        return held


class ChatReader(Reader):
    """Stop strings end the answer, and mean nothing in reasoning or calls. What fails to be a call stays text."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], form: Form) -> None:
        self._form, self._scanner, self._signs = form, Scanner(), Signs(tokenizer.controls)
        for markup in vars(form.reasoning).values() if form.reasoning else ():
            self._signs.of(markup, shown=False)
        self._calls = Calls(self._scanner, self._signs, form, self._call)
        stops = Stops(stop)
        controls = [text for text in stops.strings if text in tokenizer.controls.ids]
        continues = form.place in ("answer", "within reasoning")
        super().__init__(TextStream(tokenizer, controls, continues=continues, signs=self._signs.of_tokens))
        self.stops = stops
        self._thinking, self._done = form.thinking, False
        self._reading = self._channels() if form.reasoning is CHANNELS else self._reply()

    @property
    def done(self) -> bool:
        return self._done or self._stream.stopped

    @property
    def called(self) -> bool:
        return self._calls.whole

    def push(self, token: int) -> None:
        thinking = self._thinking
        self._read(self._stream.push(token))
        self.reasoning_tokens += thinking or self._thinking

    def finish(self) -> None:
        self._scanner.ended = True
        self._read(self._stream.flush())
        self._answered += self.stops.flush()
        self.stops.matched = self.stops.matched or self._stream.stops.matched

    def _read(self, text: str) -> None:
        self._scanner.ahead += text
        try:
            next(self._reading, None)
        except Finished:
            self._done = True

    def _text(self, text: str) -> None:
        self._answered += self.stops.release(self._signs.spelled(text))
        if self.stops.matched is not None:
            raise Finished

    def _reasoning(self, text: str) -> None:
        self._reasoned += self._signs.spelled(text)

    def _call(self, delta: ToolCallDelta) -> None:
        if delta.name:
            self._answered += self.stops.flush()
        self._deltas.append(delta)

    def _reply(self) -> Reading[None]:
        scanner, form, thinking = self._scanner, self._form, self._form.thinking
        if form.reasoning and form.place == "start" and (form.thinks or not form.enforced):
            space = yield from scanner.run(SPACE)
            if not (thinking := (yield from scanner.take(self._signs.of(form.reasoning.opening)))):
                scanner.put_back(space)
        if form.reasoning and thinking:
            yield from self._thought(form.reasoning.closing, fresh=form.place != "within reasoning")
            for letter in form.reasoning.gap:
                yield from scanner.take(letter)
        yield from self._answer()

    def _thought(self, closing: str, *, fresh: bool) -> Reading[None]:
        self._thinking = True
        if fresh:
            yield from self._scanner.run(SPACE)
        yield from self._scanner.until([self._signs.of(closing)], _Trimmed(self._reasoning))
        self._thinking = False

    def _answer(self) -> Reading[None]:
        scanner, form, dialect, calls = self._scanner, self._form, self._form.dialect, self._calls
        openings = [calls.opening] if form.toolbox.tools else []
        if openings and form.place != "answer" and (dialect.usually_bare if form.enforced else dialect.bare):
            scanner.put_back((yield from calls.read(opened=False)) or "")
        if form.structured and not (openings and (yield from scanner.sees(calls.opening))):
            openings = []  # a string in the answer may quote any markup
        if openings and dialect.notation is Notation.TAGS and not form.enforced:
            openings.append(dialect.before.strip())  # these models often forget the outer tag
        # `<think>` may be what the answer is about. The others' markers mean nothing else.
        again = form.reasoning if form.reasoning is not THINK and not form.enforced else None
        markers = [*openings, self._signs.of(again.opening)] if again else openings
        text = _Trimmed(self._text)
        while marker := (yield from scanner.until(markers, text if openings else self._text)):
            if again and marker not in openings:
                yield from self._thought(again.closing, fresh=True)
                continue
            space, before, opened = text.take(), calls.count, marker == calls.opening
            scanner.put_back("" if opened else marker)
            if (rest := (yield from calls.read(opened=opened))) is not None:
                self._text((space + marker * opened if calls.count == before else "") + rest)
        self._text("" if calls.count else text.take())

    def _channels(self) -> Reading[None]:
        """gpt-oss's reply is a row of messages, each with a header that names its channel and any recipient."""
        scanner, body, end = self._scanner, self._signs.of("<|message|>"), self._signs.of(CHANNELS.closing)
        if self._form.thinking:
            yield from self._thought(CHANNELS.closing, fresh=False)
        elif self._form.place == "answer":
            yield from scanner.until([end], self._text)
        while True:
            header, whole = yield from scanner.gather([body])
            if not whole:
                break
            if recipient := _RECIPIENT.search(header):
                self._calls.begin(recipient[1])
                yield from scanner.until([end], self._calls.add)
                self._calls.end()
            elif "analysis" in header:
                yield from self._thought(CHANNELS.closing, fresh=True)
            else:
                yield from scanner.until([end], self._text)
        # A header that was cut short is nothing to show, unless it began a call or is really an answer.
        if "to=" in header or self._signs.spelled(header[:1]):
            self._text(header)
