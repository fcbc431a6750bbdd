// Plotly inside components. A chart's element has no children in the template, so rendering leaves it alone.

import { useLayoutEffect } from "./view.js";

const RETRY_MS = 2000;
let loading = null;

/** It is large, so only a page with a chart loads it. */
function loadPlotly() {
  loading ??= new Promise(function attempt(resolve) {
    const script = document.createElement("script");
    script.src = "static/plotly.min.js";
    script.onload = resolve;
    script.onerror = () => {
      script.remove();
      setTimeout(attempt, RETRY_MS, resolve);
    };
    document.head.append(script);
  });
  return loading;
}

/** Calls `draw` with the element of `root` whenever `inputs` change, and frees its charts when it leaves the page. */
export function usePlots(root, draw, inputs) {
  useLayoutEffect(() => {
    let isCurrent = true;
    loadPlotly().then(() => isCurrent && draw(root.current));
    return () => (isCurrent = false);
  }, inputs);

  useLayoutEffect(() => {
    const element = root.current;
    return () => element.querySelectorAll(".js-plotly-plot").forEach((chart) => window.Plotly.purge(chart));
  }, []);
}
