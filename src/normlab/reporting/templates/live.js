// Says how old the page of a watched run is, and keeps it current while the run goes on.
const RELOAD = 15, STALE = 600; // seconds
const age = document.getElementById("age");
const isRunning = "running" in age.dataset, updated = Number(age.dataset.updated);

function tell() {
  const seconds = Math.max(0, Date.now() / 1000 - updated);
  const [size, unit] = [[86400, "day"], [3600, "hour"], [60, "minute"]].find(([n]) => seconds >= n) ?? [1, "second"];
  const ago = new Intl.RelativeTimeFormat("en").format(-Math.floor(seconds / size), unit);
  const when = `${ago} (${new Date(updated * 1000).toLocaleString()})`;
  age.textContent = !isRunning ? `It ended ${when}.`
    : seconds < STALE ? `It is running. Its last news came ${when}.`
    : `No news since ${when}. It may be validating, hung, or killed with its machine.`;
}

tell();
setInterval(tell, 1000);
if (isRunning) setTimeout(() => location.reload(), RELOAD * 1000);
