// The chat and the live figures. Whatever a user or the server wrote enters the page as text.
// Addresses are relative, so that the page also works under a proxy's prefix.
"use strict";

const POLL = "metrics?from=page"; // page.py keeps this address out of the access log
const BUSY_POLL_MS = 1000;
const IDLE_POLL_MS = 3000;
const POLL_TIMEOUT_MS = 10000;
const DRAW_MS = 40; // a layout for each token would freeze the page under a fast model
const WINDOW_MS = 60000;
const MAX_PICTURE_BYTES = 12 * 2 ** 20; // as base64, that fills the largest body
const LATENCIES = ["queue_time", "time_to_first_token", "inter_token_latency"];

const $ = (id) => document.getElementById(id);

function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

const formatCount = (count) => Math.round(count).toLocaleString("en");
const formatRate = (rate) => (rate > 0 && rate < 10 ? rate.toFixed(1) : formatCount(rate));

function formatMs(ms) {
  return ms < 1000 ? `${ms.toFixed(ms < 100 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(2)} s`;
}

function formatBytes(bytes) {
  const mib = bytes / 2 ** 20;
  return mib < 1024 ? `${mib.toFixed(mib < 10 ? 1 : 0)} MiB` : `${(mib / 1024).toFixed(1)} GiB`;
}

/** The server's routes, and the key, which is kept here and nowhere else. */
class Client {
  #key = "";

  constructor(onKey) {
    $("unlock").addEventListener("submit", (event) => {
      event.preventDefault();
      // A header takes one character for each byte, and the server compares UTF-8.
      this.#key = String.fromCharCode(...new TextEncoder().encode($("key").value.trim()));
      $("key").value = "";
      $("unlock").hidden = true;
      $("prompt").focus();
      onKey();
    });
  }

  get locked() {
    return !$("unlock").hidden;
  }

  /** A GET, or with a body a POST. Throws the server's own message if it refuses. */
  async call(route, { body, signal } = {}) {
    const key = this.#key;
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    if (body) headers["Content-Type"] = "application/json";
    const method = body ? "POST" : "GET";
    const options = { method, headers, signal, body: JSON.stringify(body), cache: "no-store" };
    const reply = await fetch(route, options);
    if (reply.ok) return reply;
    if (reply.status === 401 && key === this.#key) this.#askForKey();
    const refusal = await reply.json().catch(() => null);
    throw new Error(refusal?.message ?? `The server answered with status ${reply.status}.`);
  }

  async json(route, options) {
    return (await this.call(route, options)).json();
  }

  #askForKey() {
    $("unlock").hidden = false;
    $("key-note").textContent = this.#key
      ? "The server refused that key. Enter the value of its --api-key."
      : "Enter the server's --api-key. The page forgets it when you reload or leave.";
    this.#key = "";
    $("key").focus();
  }
}

