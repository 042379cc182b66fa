// Draws the figures of charts.py with uPlot. Users' text is only ever read and written as textContent.
(() => {
  "use strict";
  const DRAG_PIXELS = 8, BORDER_PIXELS = 6, NEAR_SPANS = 50;
  const DASHES = { dashed: [6, 4], dotted: [2, 3] };
  const BORDER_WORDS = { attempt: "dashed: an attempt begins", restart: "dashed: the steps start again", epoch: "dotted: an epoch begins" };
  const KEYS = "Arrow keys read the values. Plus and minus zoom, and 0 shows all.";

  function element(name, className, text = "", attributes = {}) {
    const node = Object.assign(document.createElement(name), { className, textContent: text });
    for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
    return node;
  }

  function short(value, digits) {
    const size = Math.abs(value), rounded = Number(value.toPrecision(digits));
    return size && (size < 1e-4 || size >= 1e7) ? rounded.toExponential().replace("e+", "e") : String(rounded);
  }

  // As `smoothed` in scales.py.
  function smoothed(values, weight) {
    let total = 0, share = 0;
    return values.map((y) => (total = total * weight + y * (1 - weight)) / (share = share * weight + 1 - weight));
  }

  function extent(values) {
    return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
  }

  function evenTicks(low, high, most, least = 0) {
    const rough = Math.max(least, (high - low) / most), power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((each) => each * power >= rough * 0.999), first = Math.ceil(low / step);
    return Array.from({ length: Math.min(20, Math.floor(high / step) - first + 1) }, (_, at) => (first + at) * step);
  }

  function logTicks(low, high) {
    if (high - low > 2.5) return evenTicks(low, high, 6, 1);
    if (high - low < 0.8) return evenTicks(10 ** low, 10 ** high, 6).map(Math.log10);
    const powers = [0, 1, 2, 3].map((each) => Math.floor(low) + each);
    return powers.flatMap((power) => [1, 2, 5].map((each) => power + Math.log10(each))).filter((at) => at >= low && at <= high);
  }

  class Plot {
    constructor(figure, form) {
      Object.assign(this, JSON.parse(figure.dataset.plot), { figure, form, axis: figure.dataset.axis, zoom: null, chosen: null });
      this.title = figure.querySelector("h3").textContent;
      figure.querySelectorAll(".legend button").forEach((key, at) => this.prepare(this.lines[at], key));
      const [left, right] = extent(this.lines.flatMap((line) => line.stops.map((stop) => stop.x)));
      this.whole = left < right ? [left, right] : [left - 1, left + 1];
      this.isWhole = this.axis !== "seconds" && this.lines.every((line) => line.xs.every(Number.isInteger));
      this.area = element("div", "area", "", { tabindex: 0, role: "application", "aria-label": `Plot of ${this.title}. ${KEYS}` });
      this.readout = element("p", "readout", "", { "aria-live": "polite" });
      this.notes = element("p", "faint");
      this.dot = element("div", "dot");
      this.dot.hidden = true;
      figure.querySelector("figcaption").append(
        this.button("+", "Zoom in", () => this.zoomBy(0.5)),
        this.button("−", "Zoom out", () => this.zoomBy(2)),
        this.button("all", "Show all", () => this.zoomTo(...this.whole)),
      );
      figure.querySelector("figcaption").after(this.readout, this.area, this.notes);
      this.listen();
    }

    // A stop is what a pointer or a key can choose: a value, or the place of one that is no number.
    prepare(line, key) {
      const stops = line.xs.map((x, at) => ({ line, x, at })).concat(line.broken.map(([x, text]) => ({ line, x, text })));
      Object.assign(line, { key, name: key.textContent, isShown: true, stops: stops.sort((a, b) => a.x - b.x) });
      key.addEventListener("click", () => {
        key.setAttribute("aria-pressed", (line.isShown = !line.isShown));
        this.chosen = null;
        this.draw();
      });
    }

    button(text, label, action) {
      const node = element("button", "", text, { type: "button", "aria-label": `${label}: ${this.title}`, title: label });
      node.addEventListener("click", action);
      return node;
    }

    get shown() { return this.lines.filter((line) => line.isShown); }
    get range() { return this.zoom ?? this.whole; }
    isInView(x) { return x >= this.range[0] && x <= this.range[1]; }
    colour(name, node = this.figure) { return getComputedStyle(node).getPropertyValue(name).trim(); }

    // uPlot gets heights between 0 and 1, so that no magnitude and no outlier can upset it.
    fit() {
      const fields = this.form?.elements, isLog = (this.isLog = Boolean(fields?.log.checked));
      this.weight = Number(fields?.smoothing.value ?? 0);
      for (const line of this.lines) line.values = this.weight ? smoothed(line.ys, this.weight) : line.ys;
      const inView = this.shown.flatMap((line) => line.values.filter((_, at) => this.isInView(line.xs[at])));
      const all = (inView.length ? inView : this.shown.flatMap((line) => line.values)).filter((y) => !isLog || y > 0);
      const usual = fields?.outliers.checked && this.usual ? all.filter((y) => y >= this.usual[0] && y <= this.usual[1]) : [];
      const kept = usual.length ? usual : all.length ? all : [1], scaled = isLog ? Math.log10 : Number;
      let [low, high] = extent(this.fromZero && !isLog ? [0, ...kept] : kept).map(scaled);
      const margin = high - low > Math.abs(high) * 1e-9 ? (high - low) * 0.05 : isLog ? 0.5 : Math.abs(high) / 2 || 1;
      [low, high] = [this.fromZero && !isLog && low === 0 ? 0 : low - margin, high + margin];
      this.height = (y) => (isLog && y <= 0 ? null : Math.max(-NEAR_SPANS, Math.min(NEAR_SPANS, (scaled(y) - low) / (high - low))));
      const ticks = isLog ? logTicks(low, high).map((at) => 10 ** at) : evenTicks(low, high, 6);
      this.ticks = { heights: ticks.map(this.height), labels: ticks.map((y) => short(y, 10)) };
      this.beyond = all.filter((y) => this.height(y) > 1 || this.height(y) < 0);
      this.hasDropped = isLog && inView.some((y) => y <= 0);
    }

    draw() {
      this.fit();
      const curves = [...(this.weight ? this.shown.map((line) => [line, line.ys, 0.22]) : []), ...this.shown.map((line) => [line, line.values, 1])];
      const text = this.colour("--faint"), grid = { stroke: this.colour("--line"), width: 1 }, width = this.area.clientWidth;
      const axis = { stroke: text, font: "11px system-ui, sans-serif", grid, ticks: { show: false }, space: 1, incrs: [1e-9, 1e-3, 0.1, 1] };
      const xTicks = evenTicks(...this.range, Math.max(2, width / 90), this.isWhole ? 1 : 0);
      const facets = [{ scale: "x", auto: false }, { scale: "y", auto: false }];
      const options = {
        mode: 2, width, height: this.area.clientHeight, padding: [14, 18, 0, 0], legend: { show: false }, cursor: { show: false },
        scales: { x: { time: false, auto: false, range: [0, 1] }, y: { auto: false, range: [0, 1] } },
        axes: [
          { ...axis, size: 22, splits: () => xTicks.map((x) => this.across(x)), values: () => xTicks.map((x) => Number(x.toPrecision(13)).toLocaleString("en", { maximumFractionDigits: 9 })),
            label: this.axisName(), labelSize: 16, labelFont: axis.font },
          { ...axis, size: 14 + 6.5 * Math.max(3, ...this.ticks.labels.map((each) => each.length)), splits: () => this.ticks.heights, values: () => this.ticks.labels },
        ],
        series: [{}, ...curves.map(([line, , alpha]) => {
          const swatch = line.key.firstElementChild, dash = DASHES[swatch.classList[2]]?.map((each) => each * devicePixelRatio);
          return { facets, alpha, dash, width: 1.6, stroke: this.colour("--c", swatch), paths: uPlot.paths.linear() };
        })],
        hooks: { draw: [(chart) => this.drawMarks(chart)], ready: [() => this.choose(this.chosen)] },
      };
      const data = [null, ...curves.map(([line, values]) => this.pathOf(line, values))];
      this.chart?.destroy();
      this.chart = curves.length ? new uPlot(options, data, this.area) : null;
      this.chart?.over.append(this.dot);
      this.notes.textContent = this.noteTexts().join("; ");
    }

    across(x) { return (x - this.range[0]) / (this.range[1] - this.range[0]); }

    // With one stop beyond each edge. A value that is no number breaks the curve.
    pathOf(line, values) {
      const stops = line.stops.filter((stop, at) => (line.stops[at + 1] ?? stop).x >= this.range[0] && (line.stops[at - 1] ?? stop).x <= this.range[1]);
      return [stops.map((stop) => this.across(stop.x)), stops.map((stop) => (stop.text ? null : this.height(values[stop.at])))];
    }

    axisName() {
      if (this.axis === "sample") return "values in their order; the steps are not known";
      return this.axis + (this.shown.some((line) => line.guessed) ? " (guessed)" : "");
    }

    // Epochs only of a single curve, and only if they stand apart.
    borders() {
      const all = this.shown.flatMap((line) => line.borders.filter(([x]) => this.isInView(x)).map(([x, kind, number]) => ({ line, x, kind, number })));
      const epochs = [...new Map(all.filter((each) => each.kind === "epoch").map((each) => [each.x, each])).values()];
      const agree = epochs.length <= Math.max(0, ...this.shown.map((line) => line.borders.length));
      return all.filter((each) => each.kind !== "epoch").concat(agree && epochs.length * BORDER_PIXELS < this.area.clientWidth ? epochs : []);
    }

    firstBroken(line) {
      return line.stops.filter((stop, at) => stop.text && !line.stops[at - 1]?.text && this.isInView(stop.x));
    }

    noteTexts() {
      const notes = [...new Set(this.borders().map((each) => BORDER_WORDS[each.kind]))];
      for (const [stop] of this.shown.map((line) => this.firstBroken(line)).filter((own) => own.length).slice(0, 4))
        notes.push(`× ${stop.text} at ${this.axis} ${stop.x}${stop.line.name && ` of ${stop.line.name}`}`);
      const [low, high] = extent(this.beyond);
      if (this.beyond.length && this.height(high) > 1) notes.push(`▲ beyond the scale, to ${short(high, 4)}`);
      if (this.beyond.length && this.height(low) < 0) notes.push(`▼ beyond the scale, to ${short(low, 4)}`);
      if (this.hasDropped) notes.push("without values of 0 and less");
      return notes;
    }

    drawMarks({ ctx, bbox }) {
      const ratio = devicePixelRatio, place = (x) => bbox.left + this.across(x) * bbox.width;
      const rule = (x, colour, dash) => {
        Object.assign(ctx, { strokeStyle: colour, lineWidth: ratio });
        ctx.setLineDash(dash.map((each) => each * ratio));
        ctx.stroke(new Path2D(`M${Math.round(place(x)) + 0.5} ${bbox.top}v${bbox.height}`));
      };
      const sign = (text, x, y, colour) => {
        ctx.fillStyle = colour;
        ctx.fillText(text, place(x), y);
      };
      ctx.save();
      Object.assign(ctx, { font: `${11 * ratio}px system-ui, sans-serif`, textAlign: "center", textBaseline: "bottom" });
      let free = 0;
      for (const { line, x, kind, number } of this.borders()) {
        const colour = kind === "epoch" || this.lines.length === 1 ? this.colour("--faint") : this.colour("--c", line.key.firstElementChild);
        rule(x, colour, kind === "epoch" ? [1, 4] : [6, 3]);
        if (kind === "attempt" && this.shown.length === 1 && place(x) > free) {
          sign(`attempt ${number}`, x, bbox.top, colour);
          free = place(x) + 64 * ratio;
        }
      }
      for (const line of this.shown) {
        const colour = this.colour("--c", line.key.firstElementChild), alarm = this.lines.length > 1 ? colour : this.colour("--bad");
        for (const { x } of this.firstBroken(line)) {
          rule(x, alarm, []);
          sign("×", x, bbox.top, alarm);
        }
        const inView = line.stops.filter((stop) => !stop.text && this.isInView(stop.x));
        free = -Infinity;
        for (const { x, at } of inView) {
          const height = this.height(line.values[at]);
          if (height !== null && (height > 1 || height < 0) && place(x) > free) {
            sign(height > 1 ? "▲" : "▼", x, bbox.top + (height > 1 ? 0 : bbox.height), colour);
            free = place(x) + 12 * ratio;
          } else if (height !== null && height >= 0 && height <= 1 && inView.length * 20 * ratio < bbox.width) {
            ctx.fillStyle = colour;
            ctx.beginPath();
            ctx.arc(place(x), bbox.top + (1 - height) * bbox.height, 2.2 * ratio, 0, 2 * Math.PI);
            ctx.fill();
          }
        }
      }
      ctx.restore();
    }

    heightOf(stop) {
      return stop.text ? 1 : Math.max(0, Math.min(1, this.height(stop.line.values[stop.at]) ?? 0));
    }

    // Without a choice, the last value of a single curve.
    choose(stop) {
      this.chosen = stop;
      this.dot.hidden = !stop || !this.isInView(stop.x);
      const told = stop ?? (this.shown.length === 1 ? this.shown[0].stops.at(-1) : null);
      this.readout.textContent = told ? (stop ? "" : "last: ") + this.words(told) : "Point at a curve for its value, and drag to zoom.";
      if (stop) Object.assign(this.dot.style, {
        left: `${this.across(stop.x) * 100}%`, bottom: `${this.heightOf(stop) * 100}%`, background: this.colour("--c", stop.line.key.firstElementChild),
      });
    }

    words({ line, x, at, text }) {
      const passed = new Map(line.borders.filter(([start]) => start <= x).map(([, kind, number]) => [kind, `, ${kind} ${number}`]));
      const place = this.axis === "seconds" ? `${short(x, 6)} s` : `${this.axis === "sample" ? "value" : this.axis} ${x}${line.guessed ? " (guessed)" : ""}`;
      const value = text ?? short(line.ys[at], 7) + (this.weight ? `, smoothed ${short(line.values[at], 4)}` : "");
      return `${line.name && `${line.name}, `}${place}${[...passed.values()].join("")}: ${value}`;
    }

    // Distance along the axis counts most, so a curve is read from anywhere above it; yet a spike can be hit.
    nearest(event) {
      const box = this.chart.over.getBoundingClientRect();
      let best = null, least = Infinity;
      for (const stop of this.shown.flatMap((line) => line.stops).filter((each) => this.isInView(each.x))) {
        const dx = box.left + this.across(stop.x) * box.width - event.clientX, dy = box.bottom - this.heightOf(stop) * box.height - event.clientY;
        const distance = Math.abs(dx) + Math.abs(dy) * 0.2;
        if (distance < least) [best, least] = [stop, distance];
      }
      return best;
    }

    zoomTo(left, right) {
      const [first, last] = this.whole, size = Math.min(last - first, Math.max(right - left, this.isWhole ? 2 : 0, Math.abs(last) * 1e-9));
      const start = Math.max(first, Math.min(left, last - size));
      this.zoom = size < last - first ? [start, start + size] : null;
      this.draw();
    }

    zoomBy(factor) {
      const [left, right] = this.range, middle = this.chosen && this.isInView(this.chosen.x) ? this.chosen.x : (left + right) / 2;
      this.zoomTo(middle - ((right - left) * factor) / 2, middle + ((right - left) * factor) / 2);
    }

    step(count) {
      const stops = (this.chosen?.line ?? this.shown[0]).stops, at = this.chosen ? stops.indexOf(this.chosen) + count : count > 0 && count < Infinity || count === -Infinity ? 0 : Infinity;
      const stop = stops[Math.max(0, Math.min(stops.length - 1, at))], half = (this.range[1] - this.range[0]) / 2;
      this.choose(stop);
      if (!this.isInView(stop.x)) this.zoomTo(stop.x - half, stop.x + half);
    }

    switchLine(count) {
      const shown = this.shown, x = this.chosen?.x ?? this.range[1];
      const line = shown.at((shown.indexOf(this.chosen?.line) + count) % shown.length);
      this.choose(line.stops.reduce((a, b) => (Math.abs(b.x - x) < Math.abs(a.x - x) ? b : a)));
    }

    listen() {
      const area = this.area, share = (event) => {
        const box = this.chart.over.getBoundingClientRect();
        return Math.max(0, Math.min(1, (event.clientX - box.left) / box.width));
      };
      let start = null;
      const select = (from, to) => this.chart?.setSelect({ left: Math.min(from, to) * this.chart.over.clientWidth, width: Math.abs(to - from) * this.chart.over.clientWidth, top: 0, height: this.chart.over.clientHeight }, false);
      const on = (type, action) => area.addEventListener(type, (event) => this.chart && action(event));
      on("pointerdown", (event) => {
        start = event.isPrimary && !event.button ? share(event) : null;
        if (start !== null) area.setPointerCapture(event.pointerId);
        this.choose(this.nearest(event));
      });
      on("pointermove", (event) => {
        if (start !== null) select(start, share(event));
        this.choose(this.nearest(event));
      });
      on("pointerup", (event) => {
        const ends = [start ?? share(event), share(event)].sort((a, b) => a - b), [left, right] = this.range;
        start = null;
        select(0, 0);
        if ((ends[1] - ends[0]) * this.chart.over.clientWidth > DRAG_PIXELS) this.zoomTo(...ends.map((each) => left + each * (right - left)));
      });
      on("pointercancel", () => { start = null; select(0, 0); });
      on("dblclick", () => this.zoomTo(...this.whole));
      on("keydown", (event) => {
        const stride = event.shiftKey ? 25 : 1, action = {
          ArrowLeft: () => this.step(-stride), ArrowRight: () => this.step(stride), Home: () => this.step(-Infinity), End: () => this.step(Infinity),
          ArrowUp: () => this.switchLine(-1), ArrowDown: () => this.switchLine(1),
          "+": () => this.zoomBy(0.5), "=": () => this.zoomBy(0.5), "-": () => this.zoomBy(2), 0: () => this.zoomTo(...this.whole),
        }[event.key];
        if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
        event.preventDefault();
        action();
      });
      new ResizeObserver(() => area.clientWidth && area.clientWidth !== this.chart?.width && this.draw()).observe(area);
      matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
      this.form?.addEventListener("input", () => this.draw());
    }
  }

  for (const form of document.querySelectorAll("form.controls")) {
    form.hidden = false;
    form.addEventListener("input", () => (form.elements.weight.value = form.elements.smoothing.value));
    form.addEventListener("submit", (event) => event.preventDefault());
  }
  for (const figure of document.querySelectorAll("figure.plot")) new Plot(figure, figure.closest("section").querySelector("form.controls"));
})();
