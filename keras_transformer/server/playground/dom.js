// The browser's elements, storage and clipboard. Text reaches the page only as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Servers behind one proxy share an origin, and must not get each other's keys.
const storageName = (name) => `${location.pathname} ${name}`;

/** A browser may refuse storage. The page then works without it. */
export function remember(name, value) {
  try {
    sessionStorage.setItem(storageName(name), value);
  } catch {}
}

export function recall(name) {
  try {
    return sessionStorage.getItem(storageName(name));
  } catch {
    return null;
  }
}

/** Returns whether it worked. */
export async function copyText(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP from another machine, a page has no clipboard API.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return copied;
  }
}
