// Calls to the server, and the public call as a shell command.

import { recall, remember } from "./dom.js";

const KEY_VARIABLE = "KERAS_TRANSFORMER_API_KEY";
const LONGEST_ARGUMENT = 40_000; // characters; Linux takes 128 KB in one argument
const TIMEOUTS = [408, 504, 524]; // the last is Cloudflare's

// The page is at the server's root, which a proxy may have moved to a path, with or without a final slash.
const root = location.origin + location.pathname.replace(/\/?$/, "/");
let apiKey = recall("key") ?? "";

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

/** The server's JSON, by POST if there is a `body`. It throws a `Failure`, or the signal's reason. */
export async function call(path, body, signal) {
  const headers = apiKey ? { Authorization: `Bearer ${apiKey}` } : {};
  if (body) headers["Content-Type"] = "application/json";
  let response, answer;
  try {
    response = await fetch(root + path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
    answer = await response.json();
  } catch {} // a missing response or body is reported below
  signal.throwIfAborted();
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
