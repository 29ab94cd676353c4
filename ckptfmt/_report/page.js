"use strict";
// Draws the report. Text from a checkpoint goes in as text nodes, or through chartText.

const PAGE_ROWS = 24, MOST_GROUPS = 14, MOST_RATES = 8;
const ROW_HEIGHT = 20, ABOVE_ROWS = 36; // As in page.css.
const COLOURS = ["#2f6fd0", "#dd8a1c", "#2f855a", "#8a5cc9", "#c53030", "#566072"];
const HEAT = [[0, "#eef3fb"], [0.35, "#f7dd94"], [0.7, "#ee8438"], [1, "#b3182b"]];
const PART_NAMES = { weight: "weights", buffer: "buffers", slot: "optimizer", state: "other" };

let facts, rows, numbers, histograms;
const view = { matching: [], page: 0, row: 0, save: 0, range: [0, 1] };

const byId = (id) => document.getElementById(id);
const upTo = (count) => Array.from({ length: count }, (_, index) => index);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
// Plotly reads a few tags in its labels, among them links.
const chartText = (text) => text.replace(/[&<>]/g, (char) => `&#${char.charCodeAt(0)};`);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function label(tag, text, properties) {
  return element(tag, { className: "label", title: text, ...properties }, element("bdi", {}, text));
}

function short(value) {
  if (Number.isNaN(value)) return "–";
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e5) ? value.toExponential(1) : `${+value.toPrecision(3)}`;
}

function percent(ratio) {
  if (Number.isNaN(ratio)) return "–";
  return ratio < 9.995 ? `${short(100 * ratio)}%` : `${short(ratio)}×`;
}

function abbreviated(count, units) {
  if (count < 999.5 || units.length === 1) return short(count) + units[0];
  return abbreviated(count / 1000, units.slice(1));
}
const inBytes = (count) => abbreviated(count, [" B", " kB", " MB", " GB", " TB"]);
const inCount = (count) => abbreviated(count, ["", "k", "M", "B", "T"]);

// ---- The data

function unpacked(kind) {
  return Promise.all([...document.querySelectorAll(`script.${kind}`)].map((block) => {
    const text = atob(block.textContent), bytes = new Uint8Array(text.length);
    for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    return new Response(stream).arrayBuffer();
  }));
}

/** Returns one of a tensor's measures in a save, or NaN if that save lacks it. */
function measure(save, row, column) {
  return numbers[save][row * facts.columns.length + facts.columns.indexOf(column)] ?? NaN;
}

const isPresent = (save, row) => !Number.isNaN(measure(save, row, "norm"));
const allSaves = () => upTo(facts.saves.length);
const lastReadSave = () => allSaves().findLast((save) => numbers[save].length) ?? 0;
const saveNumber = (save) => (facts.has_steps ? facts.saves[save].step : save + 1);
const axisName = () => (facts.has_steps ? "step" : "checkpoint");

function saveName(save) {
  const { step, path, abandoned } = facts.saves[save];
  const isDistinct = facts.has_steps && facts.saves.filter((s) => s.step === step).length === 1;
  return (isDistinct ? `step ${step}` : path) + (abandoned ? " (abandoned)" : "");
}

function slotsOf(row) {
  const weight = rows.owner[row] || rows.name[row];
  return upTo(facts.tensors).filter((at) => rows.name[at] === weight || rows.owner[at] === weight);
}

// ---- Charts

