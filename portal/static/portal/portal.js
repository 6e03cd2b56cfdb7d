// Unfold's sidebar toggle is a span, and controls such as a list's Filters are links with no href. Neither is focusable.
addEventListener("DOMContentLoaded", () => {
  const sidebarToggle = document.querySelector('#header-inner [x-on\\:click="sidebarToggle()"]');
  for (const control of document.querySelectorAll("a[x-on\\:click]:not([href])")) enableKeyboardAccess(control);
  if (sidebarToggle) {
    sidebarToggle.ariaLabel = "Show or hide the navigation";
    enableKeyboardAccess(sidebarToggle);
  }
});

/** Give `control` the role, focus and activation keys of a button. */
function enableKeyboardAccess(control) {
  control.tabIndex = 0;
  control.role = "button";
  control.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    control.click();
  });
}

// Unfold's single-key shortcuts listen on `window` and exempt only text inputs. Typing "c" to choose an option
// would follow the Add link and discard the form.
document.addEventListener("keydown", (event) => {
  const isCharacter = event.key?.length === 1 && !event.ctrlKey && !event.metaKey;
  if (isCharacter && event.target instanceof HTMLSelectElement) event.stopPropagation();
});

// Unfold's CSS uses the desktop layout from 1280px, but its script only from 1281px. At exactly 1280px, a common
// laptop width, the script would close the sidebar on every page load.
document.addEventListener("alpine:init", () => {
  const isDesktop = () => innerWidth >= 1280;
  Alpine.data("theme", (defaultTheme) => {
    const component = window.theme(defaultTheme);
    component.themeBindings["x-resize.window"] = function () {
      this.sidebarOpen = isDesktop() && localStorage.getItem("sidebarOpen") !== "0";
    };
    component.sidebarToggle = function () {
      this.sidebarOpen = !this.sidebarOpen;
      if (isDesktop()) localStorage.setItem("sidebarOpen", this.sidebarOpen ? "1" : "0");
    };
    return component;
  });
});

// Below 1024px, portal.css stacks the cells of a changelist row and prefixes each with its `data-label`.
addEventListener("DOMContentLoaded", () => {
  const headings = [...document.querySelectorAll("#result_list thead th")].map((heading) => heading.cloneNode(true));
  for (const heading of headings) {
    heading.querySelectorAll(".material-symbols-outlined, .sortoptions").forEach((icon) => icon.remove());
  }
  for (const cell of document.querySelectorAll("#result_list .data-row > *")) {
    cell.dataset.label = headings[cell.cellIndex]?.textContent.trim() ?? "";
  }
});

// Focus and scroll to a form's first validation error, which may be outside the viewport.
addEventListener("load", () => {
  const error = document.querySelector(".errorlist, [aria-invalid=true]") ?? document.querySelector(".errornote");
  document.querySelector("[aria-invalid=true]")?.focus({ preventScroll: true });
  error?.scrollIntoView({ block: "center" });
});

// Ignore the second click of a double click. The server deduplicates submissions, but the browser would discard the
// first response, which carries the new session cookie after a sign-in or a password change.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("form button:not([type]), [type=submit]")) event.preventDefault();
});

// Truncate an API key in a search field to its prefix, to keep it out of the browser history and proxy logs.
addEventListener("submit", ({ target: form }) => {
  for (const input of form.querySelectorAll("input[name=q], input[data-redact-keys]")) {
    input.value = input.value.replace(/(fp_[\w-]{6})[\w-]{37}/g, "$1…");
  }
});

// htmx requests

// Send the cookie's CSRF token, because signing in from another tab invalidates the token in the page.
addEventListener("htmx:config:request", ({ detail: { ctx } }) => {
  const token = document.cookie.match(/(?:^|; )csrftoken=(\w+)/)?.[1];
  if (token && ctx.request.body.has("csrfmiddlewaretoken")) {
    ctx.request.body.delete("csrfmiddlewaretoken");
    ctx.request.headers["X-CSRFToken"] = token;
  }
});

addEventListener("htmx:before:request", ({ detail: { ctx } }) => (ctx.target.ariaBusy = "true"));

addEventListener("htmx:finally:request", ({ detail: { ctx } }) => (ctx.target.ariaBusy = null));

// htmx swaps in the body of a 4xx or 5xx response unless this event is cancelled.
addEventListener("htmx:after:request", (event) => {
  if (event.detail.ctx.response.status < 400) return;
  event.preventDefault();
  showRequestError(event.detail.ctx);
});

// Network errors and timeouts.
addEventListener("htmx:error", ({ detail: { ctx } }) => ctx && showRequestError(ctx));

/** Replace the content of an htmx request's `target` with the error message and a retry button. */
function showRequestError({ sourceElement: source, target, request, response, text: responseText = "" }) {
  const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const errorPage = new DOMParser().parseFromString(responseText, "text/html");
  const cause = errorPage.getElementById("problem")?.textContent
    ?? (response?.status >= 400 ? `The response status was ${response.status}.` : "The portal did not respond.");
  const message = createElement("p", { textContent: `The request failed. ${cause} ` });
  if (response?.status === 401) {
    const link = createElement("a", { href: location.href, target: "_blank", textContent: "Sign in, in a new tab" });
    message.append(link, ".");
  }
  const onclick = () => htmx.ajax(request.method, request.action, { source, target });
  const notice = createElement("div", { className: "notice danger", role: "alert" });
  const button = createElement("button", { type: "button", className: "button", textContent: "Try again", onclick });
  notice.append(message, button);
  target.replaceChildren(notice);
  if (source !== target) notice.scrollIntoView({ block: "nearest" }); // On a phone, the target is below the form.
}
