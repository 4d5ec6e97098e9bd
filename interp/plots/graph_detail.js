// What the page says of the chosen node, and of the relations and scores that were split into pairs.

const LISTED_EDGES = 8;
const PROMPT_CONTEXT = 40; // tokens that are shown before a feature's position
const TERMS = { bias: "the biases", position: "the position embeddings" };

function link(node, choose) {
  return make("button", { className: "link", onclick: () => choose(node) }, describe(node));
}

function part(id, heading, ...contents) {
  return make("div", { id }, make("h3", {}, heading), ...contents);
}

function detailOf(node, choose) {
  const heading = make("h2", { tabIndex: -1 }, describe(node));
  const parts = [heading, note(node.name), ...measurements(node)];
  if (node.bias !== null) parts.push(edgeList("inputs", "Strongest inputs", node.inputs, "sender", choose));
  if (node.kind !== "logit") parts.push(edgeList("outputs", "Strongest outputs", node.outputs, "receiver", choose));
  if (node.kind === "feature") parts.push(...meaningOf(node));
  return parts;
}

function measurements(node) {
  if (node.kind === "logit") {
    const rows = [
      ["Probability", percent(node.probability)],
      ["Logit, less the mean logit", number(node.activation)],
      ["Of that, from biases", number(node.bias)],
    ];
    return [Object.assign(table(rows), { id: "numbers" })];
  }
  const rows = [
    ["Exact effect", number(node.effect)],
    ["Predicted by the graph", number(node.predicted)],
    ["Influence", percent(node.influence)],
    [node.kind === "feature" ? "Activation" : "Length", number(node.activation)],
  ];
  const parts = [
    Object.assign(table(rows), { id: "numbers" }),
    note(`An effect is the change in the logit of “${graph.answer}”, less the mean logit, when this node is zeroed.`),
  ];
  if (node.misleads) {
    const reason =
      "The graph misleads here. It holds attention, the norms and which features are active fixed, and zeroing " +
      "this node changes some of those.";
    parts.push(make("p", { className: "warning" }, reason));
  }
  return parts;
}

function edgeList(id, heading, allEdges, end, choose) {
  const strongest = [...allEdges].sort((a, b) => Math.abs(b.weight) - Math.abs(a.weight)).slice(0, LISTED_EDGES);
  const rows = strongest.map(edge => [link(edge[end], choose), number(edge.weight)]);
  return part(id, heading, rows.length ? table(rows) : note("None among the graph's nodes."));
}

function meaningOf(node) {
  const feature = graph.features[`${node.layer}:${node.unit}`];
  const activations = new Map(feature.activity);
  const nearby = tokens.slice(Math.max(0, node.position - PROMPT_CONTEXT), node.position + PROMPT_CONTEXT);
  const inPrompt = nearby.map(token => [token.token, activations.get(token.position) ?? 0]);
  const examples = Object.values(feature.examples);
  const largest = Math.max(...[inPrompt, ...examples].flat().map(([, value]) => value ?? 0));
  const withoutExamples = graph.scanned
    ? "It is active nowhere in the text that was scanned."
    : "No text was scanned. Give attribution_graph a corpus as text= to see them.";
  const lines = examples.length ? examples.map(example => tintedText(example, largest)) : [note(withoutExamples)];
  return [
    part("promotes", "Promotes", chips(feature.promotes)),
    part("suppresses", "Suppresses", chips(feature.suppresses)),
    part("examples", "Texts that most activate it", ...lines),
    part("activity", "In this prompt", tintedText(inPrompt, largest)),
  ];
}

function chips(texts) {
  return make("p", { className: "text chips" }, ...texts.map(text => make("span", { className: "token" }, text)));
}

// Show pairs of a token and an activation as a line of text, with the line's largest activation after it.
function tintedText(pairs, largest) {
  const spans = pairs.map(([text, value]) => {
    const span = make("span", { className: "token", title: number(value) }, text);
    if (value > 0) tint(span, PURPLE, value / largest);
    return span;
  });
  const peak = Math.max(...pairs.map(([, value]) => value ?? 0));
  return make("p", { className: "text" }, ...spans, make("span", { className: "note" }, number(peak)));
}

function comparisonList(choose) {
  if (!graph.comparisons.length) return [];
  const term = name => (nodesByName.has(name) ? link(nodesByName.get(name), choose) : TERMS[name] ?? name);
  const lists = graph.comparisons.map((comparison, index) => {
    const rows = comparison.pairs.map(([query, key, weight]) =>
      query === "rest" ? ["all other pairs", "", number(weight)] : [term(query), term(key), number(weight)],
    );
    const numbers = ` Value ${number(comparison.value)}, exact effect ${number(comparison.effect)}.`;
    const summary = make("summary", {}, `${comparison.name}.`, make("span", { className: "note" }, numbers));
    return make("details", { open: index === 0 }, summary, table(rows, ["The query reads", "The key reads", "Weight"]));
  });
  const explanation =
    "Each value splits exactly into pairs of nodes. Its effect is that of zeroing the one relation, or the one " +
    "weight of attention.";
  return [make("h2", {}, "What is compared"), note(explanation), ...lists];
}
