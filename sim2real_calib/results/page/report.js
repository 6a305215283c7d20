const { traces, panels } = JSON.parse(document.getElementById("data").textContent);
const stretch = document.getElementById("stretch");
const plots = document.getElementById("plots");
const boxes = [...document.querySelectorAll(".controls input")];
const margin = { left: 46, right: 10, top: 20, bottom: 20 };
let zoom = null;

function ticks(low, high, count) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  const values = [];
  for (let i = Math.ceil(low / step); i * step <= high; i++) values.push(+(i * step).toPrecision(9));
  return values;
}

function draw(canvas, title, times, lines, [start, end]) {
  const { clientWidth: width, clientHeight: height } = canvas;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const rows = times.flatMap((time, row) => (time >= start && time <= end ? [row] : []));
  const seen = lines.flatMap((line) => rows.map((row) => line.values[row])).filter(Number.isFinite);
  const least = seen.reduce((a, b) => Math.min(a, b), seen[0] ?? 0);
  const most = seen.reduce((a, b) => Math.max(a, b), seen[0] ?? 0);
  const room = 0.02 * (most - least) || 0.01;
  const [low, high] = [least - room, most + room];
  const across = width - margin.left - margin.right;
  const bottom = height - margin.bottom;
  const x = (time) => margin.left + ((time - start) / (end - start)) * across;
  const y = (value) => bottom - ((value - low) / (high - low)) * (bottom - margin.top);

  const grid = (left, top, wide, tall) => {
    pen.fillStyle = "#eaeef2";
    pen.fillRect(left, top, wide, tall);
    pen.fillStyle = "#57606a";
  };
  pen.font = "600 12px system-ui, sans-serif";
  pen.fillText(title, margin.left, 14);
  pen.font = "11px system-ui, sans-serif";
  pen.textAlign = "right";
  for (const value of ticks(low, high, 5)) {
    grid(margin.left, y(value), across, 1);
    pen.fillText(value, margin.left - 5, y(value) + 4);
  }
  pen.textAlign = "center";
  for (const time of ticks(start, end, across / 60)) {
    grid(x(time), margin.top, 1, bottom - margin.top);
    pen.fillText(time, x(time), bottom + 13);
  }
  for (const line of lines) {
    pen.strokeStyle = getComputedStyle(boxes.find((box) => box.value === line.key)).color;
    pen.lineWidth = line.key === "measured" ? 2.4 : 1.1;
    pen.beginPath();
    for (const row of rows) {
      if (line.values[row] !== null) pen.lineTo(x(times[row]), y(line.values[row]));
    }
    pen.stroke();
  }
}

function zoomOnDrag(canvas, [start, end]) {
  const across = canvas.clientWidth - margin.left - margin.right;
  const timeAt = (event) => start + ((event.offsetX - margin.left) / across) * (end - start);
  canvas.onpointerdown = (down) => {
    const from = timeAt(down);
    canvas.onpointerup = (up) => {
      if (Math.abs(timeAt(up) - from) < (end - start) / 200) return;
      zoom = [from, timeAt(up)].sort((a, b) => a - b);
      show();
    };
  };
}

function show() {
  const trace = traces[stretch.selectedIndex];
  const names = Object.keys(trace.channels);
  const span = zoom ?? [trace.time_s[0], trace.time_s.at(-1)];
  plots.replaceChildren(...[...names, ...names].map(() => document.createElement("canvas")));
  names.forEach((name, index) => {
    const series = trace.channels[name];
    const lines = boxes.filter((box) => box.checked).map((box) => (
      { key: box.value, values: series[box.value] }
    ));
    const less = (value, row) => (series.measured[row] === null ? null : value - series.measured[row]);
    const errors = lines
      .filter((line) => !["commanded", "measured"].includes(line.key))
      .map((line) => ({ ...line, values: line.values.map(less) }));
    draw(plots.children[2 * index], name, trace.time_s, lines, span);
    draw(plots.children[2 * index + 1], "error", trace.time_s, errors, span);
  });
  for (const canvas of plots.children) zoomOnDrag(canvas, span);
}

function showPanels() {
  const canvases = panels.map(() => document.createElement("canvas"));
  document.getElementById("panels").replaceChildren(...canvases);
  panels.forEach(({ title, across, lines }, index) => {
    const keyed = Object.entries(lines).map(([key, values]) => ({ key, values }));
    draw(canvases[index], title, across, keyed, [across[0], across.at(-1)]);
  });
}

stretch.append(...traces.map((trace) => new Option(trace.title)));
stretch.onchange = plots.ondblclick = () => {
  zoom = null;
  show();
};
boxes.forEach((box) => (box.onchange = show));
window.onresize = () => {
  show();
  showPanels();
};
window.onresize();
