// What the user sets for replies. The browser remembers it.
import { $ } from "./dom.js";
import { load, save } from "./storage.js";

const [system, temperature, think] = [$("system"), $("temperature"), $("think")];

export function requestFields(messages) {
  const opening = system.value.trim() === "" ? [] : [{ role: "system", content: system.value }];
  return {
    messages: [...opening, ...messages],
    temperature: temperature.value === "" ? null : temperature.valueAsNumber,
    enable_thinking: think.checked,
  };
}

export function startSettings() {
  const saved = load("localStorage", "settings");
  system.value = saved?.system ?? "";
  temperature.value = saved?.temperature ?? "";
  think.checked = saved?.think ?? true;
  const remember = () => {
    const settings = { system: system.value, temperature: temperature.value, think: think.checked };
    save("localStorage", "settings", settings);
  };
  for (const input of [system, temperature, think]) input.addEventListener("input", remember);
  $("open-settings").addEventListener("click", () => $("settings").showModal());
}
