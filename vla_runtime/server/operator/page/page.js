// Whatever comes from the engine is set with textContent, so no name, task or error is ever read as markup.

const POLL_MS = 1000;
const PATIENCE_MS = 2500;
const ORDER_MS = 2000;
const ANSWER_MS = 100; // Of an order's time, so much is left for the engine's answer to come back.
const OLD_FRAMES_S = 4;
const OUTCOME_MS = 5000;
const BY = "the page";

const find = (selector, within = document) => within.querySelector(selector);
const short = (fingerprint) => fingerprint?.slice(0, 12) ?? "unknown";
const percent = (share) => `${Math.round(100 * share)}%`;
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

let key = sessionStorage.getItem("operator-key");
let heardAt = null;
let shownAskedAt = 0;

class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function call(path, body, timeoutMs) {
  const headers = { "Content-Type": "application/json" };
  if (key) {
    headers.Authorization = `Bearer ${key}`;
  }
  const reply = await fetch(path, {
    method: body ? "POST" : "GET",
    headers,
    body: body && JSON.stringify({ ...body, by: BY }),
    signal: timeoutMs ? AbortSignal.timeout(timeoutMs) : undefined,
  });
  const answer = await reply.json();
  if (!reply.ok) {
    throw new Refused(reply.status, answer.error.message);
  }
  return answer;
}

// The expiry is on the engine's own clock, so an order that is held up on its way is never carried out late.
async function order(path, body = {}) {
  const deadline = performance.now() + ORDER_MS;
  const { clock_s } = await call("fleet/clock", undefined, ORDER_MS);
  const leftMs = Math.max(Math.floor(deadline - performance.now()), 1);
  return call(path, { ...body, expires_s: clock_s + (leftMs - ANSWER_MS) / 1000 }, leftMs);
}

// A success fades. A failure stays until the next attempt, or until it is tapped.
async function attempt(outcome, work) {
  const mine = Symbol();
  const show = (text, failed) => {
    if (outcome.attempt === mine) {
      outcome.textContent = text;
      outcome.hidden = !text;
      outcome.classList.toggle("failed", failed);
    }
  };
  outcome.attempt = mine;
  outcome.onclick = () => show("", false);
  show("Waiting…", false);
  try {
    show(await work(), false);
    setTimeout(() => show("", false), OUTCOME_MS);
  } catch (error) {
    show(error instanceof Refused ? error.message : "Not confirmed: the engine did not answer. Check the state.", true);
  }
  refresh();
}

function setText(card, texts) {
  for (const [name, text] of Object.entries(texts)) {
    const element = find(`.${name}`, card);
    if (element.textContent !== text) {
      element.textContent = text;
    }
  }
}

// A card is kept, with whatever is being typed in it. A new one goes last, so that it moves no button under a finger.
function showCards(list, items, keyOf, make, fill) {
  const cards = new Map([...list.children].map((card) => [card.dataset.key, card]));
  for (const item of items) {
    const card = cards.get(keyOf(item)) ?? list.appendChild(make(item));
    card.dataset.key = keyOf(item);
    cards.delete(keyOf(item));
    fill(card, item);
  }
  cards.forEach((card) => card.remove());
}

function fromTemplate(id) {
  return find(`#${id}`).content.firstElementChild.cloneNode(true);
}

function makeRobot(robot) {
  const card = fromTemplate("robot");
  const send = (action, body, done) =>
    attempt(find(".outcome", card), async () => {
      await order(`fleet/robots/${encodeURIComponent(robot.id)}/${action}`, body);
      return done();
    });
  find(".pause", card).onclick = () => send("pause", {}, () => "The robot confirmed the pause.");
  find(".resume", card).onclick = () => send("resume", {}, () => "The robot confirmed that it resumes.");
  for (const form of card.querySelectorAll("form")) {
    const action = form.dataset.order;
    const input = find("input", form);
    form.onsubmit = (event) => {
      event.preventDefault();
      send(action, { [action]: input.value.trim() }, () => {
        input.value = "";
        return `The robot confirmed the new ${action}.`;
      });
    };
  }
  find(".orders", card).hidden = robot.name === null;
  find(".unnamed", card).hidden = robot.name !== null;
  return card;
}

function fillRobot(card, robot) {
  const age = robot.frames_age_s;
  const isOld = age > OLD_FRAMES_S;
  card.dataset.state = robot.state;
  card.classList.toggle("old-frames", isOld);
  setText(card, {
    name: robot.name ?? `${robot.id} (${robot.address ?? "gateway"})`,
    state: robot.state,
    goal: robot.goal === null ? "" : `Goal (${robot.goal_state}): ${robot.goal}`,
    task: robot.task,
    subtask: robot.subtask === null ? "" : `Subtask: ${robot.subtask}`,
    reason: [robot.reason, robot.paused_at_robot && "It can be resumed only at the robot."].filter(Boolean).join(" "),
    latency: robot.latency_ms === null ? "–" : `${Math.round(robot.latency_ms)} ms`,
    starved: robot.starved_ticks === null ? "–" : `${robot.starved_ticks} of ${robot.ticks}`,
    checkpoint: short(robot.checkpoint),
    "frames-age": isOld ? `These frames are ${Math.round(age)} s old.` : "",
  });
  find(".checkpoint", card).title = `${robot.policy}: ${robot.checkpoint}`;
  find("[data-order=goal]", card).hidden = !robot.takes_goals;
  find(".resume", card).disabled = robot.state !== "paused" || robot.paused_at_robot;
  find(".frames", card).hidden = age !== null && Object.keys(robot.frames).length === 0;
  const makeFrame = ([camera]) => Object.assign(document.createElement("img"), { alt: camera, title: camera });
  const fillFrame = (image, [, jpeg]) => (image.src = `data:image/jpeg;base64,${jpeg}`);
  showCards(find(".frames", card), Object.entries(robot.frames), ([camera]) => camera, makeFrame, fillFrame);
}

