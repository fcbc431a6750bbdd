// Asks for an API key, and takes only one that the server knows.

import { tryKey } from "./api.js";
import { Failure } from "./parts.js";
import { useAction } from "./requests.js";
import { session } from "./session.js";
import { html, useLayoutEffect, useRef, useTitle } from "./view.js";

function complaint({ isBusy, error }) {
  if (error) return error.status === 401 ? "That key is unknown or revoked." : error.message;
  return session.key && !isBusy && "The key that this browser had is unknown or revoked.";
}

export function KeyPrompt() {
  useTitle("API key");
  const input = useRef(null);
  const action = useAction();
  useLayoutEffect(() => input.current.focus(), []);

  function submit(event) {
    event.preventDefault();
    const key = input.current.value.trim();
    action.run(async () => {
      if (!/^[!-~]+$/.test(key)) throw new Error("Enter the key alone, as it was printed.");
      await tryKey(key);
      session.use(key);
    });
  }

  const message = complaint(action);
  return html`
    <form class="card narrow" onSubmit=${submit}>
      <h1>This server needs an API key</h1>
      ${message && html`<${Failure}>${message}<//>`}
      <div class="field">
        <label for="key">API key</label>
        <input ref=${input} id="key" type="password" autocomplete="off" />
      </div>
      <p class="muted">The server's operator makes one with <code>evoprune keys create NAME</code>.</p>
      <p class="muted">It is kept in this browser until you choose Forget key.</p>
      <button class="primary">Use this key</button>
    </form>`;
}
