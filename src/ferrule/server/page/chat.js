// The conversation, and the controls around it.

import { chat, modelNames } from "./api.js";
import { element, showMarkdown } from "./markdown.js";

const page = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
let messages = [];
let running = null; // aborts the reply that is under way

// One reply on the page. It is drawn at most once a frame, however fast its parts come.
class Reply {
  content = "";
  thinking = "";
  #parts = 0;
  #firstAt = 0;
  #figures = "Waiting for the model…";
  #frame = 0;

  constructor(model) {
    this.model = model;
    this.reasoning = element("details", { hidden: true }, element("summary", {}, "Reasoning"), element("div"));
    this.answer = element("div", { className: "answer" });
    this.footnote = element("p", { className: "figures" }, this.#figures);
    this.node = element("article", { className: "assistant" }, this.reasoning, this.answer, this.footnote);
  }

  add({ message, done, done_reason: reason, eval_count: tokens, eval_duration: nanoseconds }) {
    this.content += message?.content ?? "";
    this.thinking += message?.thinking ?? "";
    if (done) {
      const speed = nanoseconds ? `${((tokens * 1e9) / nanoseconds).toFixed(1)} tokens/s` : "";
      const cut = reason === "length" ? "cut short at the limit of tokens" : "";
      this.#figures = [this.model, `${tokens} token${tokens === 1 ? "" : "s"}`, speed, cut].filter(Boolean).join(" · ");
    } else {
      // Until the server gives its count, a part stands for a token.
      this.#firstAt ||= performance.now();
      const seconds = (performance.now() - this.#firstAt) / 1000;
      const speed = seconds > 0.5 ? ` · about ${Math.round(this.#parts / seconds)} tokens/s` : "";
      this.#figures = this.model + speed;
      this.#parts++;
    }
    this.#frame ||= requestAnimationFrame(() => this.draw());
  }

  interrupt(why) {
    this.#figures = `${this.#parts ? this.#figures : this.model} · ${why}`;
  }

  draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const { scrollHeight, scrollTop, clientHeight } = page.scroller;
    const thought = this.reasoning.lastChild;
    this.reasoning.hidden = !this.thinking.trim();
    if (thought.textContent !== this.thinking) thought.textContent = this.thinking;
    showMarkdown(this.answer, this.content);
    this.footnote.textContent = this.#figures;
    if (scrollHeight - scrollTop - clientHeight < 40) scrollToEnd(); // unless the reader has scrolled back
  }
}

function scrollToEnd() {
  page.scroller.scrollTop = page.scroller.scrollHeight;
}

function setText(text) {
  page.text.value = text;
  fitText();
}

function fitText() {
  page.text.style.height = "auto";
  page.text.style.height = `${page.text.scrollHeight + 2}px`;
}

function setRunning(controller) {
  const hadFocus = page.composer.contains(document.activeElement);
  running = controller;
  page.send.hidden = Boolean(running);
  page.stop.hidden = !running;
  if (hadFocus) page.text.focus();
}

async function loadModels() {
  const names = await modelNames();
  const chosen = page.model.value || localStorage.getItem("model");
  page.model.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  page.model.hidden = !names.length;
  if (names.length) page.empty.replaceChildren("Write a message to start a chat.");
  else page.empty.replaceChildren("No model for chatting is stored yet. Fetch one with ", element("code", {}, "ferrule pull"), ".");
}

async function send(text) {
  const history = messages;
  const question = { role: "user", content: text };
  const asked = element("article", { className: "user", dir: "auto" }, text);
  const reply = new Reply(page.model.value);
  const controller = new AbortController();
  page.error.textContent = page.status.textContent = "";
  page.turns.append(asked, reply.node);
  setText("");
  setRunning(controller);
  scrollToEnd();

  let finished = false;
  try {
    if (!reply.model) await loadModels();
    if (!(reply.model ||= page.model.value)) throw new Error("There is no model to chat with yet.");
    for await (const part of chat(reply.model, [...history, question], controller.signal)) reply.add(part);
    finished = true;
  } catch (error) {
    reply.interrupt(controller.signal.aborted ? "stopped" : "failed");
    if (!controller.signal.aborted) page.error.textContent = error.message;
  }
  if (history !== messages) return; // a new chat has begun

  reply.draw();
  setRunning(null);
  if (finished || reply.content || reply.thinking) {
    history.push(question, { role: "assistant", content: reply.content });
    page.status.textContent = finished ? "The reply is finished." : "The reply was stopped.";
  } else {
    // Nothing came, so the message goes back to where it can be changed and sent again.
    asked.remove();
    reply.node.remove();
    setText([text, page.text.value].filter(Boolean).join("\n"));
  }
}

page.composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running && page.text.value.trim()) send(page.text.value);
});
page.text.addEventListener("input", fitText);
page.text.addEventListener("keydown", (event) => {
  // A touch keyboard has no Shift+Enter, so there Enter starts a line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  page.composer.requestSubmit();
});
page.stop.addEventListener("click", () => running?.abort());
document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
page.model.addEventListener("change", () => localStorage.setItem("model", page.model.value));
page.new.addEventListener("click", () => {
  running?.abort();
  setRunning(null);
  messages = [];
  page.turns.replaceChildren();
  page.error.textContent = "";
  page.text.focus();
  refresh();
});

function refresh() {
  loadModels().catch((error) => (page.error.textContent = error.message));
}

refresh();