function draw(id, traces, layout) {
  byId(id).style.height = `${layout.height}px`;
  const defaults = {
    margin: { l: 52, r: 8, t: 24, b: 34 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#1d2430" },
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    colorway: COLOURS,
    dragmode: false,
  };
  return Plotly.react(id, traces, { ...defaults, ...layout }, { displayModeBar: false, responsive: true });
}

/** Returns the layout of a chart whose rows line up with the labels beside it. */
function besideLabels(count, below) {
  return {
    height: ABOVE_ROWS + Math.max(count, 1) * ROW_HEIGHT + below,
    margin: { l: 0, r: 8, t: ABOVE_ROWS, b: below, autoexpand: false },
    yaxis: { visible: false, range: [Math.max(count, 1) - 0.5, -0.5] },
  };
}

function drawLines(id, title, lines, xTitle = axisName()) {
  byId(id).hidden = !lines.length;
  if (!lines.length) return;
  const values = lines.flatMap(([, points]) => points.map(([, y]) => y)).filter(Number.isFinite);
  const sizes = values.filter((y) => y > 0).sort((a, b) => a - b);
  const isWide = values.every((y) => y >= 0) && sizes.at(-1) > 100 * sizes[0];
  const traces = lines.map(([name, points]) => ({
    name: chartText(name),
    x: points.map(([x]) => x),
    y: points.map(([, y]) => y),
    mode: points.length > 50 ? "lines" : "lines+markers",
  }));
  const ends = [0, facts.saves.length - 1].map(saveNumber);
  // An unseen trace keeps the axis as long as the run, where a line ends early in NaN.
  traces.push({ x: ends, y: ends.map(() => sizes[0]), opacity: 0, hoverinfo: "skip", showlegend: false });
  draw(id, traces, {
    height: 180,
    showlegend: lines.length > 1,
    xaxis: { title: { text: xTitle }, zeroline: false },
    yaxis: {
      title: { text: chartText(title) }, type: isWide ? "log" : "linear",
      exponentformat: "e", nticks: 6, minorloglabels: "none", automargin: true,
    },
  });
}

// ---- The first screen

function card(kind, title, headline, detail, onclick) {
  const lines = [element("small", {}, title), element("strong", {}, headline), element("span", {}, detail)];
  return element(onclick ? "button" : "div", { className: `card ${kind}`, onclick }, ...lines);
}

function showHighlights() {
  const { first_non_finite: first, largest_change: largest, saves } = facts;
  const goTo = (found) => () => choose(rows.name.indexOf(found.tensor), found.save);
  const cards = [];
  if (first) {
    const others = first.others ? `, with ${counted(first.others, "other tensor")}` : "";
    const detail = `at ${saveName(first.save)}${others}`;
    cards.push(card("bad", "First NaN or infinity", first.tensor, detail, goTo(first)));
  } else {
    cards.push(card("", "First NaN or infinity", "none", `in ${counted(facts.tensors, "tensor")}`));
  }
  if (largest) {
    const detail = `by ${percent(largest.relative)} at ${saveName(largest.save)}`;
    cards.push(card("notable", "Largest change", largest.tensor, detail, goTo(largest)));
  }
  const having = (severity) => saves.filter((s) => s.findings.some((f) => f.severity === severity));
  const failed = having("error").length, warned = having("warning").length;
  const verdict = failed ? `errors in ${failed} of ${counted(saves.length, "checkpoint")}` : "no errors";
  const detail = warned ? `warnings in ${counted(warned, "checkpoint")}` : "no warnings";
  cards.push(card(failed ? "bad" : "", "Validation", verdict, detail, () => byId("validation").scrollIntoView()));
  byId("highlights").append(...cards);
}

// ---- The heat map

function matchesFilter(name, pieces) {
  let position = 0;
  return pieces.every((piece) => {
    const found = name.indexOf(piece, position);
    position = found + piece.length;
    return found >= 0;
  });
}

function sortedRows() {
  const order = byId("order").value, all = upTo(facts.tensors);
  if (order === "rank") return facts.ranking;
  if (order === "size") return all.sort((a, b) => rows.size[b] - rows.size[a]);
  if (order === "name") {
    const { compare } = new Intl.Collator("en", { numeric: true });
    return all.sort((a, b) => compare(rows.name[a], rows.name[b]));
  }
  if (order === "norm") {
    const saves = allSaves();
    const peaks = all.map((row) => Math.max(...saves.map((save) => measure(save, row, "norm") || 0)));
    return all.sort((a, b) => peaks[b] - peaks[a]);
  }
  return all;
}

/** Returns the logarithms at the ends of the colour scale, which is the same on every page. */
function colourRange(column) {
  const values = [];
  for (const save of allSaves()) {
    for (const row of view.matching) {
      const value = measure(save, row, column);
      if (value > 0 && value < Infinity) values.push(value);
    }
  }
  const sorted = Float64Array.from(values).sort();
  if (!sorted.length) return [-1, 0];
  const low = Math.log10(sorted[Math.floor(sorted.length / 20)]), high = Math.log10(sorted.at(-1));
  return [low, Math.max(high, low + 1)];
}

function selectRows() {
  const pieces = byId("filter").value.trim().toLowerCase().split("*"), part = byId("part").value;
  view.matching = sortedRows().filter(
    (row) => (!part || rows.part[row] === part) && matchesFilter(rows.name[row].toLowerCase(), pieces),
  );
  view.range = colourRange(byId("measure").value);
  showPage(0);
}

const shownRows = () => view.matching.slice(view.page * PAGE_ROWS, (view.page + 1) * PAGE_ROWS);

function cellText(save, row) {
  const of = (column) => measure(save, row, column);
  const lines = [rows.name[row], saveName(save), `norm ${short(of("norm"))}, change ${percent(of("change"))}`];
  if (of("non_finite")) lines.push(`${counted(of("non_finite"), "value")} not finite`);
  return lines.map(chartText).join("<br>");
}

function showPage(page) {
  view.page = page;
  const shown = shownRows(), saves = allSaves(), column = byId("measure").value;
  const [low, high] = view.range, start = page * PAGE_ROWS, total = view.matching.length;
  byId("names").replaceChildren(
    ...shown.map((row) => label("button", rows.name[row], { value: row, onclick: () => choose(row) })),
  );
  markChosen();
  byId("previous").disabled = page === 0;
  byId("next").disabled = start + shown.length >= total;
  byId("shown").textContent = total
    ? `${start + 1} to ${start + shown.length} of ${counted(total, "tensor")}` : "No tensor matches.";

  const cells = (of) => shown.map((row) => saves.map((save) => of(save, row)));
  const shade = (value) => (Number.isNaN(value) ? null : Math.min(Math.max(Math.log10(value), low), high));
  const isBad = (save, row) => measure(save, row, "non_finite") > 0;
  const grid = { type: "heatmap", x: saves, y: upTo(shown.length), xgap: saves.length > 60 ? 0 : 1, ygap: 1 };
  const ticks = [low, (low + high) / 2, high], spell = column === "change" ? percent : short;
  const heat = {
    ...grid,
    z: cells((save, row) => shade(measure(save, row, column))),
    text: cells(cellText), hoverinfo: "text",
    zmin: low, zmax: high, colorscale: HEAT,
    colorbar: {
      orientation: "h", y: 0, yref: "container", yanchor: "bottom", thickness: 8, len: 0.8, outlinewidth: 0,
      tickvals: ticks, ticktext: ticks.map((tick) => spell(10 ** tick)), tickangle: 0,
    },
  };
  const faults = {
    ...grid,
    z: cells((save, row) => (isBad(save, row) ? 1 : null)),
    text: cells((save, row) => (isBad(save, row) ? "×" : "")), texttemplate: "%{text}",
    textfont: { color: "#fff" }, colorscale: [[0, "#1d2430"], [1, "#1d2430"]],
    showscale: false, hoverinfo: "skip",
  };
  const room = Math.max(2, Math.floor(byId("heat").clientWidth / 42));
  const labelled = saves.filter((save) => save % Math.ceil(saves.length / room) === 0);
  return draw("heat", [heat, faults], {
    ...besideLabels(shown.length, 48),
    xaxis: {
      side: "top", title: { text: axisName(), standoff: 2 }, range: [-0.5, saves.length - 0.5],
      tickvals: labelled, ticktext: labelled.map((save) => `${saveNumber(save)}`), tickangle: 0,
      ticks: "", showgrid: false, zeroline: false,
    },
  });
}

// ---- One tensor

function markChosen() {
  for (const name of byId("names").children) name.classList.toggle("chosen", +name.value === view.row);
}

function choose(row, save = view.save) {
  showTensor(row, save);
  byId("tensor").scrollIntoView({ block: "nearest" });
}

function showTensor(row, save) {
  if (!isPresent(save, row)) save = allSaves().findLast((other) => isPresent(other, row)) ?? save;
  Object.assign(view, { row, save });
  markChosen();
  byId("tensor-name").textContent = rows.name[row];
  byId("tensor-type").textContent = `${rows.type[row]}, ${inBytes(rows.nbytes[row])}`;
  byId("save").value = save;
  drawHistogram(row, save);
  const family = slotsOf(row), nameOf = (at) => rows.role[at] || rows.part[at];
  showMoments(family, save, nameOf);
  const norms = (at) => allSaves().map((other) => {
    const isWhole = measure(other, at, "non_finite") === 0;
    return [saveNumber(other), isWhole ? measure(other, at, "norm") : null];
  });
  drawLines("over-time", "norm", facts.saves.length > 1 ? family.map((at) => [nameOf(at), norms(at)]) : []);
}

function drawHistogram(row, save) {
  const heights = [...histograms[save].subarray(row * facts.bins, (row + 1) * facts.bins)];
  const total = heights.reduce((sum, height) => sum + height, 0);
  const [first, width, min, max] = ["first_bin", "width", "min", "max"].map((c) => measure(save, row, c));
  const bins = upTo(heights.findLastIndex((height) => height > 0) + 1);
  const bars = min === max ? { x: [min], y: [1] } : {
    x: bins.map((bin) => (first + bin + 0.5) * width), y: bins.map((bin) => heights[bin] / total), width,
  };
  const remark = { text: "no finite values", showarrow: false, xref: "paper", yref: "paper", x: 0.5, y: 0.5 };
  draw("histogram", [{ type: "bar", ...bars, hovertemplate: "%{y:.2%} near %{x:.3g}<extra></extra>" }], {
    height: 170,
    margin: { l: 52, r: 8, t: 6, b: 24 },
    xaxis: { visible: total > 0, exponentformat: "e" },
    yaxis: { visible: total > 0, title: { text: "share of values" }, tickformat: ".0%" },
    annotations: total ? [] : [remark],
  });
}

/** Lists the moments of a weight and of each of its optimizer's slots. */
function showMoments(family, save, nameOf) {
  const columns = ["mean", "std", "min", "max", "norm"];
  const line = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const hasFaults = family.some((row) => measure(save, row, "non_finite") > 0);
  const lines = family.map((row) => {
    const name = row === view.row ? element("b", {}, nameOf(row))
      : element("button", { onclick: () => showTensor(row, save) }, nameOf(row));
    const values = columns.map((column) => short(measure(save, row, column)));
    const faults = hasFaults ? [short(measure(save, row, "non_finite"))] : [];
    return line("td", [name, ...faults, ...values, percent(measure(save, row, "change"))]);
  });
  const headings = ["", ...(hasFaults ? ["not finite"] : []), ...columns, "change"];
  byId("moments").replaceChildren(line("th", headings), ...lines);
}

// ---- The run as a whole

function showTraining() {
  const names = Object.keys(facts.metrics), rates = Object.entries(facts.rates).slice(0, MOST_RATES);
  const chooser = byId("metric");
  const drawMetric = () => drawLines(
    "metric-chart", chooser.value, names.length ? [[chooser.value, facts.metrics[chooser.value]]] : [],
  );
  for (const name of names) chooser.append(new Option(name, name));
  chooser.value = names.find((name) => name === facts.metric) ?? names.find((name) => /loss/.test(name)) ?? names[0];
  chooser.hidden = !names.length;
  chooser.onchange = drawMetric;
  drawMetric();
  drawLines("rate-chart", "learning rate", rates);
  const lacking = [names.length ? "" : "metric", rates.length ? "" : "learning rate"].filter(Boolean);
  if (lacking.length) byId("training").append(element("p", { className: "hint" }, `No ${lacking.join(" or ")} was saved.`));
}

function showSizes() {
  const unit = byId("unit").value, save = lastReadSave(), groups = new Map();
  const add = (name, part, amount) => {
    if (!groups.has(name)) groups.set(name, { name, total: 0, weight: 0, buffer: 0, slot: 0, state: 0 });
    groups.get(name)[part] += amount;
    groups.get(name).total += amount;
  };
  for (const row of upTo(facts.tensors)) {
    if (!isPresent(save, row) || (unit === "size" && rows.part[row] !== "weight")) continue;
    // Repeated layers go together, and so do a layer's weight and bias.
    const layer = (rows.owner[row] || rows.name[row]).replace(/(?<=.)[./][^./]*$/, "");
    add(/^\d+$/.test(layer) ? layer : layer.replace(/(?<![a-z\d])\d+/gi, "*"), rows.part[row], rows[unit][row]);
  }
  if (unit === "nbytes" && facts.other_bytes[save]) add("(other tensors)", "state", facts.other_bytes[save]);
  const ranked = [...groups.values()].sort((a, b) => b.total - a.total);
  const shown = ranked.slice(0, MOST_GROUPS), rest = ranked.slice(MOST_GROUPS);
  const restName = `(${counted(rest.length, "other")})`, parts = Object.keys(PART_NAMES);
  for (const group of rest) for (const part of parts) add(restName, part, group[part]);
  if (rest.length) shown.push(groups.get(restName));

  byId("groups").replaceChildren(...shown.map((group) => label("div", group.name)));
  const spell = unit === "nbytes" ? inBytes : inCount;
  const bars = parts.filter((part) => shown.some((group) => group[part])).map((part) => ({
    type: "bar", orientation: "h", name: PART_NAMES[part], marker: { color: COLOURS[parts.indexOf(part)] },
    x: shown.map((group) => group[part]), y: upTo(shown.length),
    hovertext: shown.map((group) => spell(group[part])), hoverinfo: "text+name",
  }));
  byId("legend").replaceChildren(...bars.flatMap(({ name, marker }) =>
    [element("span", { style: `color: ${marker.color}` }, "■"), ` ${name} `]));
  draw("sizes", bars, {
    ...besideLabels(shown.length, 4),
    barmode: "stack",
    showlegend: false,
    xaxis: { visible: false, range: [0, 1.4 * Math.max(1, ...shown.map((group) => group.total))] },
    annotations: shown.map((group, y) => ({ x: group.total, y, text: spell(group.total), xanchor: "left", showarrow: false })),
  });
}

function showFindings() {
  const firstFailed = facts.saves.find((save) => save.findings.some((f) => f.severity === "error"));
  const faulty = facts.saves.filter((save) => save.findings.length), sound = facts.saves.length - faulty.length;
  if (sound) byId("findings").append(element("div", {}, `Nothing was found in ${counted(sound, "checkpoint")}.`));
  for (const save of faulty) {
    const items = save.findings.map(({ severity, id, message }) =>
      element("li", { className: severity }, `${severity} [${id}] ${message}`));
    const counts = Object.entries(save.counts);
    const unlisted = counts.reduce((sum, [, count]) => sum + count, 0) - items.length;
    if (unlisted) items.push(element("li", {}, `and ${unlisted} more, which ckptfmt validate lists`));
    const line = `${save.path}: ${counts.map(([id, count]) => `${count} ${id}`).join(", ")}`;
    byId("findings").append(
      element("details", { open: save === firstFailed }, element("summary", {}, line), element("ul", {}, ...items)),
    );
  }
  for (const note of facts.notes) byId("findings").append(element("p", { className: "hint" }, `Note: ${note}`));
}

function showSummary() {
  const { saves } = facts, save = lastReadSave();
  let parameters = 0, bytes = facts.other_bytes[save];
  for (const row of upTo(facts.tensors).filter((at) => isPresent(save, at))) {
    if (rows.part[row] === "weight") parameters += rows.size[row];
    bytes += rows.nbytes[row];
  }
  const span = saves.length > 1 ? `${saves.length} checkpoints, ${saves[0].path} to ` : "";
  const size = `${inCount(parameters)} parameters, ${inBytes(bytes)} of tensors`;
  byId("summary").textContent = `${span}${saves.at(-1).path}: ${size}`;
}

async function start() {
  const [[text], numberBlocks, histogramBlocks] = await Promise.all(["facts", "numbers", "histograms"].map(unpacked));
  facts = JSON.parse(new TextDecoder().decode(text));
  rows = facts.rows;
  numbers = numberBlocks.map((block) => new Float64Array(block));
  histograms = histogramBlocks.map((block) => new Uint16Array(block));

  showSummary();
  showHighlights();
  if (!facts.largest_change) byId("measure").value = byId("order").value = "norm";
  if (facts.first_non_finite) byId("order").value = "rank";
  const leader = facts.first_non_finite ?? facts.largest_change;
  const leadingRow = leader ? rows.name.indexOf(leader.tensor) : 0;
  if (facts.tensors && rows.part[leadingRow] !== "weight") byId("part").value = "";
  selectRows();
  for (const id of ["filter", "part", "measure", "order"]) byId(id).oninput = byId(id).onchange = selectRows;
  byId("filter").onchange = null; // Leaving the field would rebuild the names under the click.
  byId("previous").onclick = () => showPage(view.page - 1);
  byId("next").onclick = () => showPage(view.page + 1);
  byId("heat").on("plotly_click", ({ points: [point] }) => choose(shownRows()[point.y], point.x));

  for (const save of allSaves()) byId("save").append(new Option(saveName(save), save));
  byId("save").onchange = () => showTensor(view.row, +byId("save").value);
  byId("tensor").hidden = !facts.tensors;
  // A tensor that is all NaN has nothing to show, unlike the same one just before.
  const hasValues = (save) => !Number.isNaN(measure(save, leadingRow, "mean"));
  const leadingSave = upTo((leader?.save ?? lastReadSave()) + 1).findLast(hasValues) ?? 0;
  if (facts.tensors) showTensor(leadingRow, leadingSave);

  showTraining();
  showSizes();
  byId("unit").onchange = showSizes;
  showFindings();
  document.body.classList.add("ready");
}

start().catch((error) => {
  byId("summary").textContent = `This browser could not draw the report: ${error}`;
  throw error;
});
