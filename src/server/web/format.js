// Figures for people.

export const whole = (value) => Math.round(value).toLocaleString("en");
export const rate = (value) => (value > 0 && value < 100 ? value.toFixed(1) : whole(value));
export const percent = (part, all) => (all > 0 ? `${Math.round((100 * part) / all)}%` : "–");
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const duration = (ms) => (ms < 1000 ? `${whole(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);

export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return `${rate(value / 1024 ** power)} ${units[power]}`;
}
