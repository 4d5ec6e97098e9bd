// The measures of what matters. Each is a colouring of the grid, with a `key`, a `label`, a `scale`, and `values` for
// the heads. A measure of this prompt also has a `supportSign`, which is the sign of a value that supports the answer.

const LEAST_MARGIN_REACH = 1; // logits, so that a prompt on which no head matters is pale
const NEGLIGIBLE = 0.05; // logits. A smaller value is not said to support or to oppose
const [answer, rival] = model.rivals.at(-1);
const headPlace = (head) => head.layer * model.heads + head.index; // in a colouring's lists
const valueOf = (colouring, head) => colouring.values[headPlace(head)];

// Describe one of the two ways to change a head or a relation. Heads and relations share its scale.
function describeEdit(key, participle, outcomes) {
  const everyOutcome = [...Object.values(outcomes.heads), ...Object.values(outcomes.relations)];
  const effects = everyOutcome.map((outcome) => outcome.effect);
  const supportSign = -1; // changing what supports the answer has a negative effect
  return {
    key,
    participle,
    outcomes,
    label: `the change in the margin of “${answer}” over “${rival}” when one head is ${participle} (logits)`,
    values: everyHead.map((head) => outcomes.heads[head.name]?.effect),
    supportSign,
    scale: supportScale(largest(effects, LEAST_MARGIN_REACH), supportSign),
  };
}

function describeContribution(colouring) {
  return { ...colouring, supportSign: 1, scale: supportScale(largest(colouring.values, LEAST_MARGIN_REACH)) };
}

// A run's means are of other prompts, and say nothing of this answer. So they are not green and brown.
function describeRun(colouring) {
  return { ...colouring, isOfRun: true, scale: colourScale(colouring.reach, true) };
}

const contribution = describeContribution(model.colourings[0]);
const zeroing = describeEdit("zeroing", "zeroed", model.outcomes);
const patching = model.donor ? describeEdit("patching", "patched", model.donor.outcomes) : null;
const defaultEdit = patching ?? zeroing;
const wereHeadsEdited = Object.keys(model.outcomes.heads).length > 0;

// Zeroing is never the first: later layers never meet a zero, so an early head can look needed for any answer.
function listColourings() {
  const listed = [];
  if (wereHeadsEdited && patching) listed.push(patching);
  listed.push(contribution);
  if (wereHeadsEdited) listed.push(zeroing);
  const ofRuns = model.colourings.slice(1).map(describeRun);
  return [...listed, ...ofRuns];
}

const colourings = listColourings();
const shownColouring = () => colourings.find((colouring) => colouring.key === view.colour);
const shownEdit = () => (view.colour === zeroing.key ? zeroing : defaultEdit);

// Sort units by the size of a value, whatever its sign, with the largest first.
function rankedBySize(units, valueOfUnit) {
  const sizeOf = (unit) => Math.abs(valueOfUnit(unit));
  return [...units].sort((first, second) => sizeOf(second) - sizeOf(first));
}

// Find the head that supports the answer most, by the first colouring.
function strongestHead(heads) {
  const [colouring] = colourings;
  const support = (head) => valueOf(colouring, head) * colouring.supportSign;
  return heads.reduce((best, head) => (support(head) > support(best) ? head : best));
}

// Find the relation with the largest effect. If their effects were not measured, give the first.
function strongestRelation(relations) {
  const effectOf = (relation) => defaultEdit.outcomes.relations[relation.name]?.effect ?? 0;
  return rankedBySize(relations, effectOf)[0];
}

// Only a relational head of its own layer reads a relation. If the chosen head is not one, take the strongest that is.
function weightingHead() {
  const { layer } = chosenRelation();
  const readers = everyHead.filter((head) => head.layer === layer && stream(head) === "relational");
  return readers.includes(chosenHead()) ? chosenHead() : strongestHead(readers);
}

// Write a head's value. A run's metric can have any unit, so its values keep three significant digits.
function writtenValue(colouring, head) {
  const value = valueOf(colouring, head);
  return colouring.isOfRun ? number(value) : logits(value);
}

// Say how to take a head's value: for a run, how sure it is, and for this prompt, which way it points.
function remarkOn(colouring, head) {
  if (colouring.isOfRun) return evidenceOn(colouring, head);
  const value = valueOf(colouring, head);
  if (Math.abs(value) < NEGLIGIBLE) return "next to nothing";
  return value * colouring.supportSign > 0 ? "supports the answer" : "opposes the answer";
}

function evidenceOn(colouring, head) {
  const place = headPlace(head);
  if (colouring.estimated[place]) return "estimated, not measured";
  const interval = colouring.intervals[place];
  if (!interval) return "no interval";
  const [low, high] = interval;
  return `[${number(low)}, ${number(high)}]`;
}

function markOn(colouring, head) {
  if (!colouring.isOfRun) return "";
  if (colouring.estimated[headPlace(head)]) return "×";
  return colouring.marks[headPlace(head)] ? "•" : "";
}
