// The secret with which the owner's webhooks are signed. It is fetched only when it is asked for.

import { get, post } from "./api.js";
import { ActionError, Button, Copyable } from "./parts.js";
import { useAction } from "./requests.js";
import { html, useState } from "./view.js";

export function SigningSecret() {
  const [secret, setSecret] = useState(null);
  const action = useAction();

  async function toggle() {
    setSecret(secret ? null : (await get("v1/webhook-secret")).secret);
  }

  async function replace() {
    if (!confirm("Replace the secret? Your receivers will refuse all webhooks until they have the new one.")) return;
    setSecret((await post("v1/webhook-secret")).secret);
  }

  return html`
    <div class="stack tight">
      <div class="row">
        <${Button} class="small" onClick=${() => action.run(toggle)}>${secret ? "Hide" : "Show"} signing secret<//>
        ${secret && html`<${Button} class="small danger" onClick=${() => action.run(replace)}>Replace it<//>`}
      </div>
      ${secret && html`<${Copyable} label="For all of your jobs, by Standard Webhooks:" text=${secret} />`}
      <${ActionError} error=${action.error} />
    </div>`;
}
