// Adds live updates to the server's pages, and submits their forms in the background.
//
// Every page also works without this script. It has no templates: the only HTML that it puts into
// a page is HTML that the server has rendered.

/** The interval at which the changing part of a list page is fetched again. */
const REFRESH_INTERVAL_MS = 4000;
/** The interval at which the number of waiting sessions is fetched, also in a hidden tab. */
const TITLE_INTERVAL_MS = 10000;
/** The delay before the first attempt to reconnect to a session's event stream. */
const INITIAL_RECONNECT_DELAY_MS = 100;
/** The factor by which the delay grows after each failed attempt. */
const RECONNECT_BACKOFF_FACTOR = 3;
const MAX_RECONNECT_DELAY_MS = 5000;
/** The number of consecutive stream errors that are retried without telling the user. */
const MAX_SILENT_FAILURES = 2;
/** The time for which the agent's requests ignore input after they have changed. */
const REQUEST_LOCK_MS = 700;
/** The distance from the bottom of the page within which the user counts as being at the bottom. */
const BOTTOM_TOLERANCE_PX = 120;
/** The number of hexadecimal digits in an idempotency key. */
const IDEMPOTENCY_KEY_DIGITS = 16;
/** The attributes that the user or this script controls, and that an update must not change. */
const CLIENT_STATE_ATTRIBUTES = ["open", "inert", "aria-busy"];
const PAGE_TITLE = document.title;

/** @param {string} html */
function parseHtml(html) {
  const page = new DOMParser().parseFromString(html, "text/html");
  showLocalTimes(page);
  return page;
}

/** @param {Document} page */
function showLocalTimes(page) {
  for (const element of page.querySelectorAll("time.local")) {
    const time = new Date(element.getAttribute("datetime") ?? "");
    element.textContent = time.toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  }
}

/**
 * Changes the node `current` to match `updated`. Nodes that are the same in both are left alone,
 * so they keep their focus, their selection, and whether they are expanded.
 * @param {ChildNode} current
 * @param {ChildNode} updated
 */
function patchNode(current, updated) {
  if (
    current instanceof Element &&
    updated instanceof Element &&
    current.tagName === updated.tagName &&
    current.id === updated.id
  ) {
    patchAttributes(current, updated);
    patchChildren(current, updated);
  } else if (!current.isEqualNode(updated)) {
    current.replaceWith(updated);
  }
}

/**
 * Gives `current` the attributes of `updated`, except for `CLIENT_STATE_ATTRIBUTES`.
 * @param {Element} current
 * @param {Element} updated
 */
function patchAttributes(current, updated) {
  const names = new Set([...current.getAttributeNames(), ...updated.getAttributeNames()]);
  for (const name of names) {
    const value = updated.getAttribute(name);
    if (CLIENT_STATE_ATTRIBUTES.includes(name) || value === current.getAttribute(name)) continue;
    if (value === null) current.removeAttribute(name);
    else current.setAttribute(name, value);
  }
}

/**
 * Changes the children of `current` to match those of `updated`, pairing them by position.
 * @param {Element} current
 * @param {Element} updated
 */
function patchChildren(current, updated) {
  // The lists are copied, because `childNodes` changes as nodes are moved.
  // A form's error was put there by this script, and stays until the form is sent again.
  const isError = (/** @type {ChildNode} */ node) =>
    node instanceof Element && node.matches("form > .error");
  const currentChildren = [...current.childNodes].filter((node) => !isError(node));
  const updatedChildren = [...updated.childNodes];
  for (const [index, updatedChild] of updatedChildren.entries()) {
    const currentChild = currentChildren[index];
    if (currentChild) patchNode(currentChild, updatedChild);
    else current.append(updatedChild);
  }
  for (const surplusChild of currentChildren.slice(updatedChildren.length)) {
    surplusChild.remove();
  }
}

/**
 * Inserts a block into the transcript at the end of its turn. Queued prompts belong to later turns,
 * so they stay below it.
 * @param {HTMLElement} transcript
 * @param {HTMLElement} block
 */
