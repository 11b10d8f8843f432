// Makes the server's pages live. They all work without this, and it renders nothing: the only HTML
// that it puts into a page is what the server has rendered.

const REFRESH_MS = 4000;
const LONGEST_PAUSE_MS = 5000;
const READING_MS = 700;

/** @param {string} html */
const parse = (html) => new DOMParser().parseFromString(html, "text/html");

/**
 * Makes `old` like `next`. What is the same is left alone, and so keeps its focus, selection and fold.
 * @param {ChildNode} old
 * @param {ChildNode} next
 */
function morph(old, next) {
  if (!(old instanceof Element && next instanceof Element) || old.tagName !== next.tagName || old.id !== next.id) {
    if (!old.isEqualNode(next)) old.replaceWith(next);
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...next.getAttributeNames()])) {
    const value = next.getAttribute(name);
    if (name === "open" || name === "inert" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const [olds, nexts] = [[...old.childNodes], [...next.childNodes]];
  nexts.forEach((child, index) => (olds[index] ? morph(olds[index], child) : old.append(child)));
  olds.slice(nexts.length).forEach((child) => child.remove());
}

/**
 * Puts a block at the end of its turn, which is above the prompts that still wait.
 * @param {HTMLElement} transcript
 * @param {HTMLElement} block
 */
function insert(transcript, block) {
  let last = transcript.lastElementChild;
  while (Number(last?.getAttribute("data-turn")) > Number(block.dataset.turn)) last = last?.previousElementSibling ?? null;
  if (last) last.after(block);
  else transcript.prepend(block);
}

const requestIds = () => Array.from(document.querySelectorAll(".request"), ({ id }) => id).join();
let holding = 0;

/** The next request appears where the last one's button was, and a second click must not answer it unread. */
function holdRequests() {
  const requests = document.getElementById("requests");
  if (!requests) return;
  requests.inert = true;
  clearTimeout(holding);
  holding = setTimeout(() => (requests.inert = false), READING_MS);
}

/**
 * Follows a session from the cursor that the page came with. Each part goes in the place of the one with its id.
 * @param {HTMLElement} transcript
 */
function follow(transcript) {
  const { documentElement: page } = document;
  const toEnd = () => scrollTo(0, page.scrollHeight);
  let after = transcript.dataset.after;
  let failures = 0;
  let timer = 0;
  /** @type {EventSource | undefined} */
  let source;

  const connect = () => {
    clearTimeout(timer);
    source?.close();
    // A browser has only six connections for all its tabs.
    if (document.hidden) return;
    source = new EventSource(`${transcript.dataset.stream}?after=${after}`);
    source.addEventListener("message", ({ data }) => {
      /** @type {{after: number, html: string}} */
      const news = JSON.parse(data);
      const wasAtEnd = page.scrollHeight - scrollY - innerHeight < 120;
      const asked = requestIds();
      for (const part of Array.from(parse(news.html).body.children)) {
        const old = document.getElementById(part.id);
        if (old) morph(old, part);
        else if (part instanceof HTMLLIElement) insert(transcript, part);
      }
      if (requestIds() !== asked) holdRequests();
      after = String(news.after);
      failures = 0;
      document.getElementById("offline")?.toggleAttribute("hidden", true);
      if (wasAtEnd && document.getElementById("stop")) toEnd();
    });
    // The server also ends each stream by itself. A browser would not try again after a proxy's error.
    source.addEventListener("error", () => {
      source?.close();
      document.getElementById("offline")?.toggleAttribute("hidden", failures < 2);
      // The session may be gone, or the user signed out.
      if (failures > 1) fetch(location.href, { method: "HEAD" }).then(({ status }) => [401, 404].includes(status) && location.reload(), () => {});
      timer = setTimeout(connect, Math.min(100 * 3 ** failures++, LONGEST_PAUSE_MS));
    });
  };
  document.addEventListener("visibilitychange", connect);
  addEventListener("online", connect);
  connect();
  if (document.getElementById("stop")) toEnd();
}

/** Keeps the part of a list that can change up to date. */
async function refresh() {
  const old = document.getElementById("fresh");
  if (!old || document.hidden) return;
  const response = await fetch(location.href).catch(() => undefined);
  if (!response?.ok) return;
  const page = parse(await response.text());
  const next = page.getElementById("fresh");
  if (!next) return location.reload();
  morph(old, next);
  document.title = page.title;
}

/**
 * Sends a form without leaving the page, so that an error loses nothing that was typed.
 * @param {HTMLFormElement} form
 * @param {HTMLElement | null} button
 */
async function send(form, button) {
  const stays = "stay" in form.dataset;
  const body = new URLSearchParams([...new FormData(form, button)].map(([name, value]) => [name, String(value)]));
  form.querySelector(".error")?.remove();
  form.ariaBusy = "true";
  const response = await fetch(form.action, { method: "POST", body, redirect: stays ? "manual" : "follow" }).catch(() => undefined);
  const page = parse((await response?.text().catch(() => "")) ?? "");
  form.ariaBusy = null;

  if (response?.type === "opaqueredirect") {
    // What was typed meanwhile is the next message.
    const [prompt, sent] = [form.querySelector("textarea"), body.get("prompt") ?? ""];
    if (prompt) {
      const rest = prompt.value.startsWith(sent) ? prompt.value.slice(sent.length) : prompt.value;
      form.reset();
      sessionStorage.setItem(form.action, (prompt.value = rest));
    } else if (matchMedia("(pointer: fine)").matches) {
      document.querySelector("textarea")?.focus({ preventScroll: true });
    }
    renew(form);
  } else if (response?.redirected) {
    location.assign(response.url);
  } else if (response?.ok) {
    document.querySelector("main")?.replaceWith(page.querySelector("main") ?? "");
    scrollTo(0, 0);
  } else {
    const lost = Object.assign(document.createElement("div"), { className: "error", role: "alert" });
    lost.textContent = "The server did not answer. Try again.";
    form.append(page.querySelector(".error") ?? lost);
  }
}

/**
 * The server acts once on each value of `once`, so the same form can be sent again, and a changed one needs another.
 * @param {HTMLFormElement} form
 */
function renew(form) {
  const once = form.elements.namedItem("once");
  const digits = Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => (byte % 16).toString(16));
  if (once instanceof HTMLInputElement) once.value = digits.join("");
}

