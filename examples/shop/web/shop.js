const forms = [...document.forms];

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// Ten clicks are one purchase, so they share one new token or key.
async function headersFor(form) {
  if (form.id === "token") {
    return { "Dedup-Token": (await (await fetch("/token")).json()).token };
  }
  return form.id === "key" ? { "Idempotency-Key": crypto.randomUUID() } : {};
}

async function click(form, headers) {
  const response = await fetch(form.action, { method: "POST", headers, body: new FormData(form) });
  if (response.headers.has("Idempotent-Replayed")) {
    return element("li", "replayed", "replay");
  }
  return element("li", response.ok ? "placed" : "refused", response.status);
}

async function clickTenTimes(form, button) {
  const answers = form.querySelector(".answers");
  answers.replaceChildren();
  button.disabled = true;
  try {
    const headers = await headersFor(form);
    await Promise.all(Array.from({ length: 10 }, async () => answers.append(await click(form, headers))));
  } catch {
    answers.append(element("li", "refused", "failed"));
  }
  button.disabled = false;
}

function show({ counts, latest }) {
  for (const form of forms) {
    const count = counts?.[form.id] ?? 0;
    form.querySelector(".count").value = count;
    form.querySelector(".unit").textContent = count === 1 ? "order" : "orders";
  }
  document.getElementById("orders").replaceChildren(...(latest ?? []).map(order => {
    const row = element("li", order.mode, "");
    row.append(
      element("b", "", `#${order.number}`),
      element("span", "", document.querySelector(`#${order.mode} h2`).textContent),
      element("time", "", new Date(order.placed).toLocaleTimeString()));
    return row;
  }));
}

async function followOrders() {
  const feed = document.getElementById("feed");
  try {
    show(await (await fetch("/orders")).json());
    feed.textContent = "live";
  } catch {
    feed.textContent = "offline";
  }
  setTimeout(followOrders, 300);
}

for (const form of forms) {
  form.querySelector(".ten").onclick = event => clickTenTimes(form, event.target);
}
followOrders();