function insertBlock(transcript, block) {
  const turn = Number(block.dataset.turn);
  let previous = transcript.lastElementChild;
  while (previous && Number(previous.getAttribute("data-turn")) > turn) {
    previous = previous.previousElementSibling;
  }
  if (previous) previous.after(block);
  else transcript.prepend(block);
}

/** Returns the ids of the requests that wait for the user, as one string for easy comparison. */
function pendingRequestIds() {
  return Array.from(document.querySelectorAll(".request"), (request) => request.id).join();
}

let requestUnlockTimer = 0;

/**
 * Makes the agent's requests ignore input for a moment. A new request appears where the previous
 * request's button was, and a second click must not answer it before the user has read it.
 */
function lockRequestsBriefly() {
  const requests = document.getElementById("requests");
  if (!requests) return;
  requests.inert = true;
  clearTimeout(requestUnlockTimer);
  requestUnlockTimer = setTimeout(() => {
    requests.inert = false;
  }, REQUEST_LOCK_MS);
}

/**
 * Applies an update from a session's event stream. Each top-level element in `html` updates the
 * element with the same id. A list item with a new id is added to the transcript.
 * @param {HTMLElement} transcript
 * @param {string} html
 */
function applySessionUpdate(transcript, html) {
  const previousRequestIds = pendingRequestIds();
  for (const updated of Array.from(parseHtml(html).body.children)) {
    const current = document.getElementById(updated.id);
    if (current) patchNode(current, updated);
    else if (updated instanceof HTMLLIElement) insertBlock(transcript, updated);
  }
  hideQueuedTurns(transcript);
  if (pendingRequestIds() === previousRequestIds) return;
  lockRequestsBriefly();
  void showWaitingCount();
}

/**
 * Hides the prompts that the `#queue` panel shows, until their turns begin.
 * @param {HTMLElement} transcript
 */
function hideQueuedTurns(transcript) {
  const firstQueuedTurn = Number(document.getElementById("queue")?.dataset.firstTurn ?? Infinity);
  for (const block of transcript.children) {
    block.toggleAttribute("hidden", Number(block.getAttribute("data-turn")) >= firstQueuedTurn);
  }
}

/** Starts the tab's title with the number of sessions that wait for the user. */
async function showWaitingCount() {
  if (!document.getElementById("menu")) return;
  const response = await fetch("/waiting").catch(() => undefined);
  if (!response?.ok) return;
  const count = Number(await response.text().catch(() => "0"));
  document.title = count > 0 ? `(${count}) ${PAGE_TITLE}` : PAGE_TITLE;
}

function isScrolledToBottom() {
  return document.documentElement.scrollHeight - scrollY - innerHeight < BOTTOM_TOLERANCE_PX;
}

/** Scrolls to the end of the conversation, or to the report if that is what a run has ended with. */
function scrollToLatestOutput() {
  if (location.hash) return;
  const report = [...document.querySelectorAll(".report")].at(-1);
  if (report && !document.querySelector(".working")) report.scrollIntoView();
  else scrollTo(0, document.documentElement.scrollHeight);
}

/** @param {boolean} isVisible */
function setOfflineNoticeVisible(isVisible) {
  document.getElementById("offline")?.toggleAttribute("hidden", !isVisible);
}

/** Reloads the page if the user has been signed out (401) or the session is gone (404). */
async function reloadIfInaccessible() {
  const response = await fetch(location.href, { method: "HEAD" }).catch(() => undefined);
  if (response?.status === 401 || response?.status === 404) location.reload();
}

/**
 * Keeps a session's page up to date from its event stream, starting at the cursor that the page was
 * rendered with. Reconnects with exponential backoff whenever the stream ends.
 * @param {HTMLElement} transcript
 */
