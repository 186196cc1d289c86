// Keeps the timelines on one period, draws the dots that it has room for, and marks a request.
const zoom = document.getElementById('zoom');
if (zoom) {
  const SLICES = 300, LONGEST = 5, SPREAD = 1.5, LABEL_PX = 96;
  const TICKS_S = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];
  const timelines = [...zoom.parentElement.querySelectorAll('.chart')];
  const requests = [...document.querySelectorAll('.request button')];
  const periodOf = ({dataset}) => [+dataset.first, +dataset.last];
  const around = ([first, last], share) => [first - share * (last - first), last + share * (last - first)];
  const least = +zoom.dataset.least;
  const originS = zoom.dataset.unixMs / 1000;
  const isClock = !isNaN(originS);
  const [start, end] = periodOf(zoom);
  const whole = around([start, Math.max(end, start + least)], 0.02);
  let view = whole, marked = null;

  const iso = at => new Date(Math.round(1000 * (originS + at))).toISOString().replace('T', ' ');
  const number = at => at.toLocaleString('en', {maximumFractionDigits: 3});

  // As many as have room for their labels, and never none.
  function ticks(widthPx) {
    const span = view[1] - view[0], wanted = span / Math.max(2, Math.floor(widthPx / LABEL_PX));
    const power = 10 ** Math.floor(Math.log10(wanted));
    const unit = isClock && wanted > 86400 ? 86400 : 0;
    const step = unit ? unit * Math.ceil(wanted / unit)
      : (isClock && wanted > 1 ? TICKS_S : [1, 2, 5, 10].map(n => n * power)).find(s => s >= wanted);
    const offset = isClock ? originS % 86400 : 0, tickvals = [];
    for (let n = Math.ceil((view[0] + offset) / step); n * step - offset <= view[1]; n++) {
      tickvals.push(n * step - offset);
    }
    if (!tickvals.length) tickvals.push((view[0] + view[1]) / 2);
    const shown = span > 86400 ? [5, 16] : [11, step < 1 ? 23 : step < 60 ? 19 : 16];
    return {tickvals, ticktext: tickvals.map(at => isClock ? iso(at).slice(...shown) : number(at))};
  }

  // The highest dot of each slice of the view, and the lowest where that is far below.
  function thinned(trace) {
    const {x, y} = trace, isLine = trace.mode !== 'markers';
    // A line also needs the points on either side of the view.
    let kept = [...x.keys()].filter(i => (x[i + isLine] ?? x[i]) >= view[0] && (x[i - isLine] ?? x[i]) <= view[1]);
    if (kept.length > SLICES) {
      const highestFirst = kept.sort((a, b) => y[b] - y[a]), slices = new Map();
      for (const i of highestFirst) {
        const slice = Math.floor(SLICES * (x[i] - view[0]) / (view[1] - view[0]));
        slices.set(slice, [slices.get(slice)?.[0] ?? i, i]);
      }
      const ends = [...slices.values()].flatMap(([high, low]) => y[high] > SPREAD * y[low] ? [high, low] : [high]);
      kept = [...new Set([...highestFirst.slice(0, LONGEST), ...ends])].sort((a, b) => a - b);
    }
    const of = values => Array.isArray(values) ? kept.map(i => values[i]) : values;
    const marker = {...trace.marker, size: of(trace.marker.size)};
    return {...trace, x: of(x), y: of(y), customdata: of(trace.customdata), marker};
  }

  // From all the dots, so that a view without any still has its scale.
  function heights(data, {type}) {
    const all = data.filter(trace => trace.yaxis !== 'y2').flatMap(trace => trace.y);
    const most = all.reduce((a, b) => Math.max(a, b), 0) || 1;
    if (type !== 'log') return [-0.03 * most, 1.08 * most];
    return around([all.reduce((a, b) => b > 0 ? Math.min(a, b) : a, most), most].map(Math.log10), 0.06);
  }

  function inView(data, layout) {
    const {width, margin} = layout;
    Object.assign(layout.xaxis, {range: [...view], ...ticks(width - margin.l - margin.r)});
    layout.yaxis.range = heights(data, layout.yaxis);
    if (marked) {
      const [x0, x1] = periodOf(marked), line = {width: 1, color: themed('color', 'purple')};
      layout.shapes = [{x0, x1, yref: 'paper', y0: 0, y1: 1, layer: 'below', line, fillcolor: themed('color', 'mark')}];
    }
    return data.map(thinned);
  }

  function describe() {
    const ends = view.map(at => isClock ? iso(at).slice(5, 23) : number(at));
    zoom.lastElementChild.value = ends.join(' to ') + (marked ? `. Marked: ${marked.dataset.name}.` : '');
    const [atStart, atEnd] = [view[0] <= whole[0], view[1] >= whole[1]];
    const spent = {in: view[1] - view[0] <= 1.001 * least, earlier: atStart, later: atEnd};
    for (const button of zoom.querySelectorAll('button')) {
      button.ariaDisabled = spent[button.name] ?? (atStart && atEnd);
    }
  }

  function show([first, last]) {
    const span = Math.max(last - first, least), dot = chosen;
    const from = Math.max(whole[0], (first + last - span) / 2);
    view = span >= whole[1] - whole[0] ? whole
      : from + span >= whole[1] ? [whole[1] - span, whole[1]] : [from, from + span];
    describe();
    timelines.forEach(draw);
    choose(dot && dotsOf(dot.chart).find(each => each.lines === dot.lines));
  }

  // Zooming in goes to the chosen dot, or else to the one nearest the middle, and so never to none.
  function move(how) {
    const span = view[1] - view[0], middle = (view[0] + view[1]) / 2;
    const nearest = () => timelines.flatMap(chart => chart.data.flatMap(trace => trace.x))
      .sort((a, b) => Math.abs(a - middle) - Math.abs(b - middle))[0] ?? middle;
    const centre = how !== 'in' ? middle : timelines.includes(chosen?.chart) ? chosen.at : nearest();
    const [shift, scale] = {in: [0, 1 / 3], out: [0, 3], earlier: [-0.5, 1], later: [0.5, 1], whole: [0, 1e12]}[how];
    show([-0.5, 0.5].map(side => centre + span * (shift + side * scale)));
  }

  function drag(chart, {clientX: fromPx, button}) {
    if (button) return;
    const box = chart.getBoundingClientRect(), {l, r} = chart.layout.margin;
    const within = px => Math.max(l, Math.min(px - box.left, box.width - r));
    const ends = event => [fromPx, event.clientX].map(within).sort((a, b) => a - b);
    const shade = Object.assign(document.createElement('div'), {id: 'dragged'});
    const listening = new AbortController(), options = {signal: listening.signal};
    const stop = () => { listening.abort(); shade.remove(); };
    chart.append(shade);
    addEventListener('pointermove', event => {
      const [left, right] = ends(event);
      shade.style.cssText = `left: ${left}px; width: ${right - left}px`;
    }, options);
    addEventListener('pointercancel', stop, options);
    addEventListener('pointerup', event => {
      stop();
      const [left, right] = ends(event);
      if (right - left < 12) return;
      hideTooltip();
      show([left, right].map(px => view[0] + (view[1] - view[0]) * (px - l) / (box.width - l - r)));
    }, options);
  }

  function mark(button) {
    marked = marked === button ? null : button;
    for (const each of requests) each.ariaPressed = each === marked;
    show(marked ? around(periodOf(marked), 0.5) : whole);
    if (!marked) return;
    zoom.scrollIntoView();
    zoom.firstElementChild.focus({preventScroll: true});
  }

  for (const chart of timelines) {
    chart.inView = inView;
    chart.onpointerdown = event => drag(chart, event);
    chart.ondblclick = () => move('whole');
    chart.addEventListener('keydown', ({key, ctrlKey, metaKey}) => {
      const how = {'+': 'in', '=': 'in', '-': 'out', 0: 'whole'}[key];
      if (how && !ctrlKey && !metaKey) move(how);
    });
  }
  for (const button of zoom.querySelectorAll('button')) button.onclick = () => move(button.name);
  for (const button of requests) button.onclick = () => mark(button);
  for (const bar of document.querySelectorAll('.track:has(button) > span')) {
    bar.onclick = () => mark(bar.nextElementSibling);
  }
  describe();
}
