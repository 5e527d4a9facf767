// The call to the `beam_search` signature, and the same call as a shell command.

/** Lines of "term = translation", or of two columns pasted from a spreadsheet, as the signature takes them. */
function glossaryLines(typed) {
  return typed.split("\n").flatMap((line, index) => {
    if (!line.trim()) return [];
    const separator = ["\t", " = ", "="].find((each) => line.includes(each));
    const sides = separator ? line.split(separator).map((side) => side.trim()).filter(Boolean) : [];
    if (sides.length !== 2) {
      throw new Error(`Line ${index + 1} of the glossary needs one term and one translation, as in: dog = Hund`);
    }
    return [sides.join("\t")];
  }).join("\n");
}

export function buildRequest(model, text, glossary, beamSize) {
  const instance = {
    text,
    beam_size: beamSize,
    max_length: -1,
    no_repeat_ngram: -1,
    length_penalty: -1,
    split: true,
    target_prefix: "",
    glossary: glossaryLines(glossary),
  };
  return {
    url: new URL(`v1/models/${encodeURIComponent(model)}:predict`, document.baseURI).href,
    // One line, with spaces for the `curl` line to wrap at.
    body: JSON.stringify({ signature_name: "beam_search", instances: [instance] }, null, 1).replace(/\n */g, " "),
  };
}

/** In single quotes a POSIX shell expands nothing. Invisible characters are escaped, so that what shows is what runs. */
export function curlLine({ url, body }) {
  const escape = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const visible = body.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (found) => found.split("").map(escape).join(""));
  const quote = (word) => `'${word.replaceAll("'", "'\\''")}'`;
  return `curl ${quote(url)} -d ${quote(visible)}`;
}

/** The server's JSON. Any failure is thrown as an Error whose message can be shown. */
export async function call(url, options) {
  let response, text;
  try {
    response = await fetch(url, options);
    text = await response.text();
  } catch {
    throw new Error("The server cannot be reached. Check that it is still running, then translate again.");
  }
  let answer;
  try {
    answer = JSON.parse(text);
  } catch {
    throw new Error(`The answer is not JSON (HTTP ${response.status}). Is there a proxy in between?`);
  }
  if (!response.ok) throw new Error(`${answer.error ?? "The request failed."} (HTTP ${response.status})`);
  return answer;
}
