// What the sections are made of: elements, numbers, colour scales and controls.
// Text only ever enters the page through text nodes and attributes, so it cannot become markup.

// Make an element. An attribute such as `onclick` is a listener. One that is true is set, and one that is false is not.
function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value === true) node.setAttribute(name, "");
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

const note = (...text) => element("p", { class: "note" }, ...text);
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
const number = (value) => String(Number(value.toPrecision(3))).replaceAll("-", "−");
const numberOrMasked = (value) => (Number.isNaN(value) ? "masked" : number(value));
const clamp = (value, least, most) => Math.min(most, Math.max(least, value));
const hasNegative = (values) => values.some((value) => value < 0);

function logits(value) {
  const text = value.toFixed(3);
  return text === "-0.000" ? "0.000" : text.replace("-", "−");
}

// Give the largest size among the values that are not blank, or `least` if that is larger.
function largest(values, least = 0) {
  return values.reduce((most, value) => Math.max(most, Math.abs(value) || 0), least);
}

// Colour.

function isDark(rgb) {
  const [red, green, blue] = rgb.map((part) => (part / 255) ** 2.2);
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue < 0.18; // where white and black contrast with it equally
}

const hexToRgb = (hex) => [1, 3, 5].map((start) => parseInt(hex.slice(start, start + 2), 16));

// Green supports the answer everywhere. `sign` is that of a value which does.
function supportScale(reach, sign = 1) {
  const palette = [...model.palettes.support];
  if (sign < 0) palette.reverse();
  return colourScale(reach, true, palette);
}

// Make a scale that ends at `reach`, and starts at zero or, if it is `signed`, at minus that.
function colourScale(askedReach, signed, palette = model.palettes[signed ? "signed" : "unsigned"]) {
  const reach = askedReach || 1; // a map of zeros needs a range too
  const stops = palette.map(hexToRgb);
  const low = signed ? -reach : 0;

  function rgb(value) {
    if (Number.isNaN(value)) return [255, 255, 255];
    const place = clamp((value - low) / (reach - low), 0, 1) * (stops.length - 1);
    const below = Math.min(Math.floor(place), stops.length - 2);
    const shareOfAbove = place - below;
    return stops[below].map((part, channel) => part + shareOfAbove * (stops[below + 1][channel] - part));
  }

  function style(value) {
    const background = rgb(value);
    const ink = isDark(background) ? "#fff" : "#000";
    return `background:rgb(${background});color:${ink}`;
  }

  function legend() {
    const bar = element("i", { style: `background:linear-gradient(to right,${palette})` });
    return element("div", { class: "legend" }, number(low), bar, number(reach));
  }

  return { reach, rgb, style, legend };
}

// Make a labelled box that turns one key of the view on and off.
function checkbox(key, label) {
  const onchange = (event) => changeView({ [key]: event.target.checked });
  const box = element("input", { id: key, type: "checkbox", checked: view[key], onchange });
  return element("label", {}, box, label);
}

// Make a labelled menu, which calls `choose` with the option that was chosen.
function menu(id, label, options, chosen, choose) {
  const entries = options.map((option) => element("option", { selected: option === chosen }, option));
  const onchange = (event) => choose(options[event.target.selectedIndex]);
  return element("label", {}, `${label} `, element("select", { id, onchange }, ...entries));
}

// Scroll a box, and not the page, until a button inside it shows.
function reveal(box, button) {
  const frame = box.getBoundingClientRect();
  const place = button.getBoundingClientRect();
  if (place.top < frame.top || place.bottom > frame.bottom) box.scrollTop += place.top - frame.top - frame.height / 2;
  if (place.left < frame.left || place.right > frame.right) box.scrollLeft += place.left - frame.left - frame.width / 2;
}

// Buttons of which one is chosen. Tab stops at that one alone, and the arrow keys move the choice.

const choice = (isChosen) => ({ "aria-pressed": String(isChosen), tabindex: isChosen ? 0 : -1 });

function markChosen(group, id) {
  for (const button of group.querySelectorAll("button")) {
    const attributes = choice(button.id === id);
    for (const [name, value] of Object.entries(attributes)) button.setAttribute(name, value);
  }
}

function arrowKeys(rowLength = 1) {
  const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -rowLength, ArrowDown: rowLength };
  return (event) => {
    const step = steps[event.key];
    if (!step || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const buttons = [...event.currentTarget.querySelectorAll("button:enabled")];
    const next = buttons[buttons.indexOf(event.target) + step];
    next?.focus();
    next?.click();
  };
}
