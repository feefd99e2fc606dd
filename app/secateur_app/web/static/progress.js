// How far a job has come, in words that promise no more than is known.

import { h } from "./dom.js";
import { duration } from "./words.js";

// The files are written after the steps have reported their end.
const share = (progress) => Math.min(progress?.fraction ?? 0, 0.99);

/** What a running job is doing, and how much of it is done. */
export function progressWords({ progress }) {
  return [progress.fraction < 1 ? progress.phase : "writing the files", `${Math.floor(100 * share(progress))}%`];
}

/** Gives a function from a job to its panel, which remembers whether the job has kept its time. */
export function progressPanel() {
  let [step, due] = [null, Infinity];

  /** Outside the steps there is no pace to go by. A short estimate that is long overdue is withdrawn. */
  function timeLeft(progress) {
    if (step !== (step = progress.step)) due = Infinity;
    if (step === null || !progress.eta_seconds) return null;
    const now = Date.now() / 1000;
    due = progress.eta_seconds > 30 ? Infinity : Math.min(due, now + 2 * progress.eta_seconds + 5);
    return now > due ? "taking longer than expected" : `about ${duration(progress.eta_seconds)} left`;
  }

  return (job) => {
    const { status, waiting_for, ahead, progress, steps, attempt } = job;
    let [doing, left] = [waiting_for ? `Waiting for ${waiting_for}` : "Starting", [ahead && `${ahead} ahead`]];
    if (status === "running" && progress) {
      const [phase, percent] = progressWords(job);
      doing = progress.step === null ? phase : `Step ${progress.step + 1} of ${steps.length}, ${steps[progress.step].type}: ${phase}`;
      left = [percent, timeLeft(progress), attempt > 1 && `attempt ${attempt}`];
    }
    return [
      h("p", h("strong", doing[0].toUpperCase() + doing.slice(1)), h("span.plain", left.filter(Boolean).join(" · "))),
      h("progress", { value: share(progress), ariaLabel: "Progress" }),
    ];
  };
}
