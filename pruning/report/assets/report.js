// What report.html does. It follows charts.js in one module.

drawCharts(document.body, JSON.parse(document.getElementById("charts").textContent));

// Only the table's own box scrolls, so the page stays at its top.
for (const row of document.querySelectorAll(".scroll tr.result")) {
  const box = row.closest(".scroll");
  box.scrollTop = row.offsetTop - (box.clientHeight - row.offsetHeight) / 2;
}

const [copy, loading] = ["copy", "loading"].map((id) => document.getElementById(id));
let reset;
copy.addEventListener("click", async () => {
  getSelection().selectAllChildren(loading); // The clipboard may be closed to this page.
  copy.textContent = (await navigator.clipboard?.writeText(loading.textContent).then(() => "Copied", () => null)) ?? "Selected";
  clearTimeout(reset);
  reset = setTimeout(() => (copy.textContent = "Copy"), 1500);
});
