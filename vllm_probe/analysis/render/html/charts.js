// Draws each .chart from its data-figure, in the theme's colours. plotly.js only draws: dots.js and
// zoom.js answer the pointer and the keys.
const charts = [...document.querySelectorAll('.chart')];

// plotly.js does not understand CSS variables.
function themed(key, value) {
  if (!key.endsWith('color')) return value;
  const style = getComputedStyle(document.documentElement);
  const resolve = name => style.getPropertyValue(`--${name}`).trim();
  return Array.isArray(value) ? value.map(resolve) : resolve(value) || value;
}

function draw(chart) {
  chart.figure ??= JSON.parse(chart.dataset.figure, themed);
  const {data, layout} = chart.figure;
  const sized = {...structuredClone(layout), width: chart.clientWidth, height: chart.clientHeight};
  sized.xaxis.tickangle = 0;
  if (sized.width < 600) {
    sized.xaxis.nticks = 4;
    if (sized.xaxis.type === 'log') sized.xaxis.dtick = sized.xaxis.exponentformat ? 2 : 1;
  }
  Plotly.react(chart, chart.inView?.(data, sized) ?? data, sized, {staticPlot: true});
}

// This also draws each for the first time, once all the scripts have run.
const resized = new ResizeObserver(entries => {
  hideTooltip();
  for (const {target} of entries) draw(target);
});
for (const chart of charts) resized.observe(chart);

matchMedia('screen and (prefers-color-scheme: dark)').onchange = () => {
  for (const chart of charts) {
    chart.figure = null;
    draw(chart);
  }
};
