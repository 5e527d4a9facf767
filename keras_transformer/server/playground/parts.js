// Translating a text's sentences in requests so short that none meets a timeout.

import { call } from "./request.js";

const FIRST_CHARACTERS = 200;
const MOST_CHARACTERS = 3000;
const MOST_SENTENCES = 32;
const PART_MS = 1500; // what a request should take

/**
 * Yields each sentence's result, in order, a few at a time.
 * `known` maps sentences to results under these settings. It is read first, and gains the new ones.
 */
export async function* inParts(sentences, settings, known, signal) {
  let characters = FIRST_CHARACTERS;
  for (let done = 0; done < sentences.length; ) {
    const first = done;
    while (known.has(sentences[done])) done++;
    if (done > first) {
      yield sentences.slice(first, done).map((sentence) => known.get(sentence));
      continue;
    }
    const part = nextPart(sentences.slice(done), known, characters);
    const size = part.join("").length;
    const began = performance.now();
    try {
      const answer = await call("playground/translate", { ...settings, sentences: part }, signal);
      part.forEach((sentence, index) => known.set(sentence, answer.sentences[index]));
      characters = Math.min((size * PART_MS) / (performance.now() - began), 2 * characters, MOST_CHARACTERS);
      characters = Math.max(characters, 1);
    } catch (failure) {
      if (!failure.timedOut || part.length === 1) throw failure;
      characters = size / 4;
    }
  }
}

/** At least one sentence. */
function nextPart(sentences, known, characters) {
  const part = new Set();
  for (const sentence of sentences) {
    if (known.has(sentence) || part.has(sentence)) continue;
    characters -= sentence.length;
    if (part.size && (characters < 0 || part.size === MOST_SENTENCES)) break;
    part.add(sentence);
  }
  return [...part];
}