function followSession(transcript) {
  let cursor = transcript.dataset.after;
  let consecutiveFailures = 0;
  let reconnectTimer = 0;
  /** @type {EventSource | undefined} */
  let eventSource;

  function connect() {
    clearTimeout(reconnectTimer);
    eventSource?.close();
    // A browser allows only six connections to a server across all tabs, so hidden tabs use none.
    if (document.hidden) return;
    eventSource = new EventSource(`${transcript.dataset.stream}?after=${cursor}`);
    eventSource.addEventListener("message", handleMessage);
    eventSource.addEventListener("error", handleError);
  }

  /** @param {MessageEvent} event */
  function handleMessage(event) {
    /** @type {{after: number, html: string}} */
    const update = JSON.parse(event.data);
    const shouldScroll = isScrolledToBottom() && document.querySelector("#stop, .working");
    applySessionUpdate(transcript, update.html);
    cursor = String(update.after);
    if (consecutiveFailures > MAX_SILENT_FAILURES) document.querySelector(".no-response")?.remove();
    consecutiveFailures = 0;
    setOfflineNoticeVisible(false);
    if (shouldScroll) scrollToLatestOutput();
  }

  // This also runs in normal operation, because the server ends every stream after a while. The
  // script reconnects by itself, because a browser would not retry after an error from a proxy.
  function handleError() {
    eventSource?.close();
    const isOffline = consecutiveFailures >= MAX_SILENT_FAILURES;
    setOfflineNoticeVisible(isOffline);
    if (isOffline) void reloadIfInaccessible();
    const backoffMs = INITIAL_RECONNECT_DELAY_MS * RECONNECT_BACKOFF_FACTOR ** consecutiveFailures;
    consecutiveFailures += 1;
    reconnectTimer = setTimeout(connect, Math.min(backoffMs, MAX_RECONNECT_DELAY_MS));
  }

  document.addEventListener("visibilitychange", connect);
  addEventListener("online", connect);
  connect();
  hideQueuedTurns(transcript);
  scrollToLatestOutput();
}

/** Fetches the page again, and updates its `#fresh` element, which holds the part that changes. */
async function refreshChangingPart() {
  const current = document.getElementById("fresh");
  if (!current || document.hidden) return;
  const response = await fetch(location.href).catch(() => undefined);
  setOfflineNoticeVisible(!response);
  if (!response?.ok) return;
  const page = parseHtml(await response.text());
  const updated = page.getElementById("fresh");
  if (!updated) {
    location.reload();
    return;
  }
  patchNode(current, updated);
  const [status, updatedStatus] = [document, page].map((root) => root.getElementById("vitals"));
  if (status && updatedStatus) patchNode(status, updatedStatus);
}

/**
 * Submits a form without leaving the page, so that nothing the user has typed is lost on an error.
 * A form with `data-stay` also stays on the page after it has succeeded.
 * @param {HTMLFormElement} form
 * @param {HTMLElement | null} submitter
 */
async function submitInBackground(form, submitter) {
  const redirect = "stay" in form.dataset ? "manual" : "follow";
  const fields = new FormData(form, submitter);
  const pairs = Array.from(fields, ([name, value]) => [name, String(value)]);
  const body = form.enctype === "multipart/form-data" ? fields : new URLSearchParams(pairs);
  form.querySelector(".error")?.remove();
  form.ariaBusy = "true";
  const request = fetch(form.action, { method: "POST", body, redirect });
  const response = await request.catch(() => undefined);
  const html = await response?.text().catch(() => "");
  const page = parseHtml(html ?? "");
  // While the next page loads, a second tap must not send the form again.
  if (!response?.redirected) form.ariaBusy = null;

  if (response?.type === "opaqueredirect") {
    // The server has accepted a `data-stay` form, and its redirect was not followed.
    prepareForNextSubmission(form, String(fields.get("prompt") ?? ""));
  } else if (response?.redirected) {
    saveOtherDrafts(form);
    location.assign(response.url);
  } else if (response?.ok) {
    document.querySelector("main")?.replaceWith(page.querySelector("main") ?? "");
    scrollTo(0, 0);
  } else {
    form.append(page.querySelector(".error") ?? createNoResponseAlert());
  }
}

