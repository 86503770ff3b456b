// A run's replay. Each event carries the ceilings as they stood after it.
"use strict";

new Player((reached) => {
  const { meters, stop } = reached.at(-1);
  for (const [ceiling, [text, note, ...widths]] of Object.entries(meters)) {
    const meter = byId(`meter-${ceiling}`);
    meter.querySelector(".reading").textContent = text;
    meter.querySelector(".sub").textContent = note;
    meter.querySelectorAll(".part").forEach((part, place) => (part.style.width = widths[place]));
    meter.querySelector(".badge").hidden = stop !== ceiling;
  }
}).load(JSON.parse(byId("events").textContent));
