// Chooses between signing in and the console itself.

import { Api } from "./core/api.js";
import { openShell } from "./shell.js";
import { signIn } from "./sign-in.js";

// Session storage survives a reload, and goes with the tab.
const TOKEN = "haltgate.token";
const root = document.getElementById("app");

let notice = null;
for (;;) {
  const { token, identity } = await signIn(root, sessionStorage.getItem(TOKEN), notice);
  sessionStorage.setItem(TOKEN, token);
  notice = await openShell(root, new Api(token), identity);
  sessionStorage.removeItem(TOKEN);
}