/**
 * Readies a form that stays on the page for its next use. A form without a text area moves the
 * focus to the page's text area, if the user has a mouse or a similar pointer.
 * @param {HTMLFormElement} form
 * @param {string} sentPrompt
 */
function prepareForNextSubmission(form, sentPrompt) {
  const textArea = form.querySelector("textarea");
  if (textArea) {
    // Anything that the user typed while the request was in flight starts the next message.
    const text = textArea.value;
    const unsentText = text.startsWith(sentPrompt) ? text.slice(sentPrompt.length) : text;
    form.reset();
    textArea.value = unsentText;
    sessionStorage.setItem(draftKey(textArea), unsentText);
  } else if (matchMedia("(pointer: fine)").matches) {
    document.querySelector("textarea")?.focus({ preventScroll: true });
  }
  renewIdempotencyKey(form);
}

function createNoResponseAlert() {
  const element = document.createElement("div");
  element.className = "error no-response";
  element.role = "alert";
  element.textContent = "The server did not answer. Try again.";
  return element;
}

/**
 * Puts a new idempotency key into the form's `idempotency_key` field. The server acts only once on each key,
 * so an unchanged form is safe to send again, and a changed form needs a new key.
 * @param {HTMLFormElement} form
 */
function renewIdempotencyKey(form) {
  const keyField = form.elements.namedItem("idempotency_key");
  if (!(keyField instanceof HTMLInputElement)) return;
  const randomBytes = crypto.getRandomValues(new Uint8Array(IDEMPOTENCY_KEY_DIGITS));
  const hexDigits = Array.from(randomBytes, (byte) => (byte % 16).toString(16));
  keyField.value = hexDigits.join("");
}

/**
 * Returns whether an option applies to the form's current values. The option's `data-if` attribute
 * is a query string that lists the value that each field must have.
 * @param {Element} option
 * @param {HTMLFormElement} form
 */
function isOptionApplicable(option, form) {
  const conditions = [...new URLSearchParams(option.getAttribute("data-if") ?? "")];
  return conditions.every(([name, value]) => new FormData(form).get(name) === value);
}

/**
 * Makes each `select` in the form offer only the options that apply, now and after every change.
 * @param {HTMLFormElement} form
 */
function setUpConditionalOptions(form) {
  /** @type {Map<HTMLSelectElement, Element[]>} */
  const allOptionsBySelect = new Map();
  for (const select of form.querySelectorAll("select:has([data-if])")) {
    if (select instanceof HTMLSelectElement) allOptionsBySelect.set(select, [...select.children]);
  }

  function updateOptions() {
    for (const [select, allOptions] of allOptionsBySelect) {
      const selectedValue = select.value;
      const applicableOptions = allOptions.filter((option) => isOptionApplicable(option, form));
      select.replaceChildren(...applicableOptions);
      // If the selected option no longer applies, the first option is selected instead.
      const index = [...select.options].findIndex((option) => option.value === selectedValue);
      select.selectedIndex = Math.max(0, index);
    }
  }

  form.addEventListener("change", updateOptions);
  updateOptions();
}

/**
 * Returns the key under which the draft in a text area is saved. It has the version of the thing
 * that is edited, so that a draft is never put over someone else's later change.
 * @param {HTMLTextAreaElement} textArea
 */
function draftKey(textArea) {
  const fields = new FormData(textArea.form ?? undefined);
  return [location.pathname, textArea.name, fields.get("id"), fields.get("base_digest")].join(" ");
}

/**
 * Saves what the user has typed in the page's other forms, before the page is loaded again.
 * @param {HTMLFormElement} sentForm
 */
function saveOtherDrafts(sentForm) {
  for (const textArea of document.querySelectorAll("textarea")) {
    // An option in a closed popover would come back unseen.
    if (textArea.closest("[popover]")) continue;
    if (textArea.form === sentForm || textArea.value === textArea.defaultValue) continue;
    sessionStorage.setItem(draftKey(textArea), textArea.value);
  }
}

