// Calls to the server, in Ollama's API.

const dialog = document.getElementById("key-dialog");
let key = sessionStorage.getItem("key");

// A model whose use is unknown is offered, so that choosing it shows what is wrong with it.
export async function modelNames() {
  const { models } = await (await call("api/tags")).json();
  return models.filter((model) => ["generate", "unknown"].includes(model.use)).map((model) => model.name);
}

// Yields each part of the reply. The last has `done`, and the figures.
export async function* chat(model, messages, signal) {
  const response = await call("api/chat", { method: "POST", body: JSON.stringify({ model, messages }), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value } = await reader.read().catch(() => ({}));
    signal.throwIfAborted();
    if (value === undefined) throw new Error("The connection to the server broke before the reply was finished.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const part of lines.filter(Boolean).map((line) => JSON.parse(line))) {
      if (part.error) throw new Error(part.error);
      yield part;
      if (part.done) return;
    }
  }
}

async function call(path, options = {}) {
  for (;;) {
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${asBytes(key)}` }) };
    const response = await fetch(path, { ...options, headers }).catch(() => {
      options.signal?.throwIfAborted();
      throw new Error("The server cannot be reached. Check that it is still running.");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const { error } = await response.json().catch(() => ({}));
      throw new Error(error ?? `The server answered with status ${response.status}.`);
    }
    await askForKey();
  }
}

// A header holds bytes, and a key may have any letters.
function asBytes(text) {
  return String.fromCharCode(...new TextEncoder().encode(text));
}

async function askForKey() {
  const field = document.getElementById("key");
  document.getElementById("key-note").textContent = key
    ? "The server did not accept that key."
    : "It is the one that the server was started with. This tab keeps it until it is closed.";
  field.value = dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (!dialog.returnValue) throw new Error("The server needs its API key. Send a message to be asked for it again.");
  sessionStorage.setItem("key", (key = field.value.trim()));
}
