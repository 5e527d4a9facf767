// Calls to the server, and the public call as a shell command.

import { recall, remember } from "./dom.js";

const KEY_VARIABLE = "KERAS_TRANSFORMER_API_KEY";
const LONGEST_ARGUMENT = 40_000; // characters; Linux takes 128 KB in one argument
const TIMEOUTS = [408, 504, 524]; // the last is Cloudflare's
// A slow server still answers `/health`, and a frozen one does not. A request that takes long asks it this often.
const PULSE_EVERY_MS = 5000;
const PULSE_TIMEOUT_MS = 10_000;
const LATE_MS = 10_000; // An answer that is this far past the server's own deadline will never come.
const SILENT = "The server has stopped answering. Check that it is still running, then press Translate to go on.";

// The page is at the server's root, which a proxy may have moved to a path, with or without a final slash.
const root = location.origin + location.pathname.replace(/\/?$/, "/");
let apiKey = recall("key") ?? "";
let deadlineMs = 30_000; // This is the server's default, until it has told its own.

/** Its message can be shown. */
export class Failure extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
    this.timedOut = TIMEOUTS.includes(status);
  }
}

export const hasKey = () => Boolean(apiKey);

export function useKey(key) {
  apiKey = key;
  remember("key", key);
}

export function useDeadline(seconds) {
  if (seconds) deadlineMs = Math.min(1000 * seconds, 2 ** 30); // A much longer timer would fire at once.
}

/** Aborts `request` with a `Failure` if the server falls silent. The watch ends when `request` is aborted. */
function watch(request) {
  const timers = new Set();
  const after = (delay, action) => {
    const id = setTimeout(action, delay);
    timers.add(id);
    return id;
  };
  const giveUp = () => request.abort(new Failure(SILENT));
  const takePulse = async () => {
    const waiting = after(PULSE_TIMEOUT_MS, giveUp);
    // A refusal is no silence: a server that is stopping takes no connections, but finishes its requests.
    await fetch(`${root}health`, { signal: request.signal }).catch(() => {});
    clearTimeout(waiting);
    if (!request.signal.aborted) after(PULSE_EVERY_MS, takePulse);
  };
  after(PULSE_EVERY_MS, takePulse);
  after(deadlineMs + LATE_MS, giveUp);
  request.signal.addEventListener("abort", () => timers.forEach((id) => clearTimeout(id)));
}

/** The server's JSON, by POST if there is a `body`. It throws a `Failure`, or the signal's reason. */
export async function call(path, body, signal) {
  const headers = apiKey ? { Authorization: `Bearer ${apiKey}` } : {};
  if (body) headers["Content-Type"] = "application/json";
  signal.throwIfAborted();
  const request = new AbortController();
  signal.addEventListener("abort", () => request.abort(), { signal: request.signal });
  watch(request);
  let response, answer;
  try {
    const method = body ? "POST" : "GET";
    response = await fetch(root + path, { method, headers, body: JSON.stringify(body), signal: request.signal });
    answer = await response.json();
  } catch {} // a missing response or body is reported below
  request.abort(); // This ends the watch. An earlier reason stays.
  signal.throwIfAborted();
  if (request.signal.reason instanceof Failure) throw request.signal.reason;
  if (!response) throw new Failure("The server cannot be reached. Check that it is still running, then translate again.");
  if (response.ok && answer) return answer;
  throw new Failure(`${explanation(response.status, answer)} (HTTP ${response.status})`, response.status);
}

function explanation(status, answer) {
  if (TIMEOUTS.includes(status)) {
    return "The server did not answer in time, and may be busy. Press Translate to go on, or choose a narrower beam. " +
      "If you run it, raise --rest_api_timeout_in_ms, --max_request_seconds or your proxy's timeout.";
  }
  if (!answer) return "The answer is not JSON. Is there a proxy in between?";
  return answer.error ?? "The request failed.";
}

/** In single quotes a POSIX shell expands nothing. Invisible characters are escaped, so that what shows is what runs. */
export function curlLine(model, request, needsKey) {
  const escape = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const quote = (word) => `'${word.replaceAll("'", "'\\''")}'`;
  const body = JSON.stringify(request, null, 1)
    .replace(/\n */g, " ") // one line, with spaces to wrap at
    .replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (found) => found.split("").map(escape).join(""));
  const key = needsKey ? ` -H "Authorization: Bearer $${KEY_VARIABLE}"` : "";
  const curl = `curl ${quote(`${root}v1/models/${encodeURIComponent(model)}:predict`)}${key}`;
  return body.length > LONGEST_ARGUMENT ? `printf %s ${quote(body)} | ${curl} -d @-` : `${curl} -d ${quote(body)}`;
}