/** Restores what the user had typed, but not sent, when this tab last had the page. */
function restoreDrafts() {
  for (const textArea of document.querySelectorAll("textarea")) {
    const draft = sessionStorage.getItem(draftKey(textArea));
    if (draft === null) continue;
    textArea.value = draft;
    textArea.closest("details")?.setAttribute("open", "");
    // A session's message is saved as it is typed, and is kept until it is sent.
    if (!textArea.closest(".composer")) sessionStorage.removeItem(draftKey(textArea));
  }
}

// POST forms are submitted in the background, except on standalone pages such as the sign-in page.
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!(form instanceof HTMLFormElement) || form.method !== "post") return;
  if (form.closest(".lone")) {
    // A second tap would cancel the first request, whose answer signs the user in.
    if (form.ariaBusy) event.preventDefault();
    form.ariaBusy = "true";
    return;
  }
  event.preventDefault();
  if (form.ariaBusy) return;
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  void submitInBackground(form, event.submitter);
});

// An edit gives the form a new idempotency key, and saves a session's message as a draft.
document.addEventListener("input", ({ target }) => {
  const form = target instanceof Element ? target.closest("form") : null;
  if (!form) return;
  renewIdempotencyKey(form);
  if (target instanceof HTMLTextAreaElement && target.matches(".composer > *")) {
    sessionStorage.setItem(draftKey(target), target.value);
  }
});

// A `select` with `data-submit` submits its form as soon as an option is chosen.
document.addEventListener("change", ({ target }) => {
  if (target instanceof HTMLSelectElement && "submit" in target.dataset) {
    target.form?.requestSubmit();
  }
});

// Ctrl+Enter or Cmd+Enter in a text area presses the first button that belongs to its form.
document.addEventListener("keydown", ({ target, key, ctrlKey, metaKey }) => {
  const isSubmitShortcut = key === "Enter" && (ctrlKey || metaKey);
  if (!isSubmitShortcut || !(target instanceof HTMLTextAreaElement)) return;
  target.form?.requestSubmit(target.form.querySelector("button:not([form], [type])") ?? undefined);
});

// Enter in a field of a popover closes that, and does not send the form around it.
document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.target instanceof HTMLInputElement)) return;
  const popover = event.target.closest("[popover]");
  if (!(popover instanceof HTMLElement)) return;
  event.preventDefault();
  popover.hidePopover();
});

// A page that is restored from the browser's history still has the keys that it has already used.
addEventListener("pageshow", () => {
  for (const form of document.forms) {
    renewIdempotencyKey(form);
    form.ariaBusy = null;
  }
});

// A field with `data-filter` hides the children of the element with that id that lack its text.
document.addEventListener("input", ({ target }) => {
  if (!(target instanceof HTMLInputElement) || !target.dataset.filter) return;
  for (const item of document.getElementById(target.dataset.filter)?.children ?? []) {
    item.toggleAttribute("hidden", !item.textContent?.includes(target.value.trim().toLowerCase()));
  }
});

// A button with `data-tick-all` ticks every box of its form.
document.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLButtonElement) || !("tickAll" in target.dataset)) return;
  for (const input of target.form?.querySelectorAll("input") ?? []) input.checked = true;
});

// An error's page leads back to the page on which the user was.
for (const button of document.querySelectorAll("[data-back]")) {
  button.toggleAttribute("hidden", history.length < 2);
  button.addEventListener("click", () => history.back());
}

for (const form of document.forms) setUpConditionalOptions(form);
restoreDrafts();
showLocalTimes(document);
void showWaitingCount();
setInterval(showWaitingCount, TITLE_INTERVAL_MS);
setInterval(refreshChangingPart, REFRESH_INTERVAL_MS);
const streamedTranscript = document.querySelector("[data-stream]");
if (streamedTranscript instanceof HTMLElement) followSession(streamedTranscript);
