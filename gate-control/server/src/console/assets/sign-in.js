// Asks for a token until it is given one that may read.

import { Api } from "./core/api.js";
import { h, patch } from "./core/dom.js";
import { notice } from "./parts/basics.js";

const WRONG_KIND = {
  observer: "That is an observer's token, which only connects gates. Use a person's token.",
  gate: "That is a gate's token, which only connects gates. Use a person's token.",
  agent: "That is a grant's key, which belongs to an agent. Use a person's token.",
};

/**
 * @param {HTMLElement} root
 * @param {?string} remembered A token to try before asking.
 * @param {?string} problem Why the last one stopped working.
 * @returns {Promise<{token: string, identity: import("./core/roles.js").Identity}>}
 */
export function signIn(root, remembered, problem) {
  return new Promise((resolve) => {
    let isChecking = false;

    async function check(token) {
      [isChecking, problem] = [true, null];
      draw();
      try {
        resolve({ token, identity: await identify(token) });
      } catch (error) {
        [isChecking, problem] = [false, error.message];
        draw();
        root.querySelector("input").select();
      }
    }

    function submit(event) {
      event.preventDefault();
      if (!isChecking) check(event.currentTarget.elements.token.value.trim());
    }

    const draw = () => patch(root, form({ submit, remembered, isChecking, problem }));
    document.title = "Sign in · Haltgate";
    draw();
    root.querySelector("input").focus();
    if (remembered) check(remembered);
  });
}

async function identify(token) {
  const unknown = new Error("That token is unknown, or has been revoked.");
  // No header can carry anything else.
  if (!/^[!-~]+$/.test(token)) throw unknown;
  const identity = await new Api(token).read("whoami").catch((error) => {
    throw error.code === "unauthenticated" ? unknown : error;
  });
  if (identity.role in WRONG_KIND) throw new Error(WRONG_KIND[identity.role]);
  return identity;
}

function form({ submit, remembered, isChecking, problem }) {
  const field = { name: "token", type: "password", required: true, value: remembered };
  return h(
    "main.sign-in",
    h(
      "form.card",
      { onsubmit: submit },
      h("h1.brand", h("img", { src: "console/icon.svg", alt: "" }), "Haltgate"),
      h("label.field", "Token", h("input", { ...field, autocomplete: "current-password" })),
      problem && notice("bad", problem),
      !isSecureContext && notice("warn", "This page is not on HTTPS, so others can read a token."),
      h("button.primary", isChecking ? "Signing in…" : "Sign in"),
      h(
        "p.hint",
        ["The first token is in ", h("code", "admin.token"), ", in the data folder. "],
        ["Make others with ", h("code", "haltgate token create"), "."],
      ),
    ),
  );
}
