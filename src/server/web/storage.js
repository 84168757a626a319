// A browser may forbid storage, and then throws. The page works on, and forgets when it closes.

export function load(area, name) {
  try {
    return JSON.parse(window[area].getItem(`lockstep.${name}`));
  } catch {
    return null;
  }
}

export function save(area, name, value) {
  try {
    window[area].setItem(`lockstep.${name}`, JSON.stringify(value));
  } catch {}
}