/** The objects in a stream of server-sent events. */
async function* readEvents(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

/** One answer of the model, as it grows. */
class Answer {
  node = element("article", "assistant");
  #reasoning = element("p", "reasoning");
  #text = element("p", "text");
  #undrawn = { reasoning: "", text: "" };
  #sentMs = performance.now();
  #firstMs = null;
  #tokens = 0;
  #finish = null;

  constructor() {
    this.node.setAttribute("aria-busy", "true"); // a screen reader waits for the whole of it
    this.node.append(this.#reasoning, this.#text);
  }

  get text() {
    return this.#text.textContent;
  }

  get begun() {
    return this.#firstMs !== null;
  }

  take({ choices: [choice], usage }) {
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    if (content || reasoning) this.#firstMs ??= performance.now();
    this.#undrawn.text += content ?? "";
    this.#undrawn.reasoning += reasoning ?? "";
    this.#tokens = usage?.completion_tokens ?? this.#tokens;
    this.#finish = choice?.finish_reason ?? this.#finish;
  }

  draw() {
    const { reasoning, text } = this.#undrawn;
    if (reasoning) this.#reasoning.append(reasoning);
    if (text) this.#text.append(text);
    this.#undrawn = { reasoning: "", text: "" };
  }

  end(interruption) {
    this.draw();
    const cut = { length: "Reached the length limit", abort: "Aborted by the server" };
    const notes = [interruption ?? cut[this.#finish]];
    if (this.#tokens) notes.push(`${formatCount(this.#tokens)} token${this.#tokens > 1 ? "s" : ""}`);
    if (this.begun) notes.push(`first token in ${formatMs(this.#firstMs - this.#sentMs)}`);
    if (this.begun && this.#tokens > 1) {
      const seconds = Math.max(performance.now() - this.#firstMs, 1) / 1000;
      notes.push(`${formatRate((this.#tokens - 1) / seconds)} tokens/s`);
    }
    this.node.append(element("p", "note", notes.filter(Boolean).join(" · ")));
    this.node.normalize();
    this.node.removeAttribute("aria-busy");
  }
}

/** The pictures for the next message, which come by the button, a paste or a drop. */
class Attachments {
  constructor() {
    $("attach").addEventListener("click", () => $("files").click());
    $("files").addEventListener("change", () => {
      this.#read([...$("files").files]);
      $("files").value = ""; // so that the same file can be chosen again
    });
    $("prompt").addEventListener("paste", (event) => {
      // Cells copied from a spreadsheet come both as text and as a picture of it.
      const { files, types } = event.clipboardData;
      if (!types.includes("text/plain")) this.#read([...files]);
    });
    document.addEventListener("dragover", (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    });
    document.addEventListener("drop", (event) => {
      if (!event.dataTransfer.files.length) return;
      event.preventDefault(); // or the browser would leave the page to show the file
      this.#read([...event.dataTransfer.files]);
    });
  }

  get count() {
    return $("pictures").childElementCount;
  }

  add(picture) {
    const button = element("button");
    button.type = "button";
    button.title = button.ariaLabel = `Remove ${picture.alt}`;
    button.append(picture);
    button.addEventListener("click", () => {
      button.remove();
      $("prompt").focus();
    });
    $("pictures").append(button);
  }

  /** Empties the list, and gives its `img` elements. */
  take() {
    const pictures = [...$("pictures").querySelectorAll("img")];
    $("pictures").replaceChildren();
    return pictures;
  }

  async #read(files) {
    if (!files.length) return;
    $("problem").textContent = $("attach").hidden ? "This model takes text only." : "";
    for (const file of $("attach").hidden ? [] : files) {
      try {
        if (file.size > MAX_PICTURE_BYTES) throw new RangeError();
        const picture = Object.assign(new Image(), { alt: file.name, src: await dataUrl(file) });
        await picture.decode();
        this.add(picture);
      } catch (error) {
        const tooLarge = `is larger than ${formatBytes(MAX_PICTURE_BYTES)}`;
        $("problem").textContent = `${file.name} ${error instanceof RangeError ? tooLarge : "is not a picture"}.`;
      }
    }
    $("prompt").focus();
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

class Chat {
  #attachments = new Attachments();
  #client;
  #onSend;
  #messages = [];
  #running = null; // the AbortController of the answer under way

  constructor(client, onSend) {
    this.#client = client;
    this.#onSend = onSend;
    $("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#send();
    });
    $("prompt").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#send();
    });
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) this.#running?.abort();
    });
    $("stop").addEventListener("click", () => this.#running?.abort());
    $("clear").addEventListener("click", () => this.#clear());
  }

  async #send() {
    const text = $("prompt").value.trim();
    if (!(text || this.#attachments.count) || this.#running || $("send").disabled) return;
    const pictures = this.#attachments.take();
    const parts = pictures.map(({ src }) => ({ type: "image_url", image_url: { url: src } }));
    const content = parts.length ? [...parts, { type: "text", text }] : text;
    const messages = this.#messages; // "New chat" may replace the list meanwhile
    const question = element("article", "user", text);
    question.prepend(...pictures);
    const answer = new Answer();
    $("prompt").value = $("problem").textContent = "";
    $("log").append(question, answer.node);
    $("log").scrollTop = $("log").scrollHeight;
    this.#setRunning(new AbortController());
    this.#onSend();

    let interruption = null;
    try {
      await this.#stream([...messages, { role: "user", content }], answer);
    } catch (error) {
      const stopped = this.#running.signal.aborted;
      interruption = stopped ? "Stopped" : "Cut short";
      const message = error instanceof TypeError ? "The server cannot be reached." : error.message;
      if (!stopped) $("problem").textContent = message;
    }
    this.#setRunning(null);
    if (messages !== this.#messages) return;
    if (interruption && !answer.begun) {
      // Many templates refuse two user turns in a row, so the question goes back to the box.
      question.remove();
      answer.node.remove();
      $("prompt").value ||= text;
      for (const picture of pictures) this.#attachments.add(picture);
      return;
    }
    this.#following(() => answer.end(interruption));
    messages.push({ role: "user", content }, { role: "assistant", content: answer.text });
  }

  async #stream(messages, answer) {
    const model = $("model").value;
    const body = { model, messages, stream: true, stream_options: { include_usage: true } };
    const { signal } = this.#running; // The server ends the work when the connection closes.
    const reply = await this.#client.call("v1/chat/completions", { body, signal });
    const drawing = setInterval(() => this.#following(() => answer.draw()), DRAW_MS);
    try {
      for await (const event of readEvents(reply)) answer.take(event);
    } finally {
      clearInterval(drawing);
    }
  }

  /** Keeps the end in view through a change, unless the reader has scrolled away from it. */
  #following(change) {
    const log = $("log");
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    change();
    if (atEnd) log.scrollTop = log.scrollHeight;
  }

  #setRunning(controller) {
    this.#running = controller;
    if (document.activeElement === $(controller ? "send" : "stop")) $("prompt").focus();
    $("send").hidden = Boolean(controller);
    $("stop").hidden = !controller;
  }

  #clear() {
    this.#running?.abort();
    this.#messages = [];
    this.#attachments.take();
    $("log").replaceChildren();
    $("problem").textContent = "";
    $("prompt").focus();
  }
}

/** One model's samples in Prometheus's text, by name without the prefix, summed over labels. */
function parseMetrics(text, model) {
  const label = `model_name="${model.replace(/[\\"]/g, "\\$&").replaceAll("\n", "\\n")}"`;
  const values = {};
  for (const [, name, labels, value] of text.matchAll(/^sglang:(\w+)\{(.*)\} (\S+)$/gm)) {
    if (labels.includes(label)) values[name] = (values[name] ?? 0) + Number(value);
  }
  return values;
}

/** Reads the models and the plan once, and then polls the metrics while the tab is in view. */
class Monitor {
  #client;
  #info = null;
  #samples = []; // the metrics of the last minute, oldest first, each with its `atMs`
  #timer = 0;
  #poll = null; // the AbortController of the latest poll

  constructor(client) {
    this.#client = client;
    document.addEventListener("visibilitychange", () => this.refresh());
    $("model").addEventListener("change", () => {
      this.#forget();
      this.refresh();
    });
  }

  /** Polls now, in place of any poll that is due or under way. */
  async refresh(delayMs = null) {
    clearTimeout(this.#timer);
    this.#poll?.abort();
    if (document.hidden) return;
    const poll = (this.#poll = new AbortController());
    const signal = AbortSignal.any([poll.signal, AbortSignal.timeout(POLL_TIMEOUT_MS)]);
    let state = "Live";
    try {
      if (!this.#client.locked) await this.#read(signal);
    } catch (error) {
      if (poll.signal.aborted) return;
      // A server that is loading its model takes the connection and answers later.
      state = error.name === "TimeoutError" ? "Waiting" : "Offline";
      this.#forget(); // it may come back with other models, or another plan
    }
    if (this.#client.locked) state = "Needs a key";
    if ($("status").textContent !== state) $("status").textContent = $("status").dataset.state = state;
    if (this.#client.locked) return;
    const now = this.#samples.at(-1);
    delayMs ??= now?.num_running_reqs || now?.num_queue_reqs ? BUSY_POLL_MS : IDLE_POLL_MS;
    this.#timer = setTimeout(() => this.refresh(), delayMs);
  }

  #forget() {
    this.#info = null;
    this.#samples = [];
    for (const id of ["rate", "running", "waiting", "slots", "hits", ...LATENCIES]) {
      $(id).textContent = "–";
    }
    for (const bar of document.querySelectorAll("progress")) bar.value = 0;
  }

  async #read(signal) {
    if (!this.#info) {
      this.#showModels((await this.#client.json("v1/models", { signal })).data.map(({ id }) => id));
      const query = new URLSearchParams({ model: $("model").value });
      this.#info = await this.#client.json(`server_info?${query}`, { signal });
      $("attach").hidden = !this.#info.has_image_understanding;
      this.#showPlan();
    }
    const text = await (await this.#client.call(POLL, { signal })).text();
    const now = { ...parseMetrics(text, $("model").value), atMs: performance.now() };
    if (now.generation_tokens_total < this.#samples.at(-1)?.generation_tokens_total) {
      this.#forget(); // the server was restarted between two polls
      return;
    }
    this.#samples = [...this.#samples.filter(({ atMs }) => now.atMs - atMs <= WINDOW_MS), now];
    this.#showThroughput(now);
    this.#showLatencies(this.#samples[0], now);
    this.#showLoad(now);
  }

  #showModels(names) {
    const chosen = $("model").value;
    $("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
    $("model").hidden = names.length === 1;
    $("model-name").hidden = names.length > 1;
    $("model-name").textContent = names[0];
    $("send").disabled = false;
  }

  #showPlan() {
    const { plan, version, backend, context_length: context } = this.#info;
    const parts = Object.entries(plan.memory_bytes).sort((a, b) => b[1] - a[1]);
    const rows = parts.filter(([, bytes]) => bytes >= 2 ** 20 / 10).flatMap(([part, bytes]) => [
      element("dt", "", part === "kv" ? "KV pool" : part),
      element("dd", "", formatBytes(bytes)),
    ]);
    $("memory").replaceChildren(...rows);
    $("about").textContent = `Ferrule ${version} · ${backend} · context of ${formatCount(context)} tokens`;
  }

  #showThroughput(now) {
    const points = this.#samples.slice(1).map((sample, index) => {
      const before = this.#samples[index];
      const tokens = sample.generation_tokens_total - before.generation_tokens_total;
      const x = 100 * (1 - (now.atMs - sample.atMs) / WINDOW_MS);
      return { x, rate: (1000 * tokens) / Math.max(sample.atMs - before.atMs, 1) };
    });
    const peak = Math.max(0, ...points.map(({ rate }) => rate));
    const line = points.map(({ x, rate }) => `${x},${29.5 - (28 * rate) / (peak || 1)}`).join(" ");
    $("line").setAttribute("points", line);
    $("area").setAttribute("points", line && `${points[0].x},30 ${line} 100,30`);
    $("rate").textContent = formatRate(points.at(-1)?.rate ?? now.gen_throughput);
    $("peak").textContent = `peak ${formatRate(peak)}`;
  }

  #showLatencies(oldest, now) {
    for (const name of LATENCIES) {
      const growth = (part) => now[`${name}_seconds_${part}`] - oldest[`${name}_seconds_${part}`];
      $(name).textContent = growth("count") ? formatMs((1000 * growth("sum")) / growth("count")) : "–";
    }
  }

  #showLoad(now) {
    const gauges = [
      ["running", now.num_running_reqs, this.#info.max_running_requests],
      ["waiting", now.num_queue_reqs, this.#info.max_queued_requests],
      ["slots", now.num_used_tokens, now.max_total_num_tokens],
    ];
    for (const [id, used, limit] of gauges) {
      $(id).textContent = `${formatCount(used)} of ${formatCount(limit)}`;
      $(`${id}-bar`).value = used / limit;
    }
    $("hits").textContent = `${formatCount(100 * now.cached_tokens_total / Math.max(now.prompt_tokens_total, 1))}%`;
  }
}

const client = new Client(() => monitor.refresh());
const monitor = new Monitor(client);
new Chat(client, () => monitor.refresh(BUSY_POLL_MS));
monitor.refresh();
