// Questions to the server of `cclscope view`. A page that was saved as a file never asks any.

import { report } from "./job.js";

export const SERVER_IS_GONE = "The server doesn't answer. Is `cclscope view` still running?";

/** A served page that the user has saved has no server. */
export function isServed() {
  return Boolean(report?.live) && location.protocol === "http:";
}

/** @param {string} name @param {object} fields */
async function answerTo(name, fields) {
  const address = `${location.pathname.replace(/\/$/, "")}/${name}`;
  const response = await fetch(address, { method: "POST", body: JSON.stringify(fields) }).catch(() => null);
  if (!response) throw new Error(SERVER_IS_GONE);
  if (!response.ok) throw new Error(await response.text());
  return response;
}

/** It throws the server's refusal, which is a sentence for the user. @param {string} name @param {object} fields */
export async function ask(name, fields = {}) {
  const answer = await (await answerTo(name, fields)).json();
  if (answer.refusal) throw new Error(answer.refusal);
  return answer;
}

/** @param {string} name @param {object} fields */
export async function askForFile(name, fields) {
  const response = await answerTo(name, fields);
  if (response.headers.get("content-type") === "application/json") throw new Error((await response.json()).refusal);
  return response.blob();
}

/** @param {unknown} error */
export function reasonOf(error) {
  const text = error instanceof Error ? error.message : String(error);
  return `${text.charAt(0).toUpperCase()}${text.slice(1)}${/[.?]$/.test(text) ? "" : "."}`;
}

/**
 * Asks one kind of question. It keeps the last answer, and drops an answer that comes after a later question.
 * @template Answer
 * @param {string} name
 * @param {(answer: Answer) => void} show
 * @param {(reason: string) => void} refuse
 */
export function asker(name, show, refuse) {
  /** @type {{question: string, answer: Promise<Answer>} | null} */
  let kept = null;
  let turns = 0;
  return {
    /** @param {object} fields */
    ask(fields) {
      const question = JSON.stringify(fields);
      if (kept?.question !== question) kept = { question, answer: ask(name, fields) };
      const turn = ++turns;
      kept.answer.then(
        (answer) => turn === turns && show(answer),
        (error) => turn === turns && refuse(reasonOf(error)),
      );
    },
    forget() {
      turns++;
    },
  };
}