function makePolicy(policy) {
  const card = fromTemplate("policy");
  const input = find("input", card);
  find("form", card).onsubmit = (event) => {
    event.preventDefault();
    const ref = input.value.trim();
    if (confirm(`Every robot of ${policy.name} will change over to ${ref} while it runs.`)) {
      attempt(find(".outcome", card), async () => {
        const swap = await call("fleet/swap", { policy: policy.name, ref });
        input.value = "";
        return `The robots now run ${short(swap.checkpoint)}.`;
      });
    }
  };
  return card;
}

function fillPolicy(card, policy) {
  let speculation = "none";
  if (policy.tokens_per_pass !== null) {
    speculation = `${policy.tokens_per_pass} tokens a pass`;
  } else if (policy.passes_per_chunk !== null) {
    speculation = `${policy.passes_per_chunk} passes a chunk`;
  }
  setText(card, {
    name: "replica" in policy ? `${policy.name}, on replica ${policy.replica}` : policy.name,
    ref: policy.ref === policy.name ? "" : policy.ref,
    path: policy.path,
    checkpoint: short(policy.checkpoint),
    load: `${percent(policy.load)}, ${counted(policy.robots, "robot")}`,
    chunk: `${policy.chunk_ms} ms`,
    speculation,
    swapping: policy.swapping_to === null ? "" : `Loading ${policy.swapping_to}…`,
  });
  find(".checkpoint", card).title = policy.checkpoint;
}

function eventLine({ format_version, process, time, event, robot, ...fields }) {
  const details = Object.entries(fields).map(([name, value]) => {
    return `${name}: ${name === "checkpoint" || name === "replaced" ? short(value) : value}`;
  });
  const parts = [["time", new Date(time).toLocaleTimeString()], ["b", robot ?? "engine"], ["span", event.replace("_", " ")], ["span", details.join(" · ")]];
  const line = document.createElement("li");
  for (const [tag, text] of parts) {
    line.appendChild(document.createElement(tag)).textContent = text;
  }
  line.lastChild.className = "quiet";
  return line;
}

function showEvents(events) {
  const list = find("#events");
  const shown = JSON.stringify(events);
  // Drawing the same list again would undo a selection.
  if (list.shown !== shown) {
    list.shown = shown;
    list.replaceChildren(...events.map(eventLine).reverse());
  }
}

// Pause all stays enabled, since it is worth trying even when the engine seems lost.
function showAlarm(text, isLost) {
  find("#alarm").textContent = text ?? "";
  find("#alarm").hidden = !text;
  find("#controls").disabled = isLost;
  document.body.classList.toggle("lost", isLost);
  document.title = isLost ? "LOST: Fleet" : "Fleet";
}

function showStatus(status) {
  heardAt = new Date();
  showAlarm(status.trouble, false);
  find("#sign-in").hidden = true;
  find("main").hidden = false;
  find("#pause-all").disabled = false;
  find("#summary").textContent = `${counted(status.robots.length, "robot")}, load ${percent(status.load)}`;
  find("#no-robots").hidden = status.robots.length > 0;
  showCards(find("#robots"), status.robots, (robot) => robot.id, makeRobot, fillRobot);
  showCards(find("#policies"), status.policies, (policy) => `${policy.replica} ${policy.name}`, makePolicy, fillPolicy);
  showEvents(status.events);
}

function showFailure(error) {
  find("#summary").textContent = "Not connected";
  if (error.status === 401) {
    find("#sign-in").hidden = false;
    find("main").hidden = true;
    showAlarm(key ? error.message : null, false);
    return;
  }
  const cause = error instanceof Refused ? error.message : "It does not answer.";
  const since = heardAt ? `This is how things stood at ${heardAt.toLocaleTimeString()}. The robots may still be moving.` : "";
  showAlarm(`${heardAt ? "Lost the engine." : "No engine."} ${cause} ${since}`, true);
}

// An answer that a later one has overtaken is not shown.
async function refresh() {
  const askedAt = performance.now();
  const show = await call("fleet?frames=1", undefined, PATIENCE_MS).then(
    (status) => () => showStatus(status),
    (error) => () => showFailure(error),
  );
  if (askedAt >= shownAskedAt) {
    shownAskedAt = askedAt;
    show();
  }
}

async function poll() {
  try {
    if (!document.hidden) {
      await refresh();
    }
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

find("#pause-all").onclick = () =>
  attempt(find("#outcome"), async () => `${counted((await order("fleet/pause")).robots.length, "robot")} confirmed the pause.`);

find("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  key = find("#key").value.trim();
  find("#key").value = "";
  sessionStorage.setItem("operator-key", key);
  refresh();
};

// A hidden page asks for nothing, so what it holds is old when it comes back.
document.addEventListener("visibilitychange", () => {
  if (!document.hidden) {
    document.body.classList.add("lost");
    find("#controls").disabled = true;
    refresh();
  }
});

poll();
