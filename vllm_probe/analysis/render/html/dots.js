// Shows the tooltip of the dot or bar that is pointed at, tapped, or reached with the keys.
const tooltip = document.getElementById('tooltip');
const ring = document.getElementById('ring');
const REACH_PX = {mouse: 16, touch: 32, pen: 24};
let chosen = null;

// From left to right, or for bars from the top. plotly.js keeps each one's data on its element.
function dotsOf(chart) {
  const dots = [...chart.querySelectorAll('.trace .point')].map(element => {
    const {trace} = element.closest('.trace').__data__[0];
    const {i} = element.__data__;
    const box = element.getBoundingClientRect();
    const [x, y] = [box.x + box.width / 2, box.y + box.height / 2];
    const isBar = trace.type === 'bar';
    const size = isBar ? trace.x[i] : -y;
    return {chart, box, x, y, size, order: isBar ? y : x, at: trace.x[i], lines: trace.customdata[i]};
  });
  return dots.sort((a, b) => a.order - b.order);
}

function choose(dot) {
  if (!dot) return hideTooltip();
  chosen = dot;
  tooltip.textContent = dot.lines.map(line => dot.chart.figure.lines[line]).join('\n');
  tooltip.hidden = ring.hidden = false;
  const {width, height} = tooltip.getBoundingClientRect();
  const room = document.documentElement.clientWidth - width - 8;
  const top = dot.y + height + 24 < innerHeight ? dot.y + 16 : dot.y - height - 16;
  tooltip.style.left = `${scrollX + Math.max(8, Math.min(dot.x - width / 2, room))}px`;
  tooltip.style.top = `${scrollY + top}px`;
  ring.style.left = `${scrollX + dot.x}px`;
  ring.style.top = `${scrollY + dot.y}px`;
}

function hideTooltip() {
  tooltip.hidden = ring.hidden = true;
  chosen = null;
}

function chooseNearest(chart, {clientX: x, clientY: y, pointerType}) {
  const distance = ({box}) => Math.hypot(
    Math.max(box.left - x, 0, x - box.right), Math.max(box.top - y, 0, y - box.bottom));
  const fromCentre = dot => Math.hypot(dot.x - x, dot.y - y);
  const near = dotsOf(chart).filter(dot => distance(dot) <= (REACH_PX[pointerType] ?? 16));
  choose(near.sort((a, b) => distance(a) - distance(b) || fromCentre(a) - fromCentre(b))[0]);
}

const largestFirst = dots => dots.sort((a, b) => b.size - a.size);
const placeAmong = dots => dots.findIndex(dot => dot.lines === chosen?.lines);

function moveByKey(chart, event) {
  const step = {ArrowLeft: -1, ArrowRight: 1, ArrowUp: -1, ArrowDown: 1, Home: -1e9, End: 1e9}[event.key];
  if (event.key === 'Escape') hideTooltip();
  if (!step || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const dots = /Up|Down/.test(event.key) ? largestFirst(dotsOf(chart)) : dotsOf(chart);
  choose(dots[Math.max(0, Math.min(placeAmong(dots) + step, dots.length - 1))]);
}

for (const chart of charts) {
  chart.onpointermove = event => event.pointerType === 'mouse' && !event.buttons && chooseNearest(chart, event);
  chart.onpointerleave = event => event.pointerType === 'mouse' && hideTooltip();
  chart.onpointerup = event => chooseNearest(chart, event);
  chart.onfocus = () => chart.matches(':focus-visible') && choose(largestFirst(dotsOf(chart))[0]);
  chart.onkeydown = event => moveByKey(chart, event);
}
for (const kind of ['pointerdown', 'focusin']) {
  addEventListener(kind, ({target}) => target.closest?.('.chart, #zoom') || hideTooltip());
}
