// Keeps a live page up to date, and a double click from acting twice. Everything else works without it.
const CONTROLS = "a, button, input, summary";

function isInUse(main) {
  const isTyping = main.contains(document.activeElement) && document.activeElement.matches("input");
  const hasChanges = [...main.querySelectorAll("input")].some((i) => i.value !== i.defaultValue);
  const isHeld = main.querySelector("details[open], :checked, :active");
  return isTyping || hasChanges || isHeld || !getSelection().isCollapsed;
}

function replace(main, fresh) {
  const target = (control) => control.href ?? control.form?.action;
  const focused = main.contains(document.activeElement) && target(document.activeElement);
  main.replaceWith(fresh);
  [...fresh.querySelectorAll(CONTROLS)]
    .find((control) => focused && target(control) === focused)
    ?.focus({ preventScroll: true });
}

async function refresh() {
  const main = document.querySelector("main[data-live]");
  if (!main) return;
  if (!document.hidden && !isInUse(main)) {
    const text = await fetch(location.href).then((response) => response.text()).catch(() => "");
    const fresh = new DOMParser().parseFromString(text, "text/html").querySelector("main");
    document.getElementById("offline").hidden = Boolean(fresh);
    if (fresh && !fresh.isEqualNode(main) && !isInUse(main)) replace(main, fresh);
  }
  schedule();
}

function schedule() {
  setTimeout(refresh, document.querySelector(".busy") ? 500 : 2000);
}

let hasActed = false;
addEventListener("pageshow", () => (hasActed = false));
addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (hasActed) event.preventDefault();
  hasActed = true;
});

schedule();