/**
 * Offers only the options whose `data-if` fits what is chosen in the rest of the form.
 * @param {HTMLFormElement} form
 */
function narrow(form) {
  const lists = [...form.querySelectorAll("select:has([data-if])")].filter((list) => list instanceof HTMLSelectElement);
  const all = new Map(lists.map((list) => [list, [...list.children]]));
  /** @param {Element} option */
  const fits = (option) =>
    [...new URLSearchParams(option.getAttribute("data-if") ?? "")].every(([name, value]) => new FormData(form).get(name) === value);
  const apply = () => {
    for (const [list, options] of all) {
      const chosen = list.value;
      list.replaceChildren(...options.filter(fits));
      list.selectedIndex = Math.max(0, [...list.options].findIndex((option) => option.value === chosen));
    }
  };
  form.addEventListener("change", apply);
  apply();
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!(form instanceof HTMLFormElement) || form.method !== "post" || form.closest(".lone")) return;
  event.preventDefault();
  if (!form.ariaBusy && (!form.dataset.confirm || confirm(form.dataset.confirm))) void send(form, event.submitter);
});
document.addEventListener("input", ({ target }) => {
  const form = target instanceof Element ? target.closest("form") : null;
  if (form) renew(form);
  if (form?.matches(".composer") && target instanceof HTMLTextAreaElement) sessionStorage.setItem(form.action, target.value);
});
document.addEventListener("change", ({ target }) => {
  if (target instanceof HTMLSelectElement && "submit" in target.dataset) target.form?.requestSubmit();
});
document.addEventListener("keydown", ({ target, key, ctrlKey, metaKey }) => {
  if (key !== "Enter" || !(ctrlKey || metaKey) || !(target instanceof HTMLTextAreaElement)) return;
  target.form?.requestSubmit(target.form.querySelector("button:not([form])") ?? undefined);
});
// A page that comes back from the history still has the `once` that it has used.
addEventListener("pageshow", () => Array.from(document.forms).forEach(renew));

Array.from(document.forms).forEach(narrow);
const draft = document.querySelector(".composer textarea");
if (draft instanceof HTMLTextAreaElement) draft.value = sessionStorage.getItem(draft.form?.action ?? "") ?? "";
setInterval(refresh, REFRESH_MS);
const transcript = document.querySelector("[data-stream]");
if (transcript instanceof HTMLElement) follow(transcript);
