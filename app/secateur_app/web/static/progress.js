// How far a job has come, in words that promise no more than is known.

import { h, prose } from "./dom.js";
import { duration, plural } from "./words.js";

const GRACE_SECONDS = 2; // progress is stored and fetched at intervals

// The files are written after the steps have reported their end.
const share = (progress) => Math.min(progress?.fraction ?? 0, 0.99);

/** What a running job is doing, and how much of it is done. */
export function progressWords({ progress }) {
  return [progress.fraction < 1 ? progress.phase : "writing the files", `${Math.floor(100 * share(progress))}%`];
}

/** What a queued job waits for, and how many go first. */
export function waitingWords({ waiting_for, ahead }) {
  const reason = waiting_for?.replace(/\b(model|dataset)_[0-9a-f]{26}/, "its $1");
  return [reason ? `waiting for ${reason}` : "starting", ...(ahead ? [`${plural(ahead, "job")} ahead`] : [])];
}

/** Gives a function from a job to its panel, which remembers whether the job has kept its time. */
export function progressPanel() {
  let [step, due] = [null, Infinity];

  /** Outside the steps there is no pace to go by. A short estimate that is overdue is withdrawn. */
  function timeLeft({ progress, steps }) {
    if (step !== (step = progress.step)) due = Infinity;
    if (step === null || !progress.eta_seconds) return null;
    const now = Date.now() / 1000;
    due = progress.eta_seconds > 30 ? Infinity : Math.min(due, now + progress.eta_seconds + GRACE_SECONDS);
    if (now > due) return "taking longer than expected";
    // Checking and writing a search's candidates takes a time that nothing foretells.
    return `about ${duration(progress.eta_seconds)} left${steps[step].type === "compress" ? ", and then the files" : ""}`;
  }

  return (job) => {
    const { status, progress, steps, attempt } = job;
    let [doing, ...left] = waitingWords(job);
    if (status === "running" && progress) {
      const [phase, percent] = progressWords(job);
      doing = progress.step === null ? phase : `Step ${progress.step + 1} of ${steps.length}, ${steps[progress.step].type}: ${phase}`;
      left = [percent, timeLeft(job), attempt > 1 && `attempt ${attempt}`];
    }
    return [
      h("p", h("strong", prose(doing[0].toUpperCase() + doing.slice(1))), h("span.plain", left.filter(Boolean).join(" · "))),
      h("progress", { value: share(progress), ariaLabel: "Progress" }),
    ];
  };
}
